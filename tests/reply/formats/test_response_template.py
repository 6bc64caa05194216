import json

import pytest

from tests.model.writers import tiny_folder, write_folder
from tests.reply.replies import TOOLS, as_format, encode, run, start
from tests.support import load, needs_transformers
from tokenlane import InvalidInput, Tokenizer, inspect_model

NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
WHOLE = {"type": "function", "function": "{content}"}
EACH = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
# The field `tool_calls`, and the same two calls as it describes them.
KINDS = {
    "json": (
        {"open_pattern": r"\s*<c>", "close": "</c>", "content": "json", "transform": WHOLE},
        '<c>{"name": "f", "arguments": {"s": "1", "n": 1}}</c>\n<c>{"name":"g","arguments":{}}</c>',
    ),
    "json with other keys": (
        {
            "open": ["<c>", "<d>"],
            "close": "</c>",
            "content": "json",
            "transform": {"function": {"name": "{content.tool}", "arguments": "{content.args}"}},
        },
        '<c>{"tool": "f", "args": {"s": "1", "n": 1}}</c><d>{"tool": "g", "args": {}}</c>',
    ),
    "named json": (
        {
            "open_pattern": r"<c>(?:to|for)=(?:functions\.)?(?P<name>\w+).*?<m>",
            "close": "</c>",
            "content": "json",
            "transform": NAMED,
        },
        '<c>to=functions.f json<m>{"s": "1", "n": 1}</c><c>for=g<m>{}</c>',
    ),
    "loose json": (
        {
            "open_pattern": r"<c>call:(?P<name>\w+)",
            "close": "</c>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]},
            "transform": NAMED,
        },
        "<c>call:f{s:<q>1<q>,n:1}</c><c>call:g{}</c>",
    ),
    "xml": (
        {
            "open_pattern": r"\s*<c>\s*<f=(?P<name>[^>\n]+)>",
            "close_pattern": r"</f>\s*</c>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<p=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</p>"},
            "transform": NAMED,
        },
        "<c>\n<f=f>\n<p=s>\n1\n</p>\n<p=n>\n1\n</p>\n</f>\n</c>\n<c><f=g></f></c>",
    ),
    "flagged xml": (
        {
            "open_pattern": r'<c name="(?P<name>[^"]+)">',
            "close": "</c>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r'<p k="(?P<key>\w+)" s="(?P<flag>yes|no)">(?P<value>.*?)</p>',
                "value_parser_by": {
                    "group": "flag",
                    "parsers": {"yes": {"name": "text"}, "no": {"name": "json"}},
                },
            },
            "transform": NAMED,
        },
        '<c name="f"><p k="s" s="yes">1</p><p k="n" s="no">1</p></c><c name="g"></c>',
    ),
    "json list": (
        {"open": "<c>", "content": "json", "transform_each": True, "transform": EACH},
        '<c>[{"name": "f", "arguments": {"s": "1", "n": 1}}, {"name": "g", "arguments": {}}]',
    ),
    "python": (
        {
            "open": "<c>",
            "close": "</c>",
            "content": "python-call-list",
            "transform_each": True,
            "transform": EACH,
        },
        "<c>[f(s='1', n=1), g()]</c>",
    ),
}
HERMES = '<think><tool_call>{"arguments":'
PROMPT, START = "<r>old<turn>\n<r>\n", "Hm.\n</r>\n\nOk.\n"
EXPECTED = ("Ok.", "Hm.", [("f", {"s": "1", "n": 1}), ("g", {})])


def template(calls):
    fields = {
        "thinking": {"open": "<r>", "close": "</r>"},
        "tool_calls": {"repeats": not calls.get("transform_each"), **calls},
        "content": {"close_pattern": r"\s*(?:<\|im_end\|>|$)", "repeats": True, "join": ""},
    }
    return {"start_anchor": "<turn>\n", "fields": fields}


def model_declaring(path, spec, chat_template=HERMES):
    config = {"response_template": spec, "chat_template": chat_template}
    return write_folder(tiny_folder(path), {"tokenizer_config.json": config})


def declaring(path, spec):
    return Tokenizer.load(model_declaring(path, spec))


def ours(tok, reply_format, prompt, output):
    content, reasoning, calls = run(start(tok, reply_format, prompt), encode(tok, output))
    return content, reasoning, [(name, json.loads(arguments)) for name, arguments in calls]


def theirs(spec, prompt, output):
    from transformers.utils.chat_parsing import parse_response

    message = parse_response(output, spec, prefix=prompt, tools=TOOLS)
    calls = [tuple(call["function"].values()) for call in message["tool_calls"]]
    return message["content"], message.get("thinking") or message["reasoning_content"], calls


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_call_is_read(kind):
    calls, output = KINDS[kind]
    assert ours(load("smollm2"), template(calls), PROMPT, START + output) == EXPECTED


