"""Tool calls in every format: whole, cut, malformed and at random."""

import json
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.internals import resume, save
from tests.reply.replies import (
    FORMATS,
    add_up,
    encode,
    run,
    spelled,
    start,
    summary,
    tool,
    with_marker_tokens,
)
from tests.support import load, sweep, tricky_text
from tokenlane import InvalidInput

# One call of `f` whose argument `s` is @, as JSON, or %, as bare text. Then one call of `g`.
SAMPLES = {
    "hermes": '<tool_call>\n{"name": "f", "arguments": {"s": @}}\n</tool_call>\n'
    '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>',
    "qwen_xml": "<tool_call>\n<function=f>\n<parameter=s>\n%\n</parameter>\n</function>\n"
    "</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
    "glm": "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>%</arg_value>\n</tool_call>"
    "<tool_call>g</tool_call>",
    "dsml": '<｜DSML｜ calls>\n<｜DSML｜ invoke name="f">\n<｜DSML｜ parameter name="s" '
    'string="true">%</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n<｜DSML｜ invoke name="g">\n'
    "</｜DSML｜ invoke>\n</｜DSML｜ calls>",
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:7"
    '<|tool_call_argument_begin|>{"s": @}<|tool_call_end|><|tool_call_begin|>functions.g:8'
    "<|tool_call_argument_begin|><|tool_call_end|><|tool_calls_section_end|>",
    "gemma_4": '<|tool_call>call:f{s:<|"|>%<|"|>}<tool_call|><|tool_call>call:g{}<tool_call|>',
    "gpt_oss": ' to=functions.f<|channel|>commentary json<|message|>{"s": @}<|end|>'
    "<|start|>assistant<|channel|>analysis to=g code<|message|>{}",
    "mistral": '[TOOL_CALLS]f[ARGS]{"s": @}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}',
    "mistral_list": '[TOOL_CALLS] [{"arguments": {"s": @}, "name": "f", "id": "a"}, {"name": "g"}]',
    "llama_3": '{"type": "function", "name": "f", "parameters": {"s": @}}; {"name": "g"}',
    "python_list": "[f(s=@), g()]",
    "functionary_32": 'f\n{"s": @}>>>g\n{}',
    "granite_3": '<|tool_call|>[{"name": "f", "arguments": {"s": @}}, {"name": "g"}]',
    "command_r": 'Action:\n```json\n[\n{"tool_name": "f", "parameters": {"s": @}},\n'
    '{"tool_name": "g", "parameters": {}}\n]\n```',
}
each_sample = pytest.mark.parametrize("name", SAMPLES)
few_then_many = pytest.mark.parametrize("examples", [6, pytest.param(15, marks=pytest.mark.slow)])


@pytest.fixture(params=["ids", "text"])
def tok(request):
    return with_marker_tokens() if request.param == "ids" else load("smollm2")


def sample(name, value):
    text = SAMPLES[name]
    return text.replace("%", value) if "%" in text else text.replace("@", json.dumps(value))


def read(tok, name, text, reason="stop", **options):
    return run(start(tok, name, **options), encode(tok, text), reason)


def loaded(result):
    return [(name, json.loads(arguments)) for name, arguments in result[2]]


@few_then_many
@each_sample
def test_any_string_survives_as_an_argument(tok, name, examples):
    @settings(max_examples=examples)
    @given(tricky_text("\\", "'", "}", "]", "</tool_call>", "</parameter>x", "<think>", "null"))
    def check(value):
        value += "." if "</parameter>" in value else ""
        result = read(tok, name, sample(name, value))
        assert (result[:2], loaded(result)) == (("", ""), [("f", {"s": value}), ("g", {})])

    check()


@each_sample
def test_a_reply_cut_into_two_pushes_anywhere_gives_the_same_message(tok, name):
    lead = "" if name in ("llama_3", "python_list", "gpt_oss", "functionary_32") else "Ok."
    ids = encode(tok, lead + sample(name, "a </tool_call> b"))
    expected = (lead, "", [("f", '{"s": "a </tool_call> b"}'), ("g", "{}")])
    for at in range(len(ids)):
        assert run(start(tok, name), [ids[:at], ids[at:]]) == expected


@each_sample
def test_a_reply_cut_by_length_anywhere_loses_no_argument(tok, name):
    ids = encode(tok, sample(name, "lamp oil"))
    for at in range(len(ids)):
        text = tok.decode(ids[:at])
        content, _, calls = run(start(tok, name), ids[:at], "length")
        kept = content + "".join(arguments for _, arguments in calls)
        assert ("lamp" in kept) == ("lamp" in text)
        assert calls or content == text or name == "gpt_oss"
    assert calls[0] == ("f", '{"s": "lamp oil"}')


