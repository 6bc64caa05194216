"""Output that is slightly wrong gives what was meant, or something that a client sees is wrong."""

import json
import re

import pytest

from tests.internals import resume, save
from tests.reply.formats.vectors import FAMILIES, marker_tokens
from tests.reply.replies import FORMATS, add_up, encode, run, start, summary, tool
from tests.support import load, sweep

TOOLS = [tool("find", q="string", n="integer"), tool("get-time.v2")]
OWL, BOTH = ("find", {"q": "owl"}), ("find", {"q": "owl", "n": 2})
QWEN = "<tool_call>\n<function=find>\n{}\n</function>\n</tool_call>"
QWEN_OWL = QWEN.format("<parameter=q>\nowl\n</parameter>")
GLM = "<tool_call>find\n<arg_key>q</arg_key>\n<arg_value>{}</tool_call>"
MINIMAX = '<minimax:tool_call>\n<invoke name="find">\n{}\n</invoke>\n</minimax:tool_call>'
INVOKE = (
    '<｜DSML｜invoke name="find">\n<｜DSML｜parameter {}</｜DSML｜parameter>\n</｜DSML｜invoke>'
)
DSML = f"<｜DSML｜tool_calls>\n{INVOKE}\n</｜DSML｜tool_calls>"
KIMI = (
    "<|tool_calls_section_begin|><|tool_call_begin|>{}<|tool_call_argument_begin|>{}"
    "<|tool_call_end|><|tool_calls_section_end|>"
)
GEMMA = "<|tool_call>{}<tool_call|>"
HERMES = '<tool_call>\n{{"name": "find", "arguments": {}}}\n</tool_call>'


def tokenizer(kind):
    return load("tiny" if kind == "ids" else "smollm2")


@pytest.fixture(params=["ids", "text"])
def tok(request):
    """With one token for each marker, and with none."""
    return tokenizer(request.param)


def read(tok, name, text, tools=TOOLS):
    """The reply, once it is seen to be the same if it is saved and resumed at each id."""
    ids = encode(tok, text)
    whole = run(start(tok, name, tools=tools), [ids])
    stream, deltas = start(tok, name, tools=tools), []
    for token_id in ids:
        state, stream = save(stream), start(tok, name, tools=tools)
        resume(stream, state)
        deltas += stream.push(token_id)
    assert summary(*add_up(deltas + stream.finish("stop"))) == whole
    return whole


def calls_of(tok, name, text, tools=TOOLS):
    content, reasoning, calls = read(tok, name, text, tools)
    assert (content, reasoning) == ("", "")
    return [(function, json.loads(arguments)) for function, arguments in calls]