@needs_transformers
@pytest.mark.parametrize("kind", KINDS)
def test_transformers_reads_the_same(kind):
    calls, output = KINDS[kind]
    assert theirs(template(calls), PROMPT, START + output) == EXPECTED


@needs_transformers
@pytest.mark.parametrize(
    ("model_type", "output"),
    [
        (
            "qwen3",
            '<think>\na\n</think>\n\nb\n<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>',
        ),
        (
            "qwen3_5",
            "<think>a</think>b\n\n<tool_call>\n<function=f>\n<parameter=n>\n3\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            "gemma4",
            '<|channel>thought\na\n<channel|>b<|tool_call>call:f{s:<|"|>c<|"|>}<tool_call|>',
        ),
    ],
)
def test_the_templates_that_transformers_ships_are_read_as_it_reads_them(model_type, output):
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS as shipped

    (spec,) = (spec for types, spec in shipped.items() if model_type in types)
    assert ours(load("smollm2"), spec, "", output) == theirs(spec, "", output)


def test_a_models_own_declaration_wins_over_its_chat_template(tmp_path):
    calls, output = KINDS["xml"]
    assert ours(declaring(tmp_path, template(calls)), None, PROMPT, START + output) == EXPECTED


def test_a_field_that_does_not_repeat_holds_one_call():
    spec = template(KINDS["json"][0] | {"repeats": False})
    assert ours(load("smollm2"), spec, "", '<c>{"name": "g"}</c>') == ("", "", [("g", {})])


def test_the_start_of_a_turn_between_two_parts_is_no_content():
    fields = {"thinking": {"open": "<r>", "close": "<e>"}, "content": {"open": "<a>"}}
    spec = {"start_anchor": "<s>assistant", "fields": fields}
    ids = encode(tok := load("smollm2"), "<r>a<e><s>assistant<a>b")
    assert run(start(tok, spec, tools=None), ids) == ("b", "a", [])


def test_calls_that_cannot_be_read_are_refused_and_reasoning_is_still_read(tmp_path):
    tok = declaring(tmp_path, template({"open": "<tool_call>", "content": "kv-lines"}))
    assert run(start(tok, None, PROMPT, tools=None), encode(tok, START)) == ("Ok.\n", "Hm.", [])
    with pytest.raises(InvalidInput, match="kv-lines"):
        start(tok, None)
    assert any("kv-lines" in problem for problem in inspect_model(tmp_path).problems)


def test_reasoning_that_cannot_be_read_is_refused_until_a_format_is_named(tmp_path):
    tok = declaring(tmp_path, {"fields": {"thinking": {"open_pattern": "<r>(?=x)", "close": "<"}}})
    with pytest.raises(InvalidInput, match="Name a format"):
        start(tok, None, tools=None)
    assert ours(tok, "hermes", "", "<think>a</think>b") == ("b", "a", [])


@pytest.mark.parametrize(
    ("calls", "name"),
    [
        ({"open_pattern": r"<tool_call>(?=\s*\{)", "content": "json"}, "hermes"),
        ({"open_pattern": r"<call>(?=\s*\{)", "content": "json"}, "response_template"),
        (
            {"open_pattern": r"<tool_call>(?P<name>\w+)(?=\{)", "content": "json"},
            "response_template",
        ),
    ],
)
def test_the_chat_templates_format_is_the_fallback_only_if_it_agrees(calls, name, tmp_path):
    spec = {"fields": {"thinking": {"open": "<think>", "close": "</think>"}, "tool_calls": calls}}
    assert inspect_model(model_declaring(tmp_path, spec)).reply_format == name


@pytest.mark.parametrize(
    ("spec", "hint"),
    [
        (template({"open_pattern": "<c>(?=x)", "content": "json"}), "(?=x)"),
        (template({"open": "<c>", "content": "kv-lines"}), "kv-lines"),
        (template(KINDS["json"][0]) | {"version": 2}, "version"),
        (template(KINDS["named json"][0] | {"transform": EACH}), "name in open_pattern"),
        (template(KINDS["json"][0] | {"transform": NAMED}), "name in open_pattern"),
        (template(KINDS["json"][0] | {"transform": {"function": {"name": "{a.b}"}}}), "{a.b}"),
        ({"fields": {"score": {}}}, "score"),
        ({"fields": [1]}, "malformed"),
        ({"fields": {"thinking": {"open": "<a>"}}}, "both an opener and a closer"),
        ({"fields": {"thinking": {"open_pattern": "(a|b)" * 5, "close": "c"}}}, "alternatives"),
        (
            template({"open": "<c>", "content": "json", "content_args": {"unquoted_keys": True}}),
            "dialect of JSON",
        ),
    ],
)
def test_a_declaration_that_cannot_be_used_says_why(spec, hint, tmp_path):
    with pytest.raises(InvalidInput) as caught:
        as_format(spec)
    assert hint in str(caught.value)
    report = inspect_model(model_declaring(tmp_path, spec, "<think>"))
    assert any(hint in problem for problem in report.problems)