@each_sample
def test_a_long_argument_streams_after_its_name_in_a_small_state(name):
    tok, value = with_marker_tokens(), "lamp oil " * 2300
    text = sample(name, value).replace('"arguments": {"s"', '"name": "f", "arguments": {"s"')
    reply, ids = start(tok, name), encode(tok, text)
    deltas = [delta for token_id in ids[:-100] for delta in reply.push(token_id)]
    assert deltas[0]["tool_calls"][0]["function"] == {"name": "f", "arguments": ""}
    assert len(deltas) > len(ids) - 150
    assert len(save(reply)) < 400


def test_call_ids_are_the_models_own_or_fit_its_template(tok):
    def ids(name):
        reply = start(tok, name)
        reply.push(encode(tok, sample(name, "a")))
        return [call["id"] for call in reply.message["tool_calls"]]

    assert ids("kimi_k2") == ["functions.f:7", "functions.g:8"]
    made, given = ids("mistral")
    assert (len(made), made.isalnum(), given) == (9, True, "abcdefghi")
    assert len({*ids("hermes"), *ids("hermes")}) == 4


LONG = list(range(200))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ("string", "1.10", "1.10"),
        ("string", "null", "null"),
        ("string", "\n  x\n", "\n  x\n"),
        ("integer", "3", 3),
        ("integer", "three", "three"),
        ("integer", "1, 2", "1, 2"),
        ("number", "NaN", "NaN"),
        ("boolean", "True", True),
        ("array", "['a', (1, None), {'k': .5},]", ["a", [1, None], {"k": 0.5}]),
        ("array", "[1, 2", "[1, 2"),
        ("array", str(LONG), LONG),
        ("integer", "x" * 300, "x" * 300),
        ({}, "[1]", [1]),
        ({}, "[see](this)", "[see](this)"),
        ({}, f"{LONG} and more", f"{LONG} and more"),
        ({}, '"quoted"', '"quoted"'),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "none", "none"),
        ({}, "NULL", "NULL"),
        ("boolean", "TRUE", True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "3", "3"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/other"}, "1", "1"),
        ({"$ref": "#/properties/x", "type": 7}, "1", 1),
    ],
    ids=lambda value: str(value)[:16],
)
def test_bare_values_take_their_type_from_the_schema(schema, text, value):
    output = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>"
    tools = [tool("f", x=schema, other="string")]
    assert loaded(read(load("smollm2"), "qwen_xml", output, tools=tools)) == [("f", {"x": value})]


def test_python_values_become_json():
    values = st.recursive(
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats(-1e30, 1e30)
        | st.text("a\\\n'\"\x00é🦉\U000e0001"),
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.text("a:, "), inner, max_size=3)
        ),
        max_leaves=6,
    )
    tok = load("smollm2")

    @given(values)
    def check(value):
        ids = [i for char in f"[f(a={value!r},)]" for i in encode(tok, char)]
        assert loaded(run(start(tok, "python_list"), ids)) == [("f", {"a": value})]

    check()


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", "a <tool_call> b", None, []),
        ("hermes", '<tool_call>{"name": "f', None, []),
        ("hermes", '<tool_call>{"name": 3}</tool_call>', None, []),
        ("hermes", '<tool_call>{"arguments": {"n": 1}}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1</tool_call>a', "a", ['{"n": 1']),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1}</tool_call>', "", ['{"n": 1}']),
        ("hermes", '<tool_call>{"name": "f", "n": 1}</tool_call>', "", ['"n": 1}']),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}', "", ['{"n": 1}']),
        ("hermes", '<tool_call>{"name": "f", "arguments": "\\ud800"}', "", ["\ufffd"]),
        ("hermes", '<tool_call>{"name": "f", "arguments": null}</tool_call>', "", ["{}"]),
        ("hermes", '<tool_call>{"name": "f", "arguments": no}</tool_call>', "", ["no}"]),
        ("hermes", '<tool_call>{<tool_call>{"name": "f"} so', "<tool_call>{so", ["{}"]),
        ("qwen_xml", "<function=f><parameter=n>1</parameter>", "", ['{"n": 1}']),
        ("qwen_xml", "<tool_call><function=f>n is 1</function></tool_call>", None, []),
        ("glm", "<tool_call> is a tag", None, []),
        ("mistral", "[TOOL_CALLS]f[ARGS]just words", "", ["just words"]),
        ("llama_3", '{"name": "Ann", "age": 3}', None, []),
        ("llama_3", 'Say {"name": "f", "parameters": {}}', None, []),
        ("llama_3", '<|python_tag|>f.call(s="x")', "", ['{"s": "x"}']),
        ("python_list", "[see(this)] or [f()]", None, []),
        ("python_list", "[f(s='it's')]", "", ['{"s": "it\'s"}']),
    ],
)
def test_odd_and_malformed_calls(tok, name, text, content, calls):
    expected = (text if content is None else content, "", [("f", call) for call in calls])
    assert read(tok, name, text) == expected


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "glm", "dsml", "kimi_k2"])
def test_the_end_of_reasoning_after_its_calls_is_no_content(tok, name):
    result = read(tok, name, f"<think>a{sample(name, 'x')}\n</think>\n\n")
    assert (result[:2], loaded(result)) == (("", "a"), [("f", {"s": "x"}), ("g", {})])


