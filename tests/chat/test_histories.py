"""Histories as agents send them, and replies that come back, render on every template."""

import base64
import copy
import io
import json
import os
from itertools import product

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from tests import internals
from tests.chat.helpers import PLAIN, TOOL, calls, renderer, result, says, with_template
from tests.model.writers import tiny_folder
from tests.support import load, template_sweep
from tokenlane import InvalidInput, Renderer, ReplyStream, Tokenizer

HI = says("user", "Hi")
TEMPLATES = template_sweep()
WITHOUT_CALLS = {
    *("HuggingFaceTB-SmolLM3-3B", "google-gemma-2-2b-it"),
    *("llama-cpp-rwkv-world", "microsoft-Phi-3.5-mini-instruct"),
}
WITHOUT_TOOLS = WITHOUT_CALLS | {
    *("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"),
    "deepseek-ai-DeepSeek-V3.1",
}
WITH_CALLS = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{% for key, value in c.function.arguments.items() %}({{ key }}={{ value }}){% endfor %}"
    "{% endfor %};{% endfor %}"
)
STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.content }}]{% endfor %}"
)


def two_calls():
    owl, cat = calls(call_id="aaaaaa111"), calls('{"word": "cat"}', "bbbbbb222")
    return owl | {"tool_calls": owl["tool_calls"] + cat["tool_calls"]}


OWL, CAT = result("Qbird", "aaaaaa111"), result("Qpet", "bbbbbb222")


def text(source, *messages, **options):
    return renderer("gpt2").render(messages, chat_template=source, **options).text


def traits_of(chosen):
    return internals.chat_format(chosen).traits


def render(chosen, *messages, **options):
    before = copy.deepcopy(messages)
    prompt = chosen.render(messages, tools=[TOOL] if traits_of(chosen).tools else None, **options)
    assert messages == before
    return prompt


def with_calls(path):
    chosen = with_template(path.stem)
    if not (traits_of(chosen).tool_calls and traits_of(chosen).tool_results):
        pytest.skip("this template has no tool calls")
    return chosen


@pytest.mark.parametrize("path", TEMPLATES)
def test_tools_and_calls_are_found_in_each_template_that_has_them(path):
    """Other tests pass over a template in which the probe finds none."""
    traits = traits_of(with_template(path.stem))
    assert traits.tools == (path.stem not in WITHOUT_TOOLS)
    assert (traits.tool_calls and traits.tool_results) == (path.stem not in WITHOUT_CALLS)


def test_results_follow_the_order_of_their_calls():
    written = text(WITH_CALLS, HI, two_calls(), CAT, OWL)
    assert written == "user:Hi;assistant:(word=owl)(word=cat);tool:Qbird;tool:Qpet;"


def test_calls_in_neighbouring_messages_are_one_exchange():
    first, second = calls(call_id="aaaaaa111"), calls('{"word": "cat"}', "bbbbbb222")
    assert text(WITH_CALLS, HI, first, second, CAT, OWL).endswith("tool:Qbird;tool:Qpet;")
    oss = renderer("gpt-oss")
    assert render(oss, HI, first, second, CAT, OWL) == render(oss, HI, first, OWL, second, CAT)


def test_a_result_without_an_id_takes_the_free_place():
    assert text(WITH_CALLS, HI, two_calls(), CAT, says("tool", "X")).endswith("X;tool:Qpet;")


@pytest.mark.parametrize("path", TEMPLATES)
def test_results_out_of_order_are_sorted_unless_the_template_writes_ids(path):
    chosen = with_calls(path)
    written = render(chosen, HI, two_calls(), CAT, OWL).text
    if written.count("aaaaaa111") == 2 or "command-r7b" in path.name:  # It numbers the ids.
        assert written.index("Qpet") < written.index("Qbird")
    else:
        assert written == render(chosen, HI, two_calls(), OWL, CAT).text
        assert written.index("Qbird") < written.index("Qpet")


def test_parallel_calls_are_written_one_by_one_where_the_template_needs_it():
    first, second = calls(call_id="aaaaaa111"), calls('{"word": "cat"}', "bbbbbb222")
    oss = renderer("gpt-oss")
    assert render(oss, HI, two_calls(), CAT, OWL) == render(oss, HI, first, OWL, second, CAT)
    with pytest.raises(InvalidInput, match="after its own call"):
        oss.extend(render(oss, HI), [11], [OWL, CAT], keep_history=True)


@pytest.mark.parametrize(
    ("arguments", "written"),
    [
        ('{"q": "ow', '(invalid_arguments={"q": "ow)'),
        ("[1]", "(invalid_arguments=[1])"),
        ("null", ""),
    ],
)
def test_arguments_that_are_no_object_keep_their_text(arguments, written):
    assert text(WITH_CALLS, HI, calls(arguments)) == f"user:Hi;assistant:{written};"