MEANT = [
    # A value ends where a declared key or the next call opens, or where the reply ends.
    ("qwen_xml", QWEN.format("<parameter=q>\nowl\n<parameter=n>\n2\n</parameter>"), [BOTH]),
    ("qwen_xml", QWEN.format("<parameter=n>\n2\n<parameter=q>\nowl"), [BOTH]),
    ("qwen_xml", QWEN.format("<parameter=q>\nowl") + "\n" + QWEN_OWL, [OWL, OWL]),
    ("qwen_xml", "<tool_call>\n<function=find>\n<parameter=q>\nowl\n" + QWEN_OWL, [OWL, OWL]),
    ("qwen_xml", QWEN.format("<parameter=q>\nowl") + "\n", [OWL]),
    (
        "qwen_xml",
        QWEN.format("<parameter=q>\nowl") + "<tool_call><function=other></function></tool_call>",
        [OWL, ("other", {})],
    ),
    ("qwen_xml", QWEN_OWL.removesuffix("</function>\n</tool_call>") + QWEN_OWL, [OWL, OWL]),
    ("glm", GLM.format("owl") + "\n" + GLM.format("owl</arg_value>"), [OWL, OWL]),
    ("glm", GLM.format("owl\n<arg_key>n</arg_key>\n<arg_value>2</arg_value>"), [BOTH]),
    ("minimax_m2", MINIMAX.format('<parameter name="q">owl\n<parameter name="n">2'), [BOTH]),
    (
        "glm",
        "<tool_call>find<arg_key>n</arg_key><arg_value>2</tool_call>" * 2,
        [("find", {"n": 2})] * 2,
    ),
    # One of a pair's markers is missing or doubled.
    ("glm", "<tool_call>find<arg_key>q</arg_key>owl</arg_value></tool_call>", [OWL]),
    ("glm", "<tool_call>find<arg_key>q<arg_value>owl</arg_value></tool_call>", [OWL]),
    ("glm", GLM.format("owl</arg_value>n</arg_key><arg_value>2</arg_value>"), [BOTH]),
    ("qwen_xml", QWEN.format("<parameter=q>\n<parameter=q>\nowl\n</parameter></parameter>"), [OWL]),
    ("gemma_4", GEMMA.format('call:find{q:owl<|"|>,n:2}'), [BOTH]),
    (
        "gemma_4",
        GEMMA.format('call:find{n:2,q:a, b:c}<|"|>}'),
        [("find", {"n": 2, "q": "a, b:c}"})],
    ),
    ("gemma_4", GEMMA.format('call:find{q:12<|"|>}'), [("find", {"q": "12"})]),
    ("gemma_4", GEMMA.format(f'call:find{{q:{"a, " * 99}<|"|>}}'), [("find", {"q": "a, " * 99})]),
    ("gemma_4", GEMMA.format('call:find{x:[a b<|"|>]}'), [("find", {"x": ["a b"]})]),
    ("gemma_4", GEMMA.format('call:find{q:owl,x:<|"|>y<|"|>}'), [("find", {"q": "owl", "x": "y"})]),
    ("gemma_4", "<|tool_call>call:find{q:owl,n:2}", [BOTH]),
    ("dsml", DSML.format('name="q">12'), [("find", {"q": "12"})]),
    ("dsml", DSML.format('name="n">12'), [("find", {"n": 12})]),
    # A part of a call's head is missing or garbled.
    ("dsml", INVOKE.format('name="q" string="true">owl'), [OWL]),
    ("minimax_m2", '<invoke name="find"><parameter name="q">owl</parameter></invoke>', [OWL]),
    ("seed", "<function=find><parameter=q>owl</parameter></function></seed:tool_call>", [OWL]),
    ("gemma_4", GEMMA.format('find{q:<|"|>owl<|"|>}'), [OWL]),
    ("gemma_4", GEMMA.format(':find{q:<|"|>owl<|"|>}'), [OWL]),
    ("kimi_k2", KIMI.format("functions_find_1", '{"q": "owl"}'), [OWL]),
    ("kimi_k2", KIMI.format("functionsfind1", '{"q": "owl"}'), [OWL]),
    ("kimi_k2", KIMI.format("functions.find", '{"q": "owl"}'), [OWL]),
    ("kimi_k2", KIMI.format("functions_get_time_v2_13", "{}"), [("get-time.v2", {})]),
    ("mistral", '[TOOL_CALLS]find{"q":"owl"}[TOOL_CALLS]find{"q":"owl"}', [OWL, OWL]),
    ("functionary", '<function=find{"q": "owl"}</function>', [OWL]),
    ("gpt_oss", '<|channel|>commentary to=functions.find json{"q": "owl"}', [OWL]),
    # Quotes and spaces inside a tag.
    ("minimax_m2", MINIMAX.replace('"', "").format("<parameter name=q>owl</parameter>"), [OWL]),
    ("minimax_m2", MINIMAX.format("<parameter  name = 'q' >owl</ parameter >"), [OWL]),
    ("qwen_xml", '<function = "find" ><parameter = q>owl</parameter></function >', [OWL]),
    ("qwen_xml", QWEN.format('<parameter="q">\nowl\n</parameter>'), [OWL]),
    ("dsml", DSML.format("name=q string=true>owl"), [OWL]),
    # JSON.
    ("hermes", HERMES.format('{"q": "a\n\tb"}'), [("find", {"q": "a\n\tb"})]),
    ("hermes", HERMES.format(json.dumps('{"q": "a\nb"}')), [("find", {"q": "a\nb"})]),
    ("python_list", '[find(q="owl"))]', [OWL]),
    ("hermes", HERMES.format('{"q": "owl"}}') * 2, [OWL, OWL]),
    ("mistral", '[TOOL_CALLS]find[ARGS]{"q": "owl"}}', [OWL]),
    ("kimi_k2", KIMI.format("functions.find:0", '{"q": "owl"}}}'), [OWL]),
    ("qwen_xml", QWEN.format('{"q": "owl"}'), [OWL]),
    # All the arguments are wrapped in one key.
    ("dsml", DSML.format('name="arguments" string="false">{"q": "owl", "n": 2}'), [BOTH]),
    ("dsml", DSML.format('name="input" string="true">{"q": "owl"}'), [OWL]),
    ("glm", GLM.replace(">q<", ">input<").format('{"q": "owl"}</arg_value>'), [OWL]),
    ("hermes", HERMES.format('{"arguments": {"q": "owl"}}'), [OWL]),
]


@pytest.mark.parametrize(("name", "text", "calls"), MEANT, ids=lambda value: str(value)[:12])
def test_a_slightly_malformed_call_gives_what_was_meant(tok, name, text, calls):
    assert calls_of(tok, name, text) == calls


