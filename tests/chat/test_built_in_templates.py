"""Our own templates give the ids of the makers' encoders."""

import copy
import functools
import importlib
from itertools import dropwhile

import pytest

from tests import makers
from tests.chat.helpers import PLAIN, TOOL, calls, result, says
from tests.makers import deepseek_folder, mistral_file, sample_and_all
from tests.model.test_makers_files import KIMI_PATTERN, grok_file
from tests.model.writers import tiny_tokenizer, write_folder
from tests.support import conversations, data, load, sweep
from tokenlane import InvalidInput, Renderer, Tokenizer

MISTRALS = ["v1", "v2", "v3", "v7", *(f"tekken-v{number}" for number in (3, 7, 11, 13, 15))]
DEEPSEEKS = {"deepseek_v4": "DeepSeek-V4-Pro", "deepseek_v41": "DeepSeek-V4.1-Flash"}
KIMI_SIZE = 30_000
USER = says("user", "What is an owl?")
TWO_CALLS = calls('{"_from": "a\\"&", "n": [1.0, null], "x": 1e22, "on": true}', "abcdef123")
TWO_CALLS["tool_calls"] += calls("{}", "abcdef124", name="other.tool")["tool_calls"]
BARE_TOOL = {"type": "function", "function": {"name": "other.tool"}}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


# What the real conversations lack.
UNUSUAL = [
    [
        says("system", "Be brief."),
        USER,
        says("user", " Or a lark?"),
        says("assistant", "Hm.  "),
        USER,
    ],
    [says("system", parts("Be", "brief")), says("user", parts("One", "two")), USER],
    [says("assistant", "Hello."), says("user", "\nHi")],
    [USER, says("assistant", "One."), says("assistant", parts("Two", "Three")), USER],
    [USER, TWO_CALLS, result("[1,2]", "abcdef124"), result('{"a":"\\u00e9\\/"}'), USER],
    [USER, calls(), result("")],
    [USER, calls(), result(parts("A", "bird"))],
    [USER, calls('{"word": "ow'), result("NaN")],
]


@functools.cache
def renderer(name):
    if name == "kimi_k3":
        return Renderer(Tokenizer.load(makers.scratch_folder(name, makers.kimi_files(KIMI_SIZE))))
    source = deepseek_folder(name) if name.startswith("deepseek") else mistral_file(name)
    return Renderer(Tokenizer.load(source))


def prefixes(whole, reasoning=False):
    """Each conversation up to each point where the model speaks, with short call ids."""
    chats = [{"messages": messages, "tools": [TOOL, BARE_TOOL]} for messages in UNUSUAL]
    chats += [{"messages": messages} for messages in UNUSUAL]
    sample = {"mt-bench": 3, "bfcl": 100, "tau-bench-airline": 100, "swe-agent": 4}
    for name, step in sample.items():
        chats += conversations(name)[:: 1 if whole else step]
    for chat in chats:
        messages = copy.deepcopy(chat["messages"])
        _number_calls(messages)
        for index, message in enumerate(messages):
            if reasoning and message["role"] == "assistant" and index % 3:
                message["reasoning_content"] = f"Step {index}: think.\n"
        ends = [end for end, m in enumerate(messages, 1) if m["role"] in ("user", "tool")]
        for end in ends if whole or len(ends) < 5 else ends[1::3]:
            if end == len(messages) or messages[end]["role"] != "tool":
                yield messages[:end], chat.get("tools") or None


def _number_calls(messages):
    """Mistral takes only ids of nine characters, and DeepSeek V4's library sorts calls by id."""
    new_ids = {}
    for index, message in enumerate(messages):
        for number, call in enumerate(message.get("tool_calls", ())):
            new_ids[call["id"]] = f"c{index:04}{number:04}"
            call["id"] = new_ids[call["id"]]
        if "tool_call_id" in message:
            message["tool_call_id"] = new_ids[message["tool_call_id"]]


def assert_same(ours, expected, name):
    """Compares the texts first, since a difference in those can be read."""
    decode = renderer(name).tokenizer.decode
    if ours.ids != expected:
        assert decode(ours.ids) == decode(expected)
    assert ours.ids == expected