@pytest.mark.parametrize("path", TEMPLATES)
def test_every_order_of_roles_renders_with_each_text_in_its_place(path):
    chosen = with_template(path.stem)
    traits = traits_of(chosen)
    roles = ["user", "assistant", "system", "developer"]
    if traits.tool_calls and traits.tool_results:
        roles.append("tool")

    # These templates themselves gather all system messages at the front.
    gathers = "DeepSeek-V3" in path.name or "Solar-Open" in path.name
    for order in product(roles, repeat=3):
        messages, words = [HI], []
        for number, role in enumerate([*order, "user"]):
            word = f"Q{number}Q"
            messages += [calls(), result(word)] if role == "tool" else [says(role, word)]
            if not (gathers and role in ("system", "developer")):
                words.append(word)
        written = render(chosen, *messages).text
        assert sorted(words, key=written.index) == words, order


@pytest.mark.parametrize(
    "name",
    ["Qwen3.5-4B", "openai-gpt-oss-120b", "MiniMax-M2", "mistralai-Mistral-Nemo-Instruct-2407"],
)
def test_a_system_message_after_a_result_changes_nothing_before_it(name):
    history = [says("system", "Be brief."), HI, calls(reasoning="Hm."), result("Qbird")]
    before = render(with_template(name), *history).text.partition("Qbird")[0]
    after = render(with_template(name), *history, says("system", "Qnote")).text
    assert after.startswith(before + "Qbird")
    assert "Qnote" in after


def test_turns_are_merged_or_filled_in_only_for_a_template_that_refuses_them():
    messages = [says("assistant", "a"), says("system", "b"), says("user", "c")]
    assert text(STRICT, *messages) == "[ ][a][b\n\nc]"
    assert text(PLAIN, HI, HI) == "user: Hi\nuser: Hi\nassistant:"


def test_a_result_whose_call_was_trimmed_away_becomes_a_user_message():
    assert "user<|message|>Qbird" in render(renderer("gpt-oss"), OWL).text


@pytest.mark.parametrize(
    "reply", [[calls() | {"content": "Qwait"}], [says("assistant", "Qwait"), calls()]]
)
def test_text_beside_a_call_leaves_gemma_4s_turn_open(reply):
    gemma = with_template("google-gemma-4-31B-it")
    written = render(gemma, HI, *reply, result()).text
    last_turn = written.rpartition("<|turn>model\n")[2]
    assert "<turn|>" not in last_turn
    assert last_turn.index("Qwait") < last_turn.index("<|tool_call>")


@pytest.mark.parametrize("name", ["LFM2-8B-A1B", "ibm-granite-granite-3.3-2B-Instruct"])
def test_calls_that_a_template_cannot_write_are_written_as_the_model_does(name):
    chosen = with_template(name)
    prompt = render(chosen, HI)
    history = render(chosen, HI, two_calls(), OWL, CAT).text
    said = history.removeprefix(prompt.text).partition("<|im_end|>")[0].partition("<|end_of")[0]
    read = message_of(chosen, prompt, said)["tool_calls"]
    assert [json.loads(call["function"]["arguments"])["word"] for call in read] == ["owl", "cat"]


def message_of(chosen, prompt, said):
    stream = ReplyStream(chosen.tokenizer, prompt, parse_tools=True)
    for token_id in chosen.tokenizer.encode(said, add_special_tokens=False):
        stream.push(token_id)
    stream.finish()
    return stream.message


@pytest.mark.parametrize("path", TEMPLATES)
def test_any_reply_that_we_give_can_be_sent_back(path):
    """The replies are pieces of what the template writes, cut and joined anywhere."""
    chosen = with_calls(path)
    prompt = render(chosen, HI)
    # Text that a template cannot write beside calls would be a reply of its own.
    words = "So." if traits_of(chosen).text_beside_calls else None
    sound = two_calls() | {"content": words, "reasoning": "Hm."}
    sound["tool_calls"][1]["function"]["arguments"] = '{"a": [1, {"b": null}], "c": null}'
    history = render(chosen, HI, sound, OWL, CAT).text
    shared = os.path.commonprefix([prompt.text, history])  # noqa: RUF071
    said = history.removeprefix(shared.removesuffix("<")).partition("Qpet")[0]
    # Calls inside reasoning would not count, since the template's own words follow them here.
    if ReplyStream(chosen.tokenizer, prompt).in_reasoning:
        closer = prompt.reply_format.reasoning_markers[1]
        said = said if closer in said else closer + said
    places = st.integers(0, len(said))

    call_counts = set()

    @settings(max_examples=20)
    @example(len(said), 0, 0)
    @given(places, places, places)
    def check(cut, start, end):
        reply = message_of(chosen, prompt, said[:cut] + said[start:end])
        results = [result("Qok", call["id"]) for call in reply.get("tool_calls") or ()]
        assert render(chosen, HI, reply, *results or [HI]).text.count("Qok") == len(results)
        assert "Qnext" in render(chosen, HI, reply, *results, says("user", "Qnext")).text
        call_counts.add(len(results))

    check()
    assert max(call_counts) > 0