def test_a_value_that_cannot_be_text_ends_at_the_calls_closer(tok):
    text = QWEN.format("<parameter=n>\n2") + "\nDone."
    assert read(tok, "qwen_xml", text) == ("Done.", "", [("find", '{"n": 2}')])


@pytest.mark.parametrize(
    "unit", ["</function>", "<parameter=x>", "</parameter> ", "\n", "<tool_call>"]
)
def test_a_value_full_of_markers_streams_in_a_small_state(tok, unit):
    stream = start(tok, "qwen_xml", tools=TOOLS)
    stream.push(encode(tok, "<tool_call><function=find><parameter=q>a" + unit * 500))
    assert len(stream.message["tool_calls"][0]["function"]["arguments"]) > len(unit) * 450
    assert len(save(stream)) < 800


def test_a_garbled_header_keeps_its_number_in_the_calls_id(tok):
    stream = start(tok, "kimi_k2", tools=TOOLS)
    run(stream, encode(tok, KIMI.format("functions_find_7", "{}")))
    assert stream.message["tool_calls"][0]["id"] == "functions.find:7"


@pytest.mark.parametrize(
    "value",
    [
        "a </parameter> b </arg_value> c",
        "a\n</function>\n</tool_call>",
        "</tool_call>\n" * 40,
        "<parameter=other>\nb <arg_key>other</arg_key><arg_value>b",
        "a <parameter=q> b <arg_key>q</arg_key>",
        "use <function=find> or <tool_call>find, but not <tool_call><function=foo></function>",
        "\n\na\n\n",
    ],
    ids=lambda value: value[:12],
)
def test_markers_inside_a_closed_value_are_its_text(tok, value):
    texts = {
        "qwen_xml": QWEN.format(f"<parameter=q>\n{value}\n</parameter>"),
        "glm": GLM.format(f"{value}</arg_value>"),
    }
    for name, text in texts.items():
        assert calls_of(tok, name, text) == [("find", {"q": value})]


@pytest.mark.parametrize(
    "arguments",
    [
        {"input": {"q": "owl"}, "n": 2},
        {"input": {"other": 1}},
        {"input": "owl"},
        {"inputs": {"q": "owl"}},
    ],
)
def test_arguments_that_only_look_wrapped_stay_as_they_are(tok, arguments):
    assert calls_of(tok, "hermes", HERMES.format(json.dumps(arguments))) == [("find", arguments)]


def test_a_key_that_the_tool_allows_is_no_wrapper(tok):
    arguments, open_to_any = {"input": {"q": "owl"}}, tool("find", q="string")
    open_to_any["function"]["parameters"]["additionalProperties"] = True
    for declared in (tool("find", q="string", input="object"), open_to_any, tool("other")):
        text = HERMES.format(json.dumps(arguments))
        assert calls_of(tok, "hermes", text, [declared]) == [("find", arguments)]


def test_wrapped_arguments_that_are_cut_are_not_lost(tok):
    ids = encode(tok, '<tool_call>{"name": "find", "arguments": {"input": {"q": "ow')
    calls = run(start(tok, "hermes", tools=TOOLS), ids, "length")[2]
    assert calls == [("find", '{"input": {"q": "ow')]


@pytest.mark.parametrize(
    "text",
    [
        QWEN.format("<parameter=q>\nowl") + "\nAnd now:\n" + QWEN_OWL,
        QWEN.format("<parameter=q>\nowl\n</parameter> oh\n<parameter=n>\n2\n</parameter>"),
    ],
)
def test_a_value_whose_end_is_unknown_does_not_parse(tok, text):
    arguments = read(tok, "qwen_xml", text)[2][0][1]
    assert "owl" in arguments
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


@pytest.mark.parametrize(
    ("name", "talk"),
    [
        ("qwen_xml", "Some use <function=foo> as syntax."),
        ("qwen_xml", "Write `<tool_call><function=find>` first."),
        ("glm", "I could use <tool_call> here, but no."),
        ("glm", "I could use <tool_call>find, but no."),
        ("glm", "It goes between <tool_call> and </tool_call>, as <tool_call>...</tool_call>."),
        ("minimax_m2", 'Write <invoke name="foo"></invoke> or <invoke name="find"> there.'),
        ("hermes", "Use <tool_call> here."),
    ],
)
def test_a_marker_that_no_call_follows_is_text(tok, name, talk):
    assert read(tok, name, f"<think>{talk}\n</think>\n\n{talk}") == (talk, talk, [])