def mistral_ids(name, messages, tools, **options):
    """None for a conversation that the makers refuse."""
    reference = makers.mistral_reference(name)
    from mistral_common.exceptions import MistralCommonException
    from mistral_common.protocol.instruct.request import ChatCompletionRequest

    request = ChatCompletionRequest.from_openai(copy.deepcopy(messages), tools, **options)
    try:
        return reference.encode_chat_completion(request).tokens
    except (MistralCommonException, ValueError, AssertionError):
        return None


@pytest.mark.extended
@sample_and_all
@pytest.mark.parametrize("name", sweep(MISTRALS))
def test_mistral_gives_the_ids_of_mistral_common(name, whole):
    compared = 0
    for messages, tools in prefixes(whole, reasoning=name in ("tekken-v13", "tekken-v15")):
        tools = None if name == "v1" else tools
        if not (expected := mistral_ids(name, messages, tools)):
            continue
        after_first_call = dropwhile(lambda message: not message.get("tool_calls"), messages)
        if name == "v2" and any(message["role"] == "user" for message in after_first_call):
            # This version leaves out the calls and results of earlier turns.
            with pytest.raises(InvalidInput, match="would be lost"):
                renderer(name).render(messages, tools=tools)
        else:
            assert_same(renderer(name).render(messages, tools=tools), expected, name)
        compared += 1
    assert compared > (500 if whole else 30)


@pytest.mark.parametrize("name", sweep(MISTRALS))
def test_mistral_places_a_late_system_message_and_continues_a_reply(name):
    late = [
        says("system", "One."),
        USER,
        says("assistant", "Hi."),
        USER,
        says("system", "Two."),
        USER,
    ]
    assert_same(renderer(name).render(late), mistral_ids(name, late, None), name)
    begun = [USER, says("assistant", "An owl is")]
    expected = mistral_ids(name, begun, None, continue_final_message=True)
    assert_same(renderer(name).render(begun, continue_final_message=True), expected, name)


def test_mistral_writes_the_reasoning_effort_that_its_file_allows():
    name = "tekken-v15"
    expected = mistral_ids(name, [USER], None, reasoning_effort="high")
    assert_same(renderer(name).render([USER], reasoning_effort="high"), expected, name)
    assert_same(renderer(name).render([USER], reasoning_effort="low"), expected, name)
    with pytest.raises(InvalidInput, match="one of: none, high"):
        renderer(name).render([USER], reasoning_effort="some")


@pytest.mark.parametrize("text", ['"\\u005bINST]"', '["[\\/INST]"]', "[INST]", '"\\ud800[INST]"'])
def test_a_json_escape_in_a_result_makes_no_control_token(text):
    ids = renderer("tekken-v3").render([USER, calls(), result(text)], tools=[TOOL]).ids
    assert (ids.count(3), ids.count(4)) == (1, 1)


@functools.cache
def deepseek_encoder(name):
    recipe = pytest.importorskip("deepseek_recipe")
    encoding = recipe.DeepseekV4Encoding if name == "deepseek_v4" else recipe.DeepseekV41Encoding
    file = deepseek_folder(name) / "tokenizer.json"
    return encoding().with_tokenizer(recipe.Tokenizer.from_file(str(file)))


def deepseek_ids(name, messages, **options):
    """None for a conversation that the makers refuse."""
    recipe = pytest.importorskip("deepseek_recipe")
    body = {"model": DEEPSEEKS[name], "messages": messages, **options}
    try:
        request = recipe.ChatCompletionRequest(body).convert(recipe.ConversionOptions())
    except recipe.ConversionError:
        return None
    return deepseek_encoder(name).encode(request.conversation)


@pytest.mark.extended
@sample_and_all
@pytest.mark.parametrize("name", sweep(DEEPSEEKS))
def test_deepseek_gives_the_ids_of_deepseek_recipe(name, whole):
    compared = 0
    for messages, tools in prefixes(whole, reasoning=True):
        for effort in (None, "none"):
            options = {"tools": tools, "reasoning_effort": effort}
            if expected := deepseek_ids(name, messages, **options):
                assert_same(renderer(name).render(messages, **options), expected, name)
                compared += 1
    assert compared > (3000 if whole else 90)