SCHEMAS = [
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"oneOf": [{"type": "integer"}, {"type": "null"}], "default": None},
    {"anyOf": [{"type": "string"}, {"type": "null"}]},
    {"type": ["string", "null"]},
    {"type": "array"},
    {"type": "object"},
    {"type": "array", "items": {"type": ["integer", "string"]}},
    {"type": "object", "properties": {"inner": True}, "additionalProperties": True},
    {"$ref": "#/$defs/Other"},
    {},
    True,
]


def tool_with(schema):
    parameters = {"type": "object", "properties": {"qparam": schema}}
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


@pytest.mark.parametrize("path", TEMPLATES)
def test_everyday_schemas_render(path):
    chosen = with_template(path.stem)
    if not traits_of(chosen).tools:
        pytest.skip("this template has no tools")
    for schema in SCHEMAS:
        written = chosen.render([HI], tools=[tool_with(schema)]).text
        # Functionary's template itself skips a parameter whose schema is no object.
        assert "qparam" in written or schema is True


def test_a_number_as_the_default_of_an_enum_is_written_as_a_number():
    written = renderer("gpt-oss").render([HI], tools=[tool_with(SCHEMAS[0])]).text
    assert "qparam?: number, // default: 1," in written


@pytest.mark.parametrize("key", ["text", "contents", "parts"])
def test_words_under_another_key_than_content_are_refused(key):
    with pytest.raises(InvalidInput, match=f"no \"content\", and its '{key}'"):
        renderer("smollm2").render([{"role": "user", key: "Hi"}])


def test_a_key_that_the_template_reads_needs_no_content():
    assert (
        text("{{ messages[0].content }}{{ messages[0].ask }}", {"role": "user", "ask": "a"}) == "a"
    )


def test_the_limit_on_images_counts_those_that_are_kept():
    png = io.BytesIO()
    Image.new("RGB", (8, 8)).save(png, "PNG")
    url = "data:;base64," + base64.b64encode(png.getvalue()).decode()
    turn = [
        says("user", [{"type": "image_url", "image_url": {"url": url}}]),
        says("assistant", "a"),
    ]
    messages = (turn * 257)[:-1]
    with pytest.raises(InvalidInput, match="limit is 256"):
        renderer("smolvlm").render(messages)
    prompt = renderer("smolvlm").render(messages, max_prompt_tokens=4000, overflow="drop_oldest")
    assert len(prompt.media) == 257 - len(prompt.dropped) // 2 == 3


def test_more_messages_than_a_template_can_write_are_blamed_or_dropped(monkeypatch):
    internals.limit_template_time(monkeypatch, 0.05)
    # The work sets in at 100 messages, so that even a slow machine writes fewer in that time.
    slow = "{% for m in messages %}{% for n in messages[99:100] %}{% for i in range(99999) %}"
    slow += "{% for j in range(99) %}{% endfor %}{% endfor %}{% endfor %}"
    slow += "{{ m.content }} {% endfor %}"
    with pytest.raises(InvalidInput, match="Drop older turns") as caught:
        text(slow, *[HI] * 1000)
    assert caught.value.param == "messages"
    assert text(slow, *[HI] * 1000, max_prompt_tokens=3, overflow="drop_oldest") == "Hi Hi "


def test_the_control_tokens_are_exactly_the_added_tokens_that_a_user_cannot_type():
    qwen = renderer("qwen3")
    frame = qwen.render([says("user", "")]).ids
    for token_id in range(151643, qwen.tokenizer.vocab_size):
        typed = qwen.render([says("user", qwen.tokenizer.decode([token_id]))]).ids
        is_blocked = typed.count(token_id) == frame.count(token_id)
        assert is_blocked == (token_id in internals.control_ids(qwen))
    assert qwen.tokenizer.end_ids <= internals.control_ids(qwen)


def test_without_a_template_only_special_tokens_are_control_tokens():
    assert internals.control_ids(
        Renderer(load("gpt2").with_added_tokens(["    "], special=False))
    ) == {50256}


@pytest.mark.parametrize(("stated", "ids"), [({}, [257, 256]), ({"bos_token": None}, [256])])
def test_a_bos_that_only_config_json_names_reaches_the_template(tmp_path, stated, ids):
    tiny_folder(tmp_path, {"config.json": {"bos_token_id": 257}, "tokenizer_config.json": stated})
    source = "{{ bos_token }}{{ messages[0].content }}"
    chosen = Renderer(Tokenizer.load(tmp_path), chat_template=source)
    assert chosen.render([says("user", "ab")]).ids == ids