def test_in_reasoning_a_whole_head_needs_arguments_too(tok):
    talk = "Write [TOOL_CALLS]find[ARGS] and so on."
    assert read(tok, "mistral", f"[THINK]{talk}[/THINK]Hello.") == ("Hello.", talk, [])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=assistant<|channel|>final",
        "<|channel|>commentary to=assistant",
        " to=assistant<|channel|>final",
        "<|channel|>analysis to=assistant<|message|><|end|><|start|>assistant to=assistant"
        "<|channel|>final",
    ],
)
def test_a_message_to_the_assistant_is_no_call(header):
    assert read(tokenizer("ids"), "gpt_oss", f"{header}<|message|>Hi") == ("Hi", "", [])


@pytest.mark.parametrize("recipient", ["functions.assistant", "assistant_2", "python"])
def test_a_message_to_any_other_recipient_is_a_call(recipient):
    calls = read(tokenizer("ids"), "gpt_oss", f" to={recipient}<|channel|>analysis<|message|>f(1)")
    assert calls == ("", "", [(recipient.removeprefix("functions."), "f(1)")])


@pytest.mark.parametrize("name", [name for name in FORMATS if FORMATS[name].reasoning])
def test_a_second_end_of_reasoning_is_no_content(tok, name):
    opener, closer = FORMATS[name].reasoning_markers
    assert read(tok, name, f"{opener}a{closer}b {closer}", None) == ("b ", "a", [])


def test_a_spelled_end_of_reasoning_is_content_if_there_was_no_reasoning():
    text = "It ends with </think>."
    assert read(tokenizer("text"), "hermes", text) == (text, "", [])
    assert read(tokenizer("ids"), "hermes", text) == ("It ends with .", "", [])


STRING = {"type": "object", "properties": {"q": {"type": "string"}}}


@pytest.mark.parametrize(
    "parameters",
    [
        {"oneOf": [{"properties": {"n": {}}}, STRING]},
        {"anyOf": [{"$ref": "#/$defs/a~1b"}], "$defs": {"a/b": STRING}},
        {"$ref": "#/$defs/a", "$defs": {"a": {"allOf": [STRING, {"$ref": "#"}]}}},
        {"additionalProperties": {"type": "string"}},
    ],
)
def test_a_bare_value_finds_its_type_under_the_root(parameters):
    tools = [{"type": "function", "function": {"name": "find", "parameters": parameters}}]
    text = QWEN.format("<parameter=q>\n123\n</parameter>")
    assert calls_of(tokenizer("ids"), "qwen_xml", text, tools) == [("find", {"q": "123"})]


# A marker is a token, a tag, or a tag's opening part.
MARKERS = [
    "|".join(map(re.escape, marker_tokens())),
    r"<[^<>]+>",
    r"<[^<>=]+=\"?|```(?:json)?|>>>|call:|functools|functions\.",
]


def with_one_marker_deleted_or_doubled(text):
    places = {found.span() for pattern in MARKERS for found in re.finditer(pattern, text)}
    for begin, end in sorted(places):
        yield text[:begin] + text[end:]
        yield text[:end] + text[begin:]


def parsed(calls):
    try:
        return [(name, json.loads(arguments)) for name, arguments in calls]
    except ValueError:
        return None


def is_well_formed(text, calls, meant):
    """Whether the text is just how the model would write these other calls."""
    if [arguments for _, arguments in calls] == [arguments for _, arguments in meant]:
        return True  # Only a name differs, and it is a name that the text has.
    [(_, arguments), *rest] = calls
    [value] = [arguments[key] for key in arguments if arguments[key] != meant[0][1][key]]
    value = "".join(value)
    closers = re.findall(r"</[^<>]*(?:arg_value|parameter)[^<>]*>|<\|close\|>", value)
    # The value holds a doubled marker, or else a closer and a value whose opener is gone.
    holds_marker = len(closers) == 1 or re.fullmatch(r"<[^/<>]+>[é2]", value)
    return holds_marker and value in text and rest == meant[1:]


@pytest.mark.parametrize("name", sweep(name for name in FAMILIES if name != "think"))
def test_one_marker_deleted_or_doubled_never_gives_other_valid_arguments(tok, name):
    tried = 0
    for reply in FAMILIES[name].replies:
        meant = parsed(reply.calls)
        if not meant:
            continue
        assert parsed(run(start(tok, name), [encode(tok, reply.text)])[2]) == meant
        for text in with_one_marker_deleted_or_doubled(reply.text):
            tried += 1
            content, reasoning, calls = run(start(tok, name), [encode(tok, text)])
            calls = parsed(calls)
            if calls is None or calls == meant:
                continue
            if len(calls) < len(meant) and all(call in meant for call in calls):
                # A call that is not read is there to see, unless one tag was all of it.
                is_seen = len(content + reasoning) > len(reply.content + reply.reasoning)
                assert is_seen or (calls == meant[:1] and not re.search(r"\bg\b", text)), text
            else:
                assert is_well_formed(text, calls, meant), repr((text, calls))
    assert tried