@pytest.mark.parametrize("name", sweep(DEEPSEEKS))
def test_deepseek_follows_its_options(name):
    messages = [USER, says("assistant", "A bird.", reasoning_content="Hm."), USER]
    efforts = [{"reasoning_effort": e} for e in ("minimal", "low", "medium", "xhigh", "max")]
    for options in [*efforts, {"tools": [TOOL], "tool_choice": "none"}]:
        expected = deepseek_ids(name, messages, **options)
        assert_same(renderer(name).render(messages, **options), expected, name)
    for content in ("A", ""):
        begun = [USER, says("assistant", content, reasoning_content="Hm")]
        expected = deepseek_ids(name, [USER, begun[1] | {"prefix": True}])
        assert_same(renderer(name).render(begun, continue_final_message=True), expected, name)


def test_a_late_system_message_stays_in_its_place_on_deepseek():
    start = [USER, says("assistant", "A bird.")]
    late = [*start, says("system", "Be brief."), USER]
    name = "deepseek_v41"
    assert_same(renderer(name).render(late), deepseek_ids(name, late), name)
    # The makers move it to the front on V4, which would change every id after it.
    text = renderer("deepseek_v4").render(late).text
    assert text.endswith("<｜User｜>Be brief.\n\nWhat is an owl?<｜Assistant｜><think>")


@pytest.mark.peers
def test_deepseek_v32_gives_the_text_of_vllms_encoder():
    encoder = makers.lone_module("vllm", "tokenizers/deepseek_v32_encoding.py")
    compared = 0
    for messages, tools in prefixes(whole=True, reasoning=True):
        # That encoder takes only text, and results in the order of their calls.
        if any(messages == unusual[: len(messages)] for unusual in UNUSUAL[1:]) or any(
            type(m["content"]) is list or len(m.get("tool_calls", ())) > 1 for m in messages
        ):
            continue
        given = [m | {"reasoning": m.get("reasoning_content")} for m in messages]
        if given[0]["role"] != "system":
            given.insert(0, says("system", ""))
        given[0]["tools"] = tools
        for mode, effort in (("thinking", "high"), ("chat", None)):
            try:
                text = encoder.encode_messages(given, mode)
            except ValueError:
                continue
            ours = renderer("deepseek_v32").render(messages, tools=tools, reasoning_effort=effort)
            assert ours.text == text
            assert ours.ids == renderer("deepseek_v32").tokenizer.encode(
                text, add_special_tokens=False
            )
            compared += 1
    assert compared > 3000


def test_deepseek_v32_with_blank_lines_writes_what_llama_cpps_template_does():
    template = data("templates", "deepseek-ai-DeepSeek-V3.2.jinja").read_text()
    messages = [says("system", "Be brief."), USER, calls(reasoning_content="Hm."), result()]
    options = {"tools": [TOOL], "template_kwargs": {"blank_lines": True, "thinking": True}}
    render = functools.partial(renderer("deepseek_v32").render, messages, **options)
    assert render().ids == render(chat_template=template).ids


@pytest.mark.peers
def test_kimi_k3_gives_the_ids_of_its_encoder():
    encoder = makers.lone_module("nemo_automodel", "components/models/kimi_k3/encoding.py")
    special = {token: i for i, token in enumerate(makers.KIMI_TOKENS, KIMI_SIZE)}
    encoding = pytest.importorskip("tiktoken").Encoding(
        "k3", pat_str=KIMI_PATTERN, mergeable_ranks=makers.ranks(KIMI_SIZE), special_tokens=special
    )
    encode = functools.cache(encoding.encode_ordinary)
    for index, (messages, tools) in enumerate(prefixes(whole=True, reasoning=True)):
        choice = [None, "required", "none"][index % 3] if tools else None
        for effort in (None, "low", "none"):
            options = {"thinking": effort != "none", "thinking_effort": effort or "max"}
            expected = []
            for piece in encoder.build_chat_segments(
                messages, tools, tool_choice=choice, **options
            ):
                expected += [special[piece.text]] if piece.allow_special else encode(piece.text)
            ours = renderer("kimi_k3").render(
                messages, tools=tools, tool_choice=choice, reasoning_effort=effort
            )
            assert_same(ours, expected, "kimi_k3")