@pytest.mark.parametrize("anywhere", [False, True])
@pytest.mark.parametrize("skip", [False, True])
def test_a_special_token_ends_a_name_even_if_it_is_skipped(skip, anywhere):
    text = "<|channel|>commentary to=functions.f<|constrain|>json<|message|>{}"
    options = {"skip_special_tokens": skip, "stop": "f!", "stop_anywhere": anywhere}
    assert read(load("gpt-oss"), "gpt_oss", text, **options) == ("", "", [("f", "{}")])


def test_a_json_answer_is_not_held_back_for_being_like_a_call(tok):
    assert start(tok, "llama_3").push(spelled(tok, '{"a"')) == [{"content": '{"a"'}]


def noise(name):
    form = FORMATS[name]
    patterns = (*form.reasoning, *form.calls, *form.call_lists, *form.pairs, *form.ignore)
    pieces = re.sub(r"\{[a-z]+}|\^", " ", " ".join(patterns)).split()
    pieces += ['{"name": "f", "arguments": ', "f", "s", "n", "1", "🦉", "<|im_start|>"]
    pieces += [*"\n \"'\\{}[](),:=<"]
    whole = sample(name, "é") if name in SAMPLES else "".join(pieces)
    starts = st.integers(0, len(whole)).map(lambda at: whole[:at])
    return st.lists(starts | st.sampled_from(pieces), max_size=10).map("".join)


@few_then_many
@pytest.mark.parametrize("name", sweep(FORMATS))
def test_any_output_reads_the_same_when_saved_and_resumed_at_each_id(name, examples):
    toks = st.sampled_from([with_marker_tokens(), load("smollm2")])

    @settings(max_examples=examples)
    @given(toks, noise(name), noise(name), st.booleans(), st.sampled_from(["stop", "length"]))
    def check(tok, prefill, text, anywhere, reason):
        options = {"stop": ["1\n", ">f"], "stop_anywhere": anywhere, "parse_tools": name != "think"}
        prompt, ids = FORMATS[name].turn_starts[0] + prefill[:40], encode(tok, text)
        reply = start(tok, name, prompt, **options)
        deltas = reply.push([])
        for token_id in ids:
            state, reply = save(reply), start(tok, name, **options)
            resume(reply, state)
            deltas += reply.push(token_id)
        deltas += reply.finish(reason)
        resume(start(tok, name, **options), save(reply))
        expected = (summary(*add_up(deltas)), reply.finish_reason, reply.token_count)
        for chunks in ([ids], ids):
            other = start(tok, name, prompt, **options)
            assert (run(other, chunks, reason), other.finish_reason, other.token_count) == expected

    check()


ODD_VALUES = [None, True, -1, 9, "", "\ud800", "body", "value", "pairs", [], ["a"], {}]


def with_one_field_changed(state):
    """Copies of a state in which one field, at any depth, has each odd value."""
    for key in sorted({*state, "held", "mode"}):
        inner = state.get(key)
        for value in with_one_field_changed(inner) if isinstance(inner, dict) else ODD_VALUES:
            yield state | {key: value}


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "python_list"])
def test_an_edited_state_is_refused_or_gives_a_reply_that_can_be_sent(name):
    tok = with_marker_tokens()
    ids = encode(tok, sample(name, "🦉"))

    def rest_of_reply(state, at):
        reply = start(tok, name, stop="x")
        resume(reply, json.dumps(state))
        deltas = reply.push(ids[at:]) + reply.finish("stop")
        json.dumps(deltas, ensure_ascii=False).encode()
        return reply.finish_reason

    outcomes = Counter()
    for at in range(0, len(ids), 3):
        reply = start(tok, name, stop="x")
        reply.push(ids[:at])
        state = json.loads(save(reply))
        assert rest_of_reply(state, at) == "tool_calls"
        for edited in with_one_field_changed(state):
            try:
                assert rest_of_reply(edited, at)
                outcomes["accepted"] += 1
            except InvalidInput as error:
                outcomes[error.param] += 1
    assert outcomes.keys() == {"accepted", "stream_state"}
    assert min(outcomes.values()) > 100


def test_a_state_inside_a_call_is_refused_where_calls_are_not_parsed():
    tok = with_marker_tokens()
    state = json.loads(save(start(tok, "qwen_xml", tools=None)))
    state["parser"] = {"mode": "value"}
    with pytest.raises(InvalidInput, match="damaged"):
        resume(start(tok, "qwen_xml", tools=None), json.dumps(state))