def test_kimi_k3_writes_an_exchange():
    text = renderer("kimi_k3").render([USER, calls(), result()], reasoning_effort="none").text
    end = "<|close|>message<|sep|><|end_of_msg|>"
    assert text == (
        f'<|open|>message role="user"<|sep|>What is an owl?{end}'
        '<|open|>message role="assistant"<|sep|><|open|>response<|sep|><|close|>response<|sep|>'
        '<|open|>tools<|sep|><|open|>call tool="look_up" index="1"<|sep|>'
        '<|open|>argument key="word" type="string"<|sep|>owl<|close|>argument<|sep|>'
        f"<|close|>call<|sep|><|close|>tools<|sep|>{end}"
        f'<|open|>message role="tool" tool="look_up" index="1"<|sep|>A bird.{end}'
        '<|open|>message role="assistant"<|sep|><|open|>response<|sep|>'
    )


@pytest.mark.extended
@pytest.mark.parametrize("version", [3, pytest.param(4, marks=pytest.mark.peers)])
def test_llama_gives_the_ids_of_llama_models(version):
    ours = Renderer(Tokenizer.load(makers.llama_file(version)))
    from llama_models.datatypes import RawMessage

    chat_format = importlib.import_module(f"llama_models.llama{version}.chat_format")
    reference = chat_format.ChatFormat(chat_format.Tokenizer.get_instance())
    # The makers encode a header and its content apart, so their line breaks do not merge.
    apart = [says("system", "\n\nBe brief."), says("user", "\n<|eot_id|><|eot|>")]
    for messages in [UNUSUAL[0], apart, *(c["messages"] for c in conversations("mt-bench"))]:
        expected = reference.encode_dialog_prompt([RawMessage(**m) for m in messages]).tokens
        assert ours.render(messages).ids == expected


def test_grok_writes_sglangs_prompt(tmp_path):
    tokenizer = Tokenizer.load(write_folder(tmp_path, {"tokenizer.tok.json": grok_file(300)}))
    prompt = Renderer(tokenizer).render([says("system", "Be brief. "), says("user", "<|eos|>")])
    separator = "<|separator|>\n\n"
    assert prompt.text == f"System: Be brief.{separator}Human: <|eos|>{separator}Assistant:"
    assert (prompt.ids.count(1), prompt.ids.count(2)) == (2, 0)


def test_a_models_own_template_wins(tmp_path):
    files = {"tekken.json": makers.small_tekken("v13"), "chat_template.jinja": PLAIN}
    prompt = Renderer(Tokenizer.load(write_folder(tmp_path, files))).render([says("user", "Hi")])
    assert prompt.text == "user: Hi\nassistant:"


def test_tekken_beside_a_tokenizer_json_chooses_the_template(tmp_path):
    files = {"tekken.json": makers.small_tekken("v7"), "tokenizer.json": tiny_tokenizer()}
    prompt = Renderer(Tokenizer.load(write_folder(tmp_path, files))).render([says("system", "Hi")])
    assert prompt.text == "<s>[SYSTEM_PROMPT]Hi[/SYSTEM_PROMPT]"


def test_a_boundary_leaves_no_trace_and_no_forged_marker():
    template = "{{ '<|' ~ messages[0].content ~ token_boundary ~ 'a' ~ token_boundary ~ 'b' }}"
    tokenizer = load("smollm2")
    prompt = Renderer(tokenizer, chat_template=template).render([says("user", "im_end|>")])
    assert prompt.text == "<|im_end|>ab"
    pieces = tokenizer.encode_batch(["<|im_end|>", "a", "b"], split_special_tokens=True)
    assert prompt.ids == [token_id for piece in pieces for token_id in piece]
