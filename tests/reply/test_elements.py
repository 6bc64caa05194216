"""Arguments as nested elements, which MiniMax M3 writes."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.reply.formats.vectors import minimax_m3
from tests.reply.replies import encode, random_chunks, run, start, tool, with_marker_tokens
from tests.support import load
from tokenlane import InvalidInput, ReplyFormat

PREFIX = "]<]minimax[>["
KEYS = st.sampled_from(["item", "a", "b c", "invoke", "é"])
TEXTS = st.lists(st.sampled_from([*' \n"\\]<1', "</a>", "true", "[1]", "🦉"])).map("".join)
VALUES = st.recursive(
    TEXTS | st.integers() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


def as_elements(value):
    match value:
        case dict():
            members = value.items()
        case list():
            members = [("item", item) for item in value]
        case _:
            return value if isinstance(value, str) else json.dumps(value)
    return "".join(f"{PREFIX}<{key}>{as_elements(item)}{PREFIX}</{key}>" for key, item in members)


def schema_of(value):
    match value:
        case dict():
            return {"type": "object", "properties": {k: schema_of(v) for k, v in value.items()}}
        case list():
            return {"type": "array", "prefixItems": list(map(schema_of, value))}
    return {"type": {str: "string", bool: "boolean"}.get(type(value), "number")}


def call(elements):
    return minimax_m3('<tool_call>\n<invoke name="f">') + elements + minimax_m3("</invoke>")


def arguments_of(text, **types):
    tok = with_marker_tokens()
    stream = start(tok, "minimax_m3", tools=[tool("f", **types)])
    [(_, arguments)] = run(stream, encode(tok, call(minimax_m3(text))))[2]
    return arguments


@given(st.dictionaries(KEYS, VALUES, max_size=3), st.booleans(), st.integers(0, 99))
def test_any_arguments_come_back_by_their_schema(arguments, is_token, seed):
    tok = with_marker_tokens() if is_token else load("smollm2")
    tools = [tool("f", **schema_of(arguments)["properties"])]
    ids = encode(tok, call(as_elements(arguments)))
    _, _, [(name, found)] = run(start(tok, "minimax_m3", tools=tools), random_chunks(ids, seed))
    assert (name, json.dumps(json.loads(found))) == ("f", json.dumps(arguments))


def test_without_a_schema_items_make_a_list_and_layout_is_no_text():
    text = "\n<a>\n  <item><b>1</b></item>\n  <item> x</item>\n</a>\n<c></c>\n"
    assert arguments_of(text) == '{"a": [{"b": 1}, " x"], "c": ""}'


def test_a_type_is_found_through_references_and_unions():
    rows = {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#/properties/id"}}]}
    text = "<rows><row>12</row></rows>"
    assert arguments_of(text, id="string", rows=rows) == '{"rows": ["12"]}'


def test_a_tag_that_is_a_special_token_is_still_a_tag():
    assert load("smollm2").token_id("<filename>") is not None
    assert arguments_of("<filename>a.py</filename>") == '{"filename": "a.py"}'


@pytest.mark.parametrize(
    "text", ["<a>1<b>2</b>", "<a><b>1</a>", "<a>1", "x<a>1</a>", "</a>", "<a>" * 300]
)
def test_tags_that_do_not_fit_leave_the_arguments_invalid(text):
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments_of(text))


def test_a_long_string_streams():
    tok = with_marker_tokens()
    stream = start(tok, "minimax_m3", tools=[tool("f", q="string")])
    stream.push(encode(tok, minimax_m3('<tool_call><invoke name="f"><q>red owl')))
    assert stream.message["tool_calls"][0]["function"]["arguments"] == '{"q": "red owl'


def test_a_call_is_whole_without_its_closers_only_if_the_model_ended_it():
    tok = with_marker_tokens()
    ids = encode(tok, minimax_m3('<tool_call><invoke name="f"><n>1</n>'))
    assert run(start(tok, "minimax_m3"), ids, "stop")[2] == [("f", '{"n": 1}')]
    assert run(start(tok, "minimax_m3"), ids, "length")[2] == [("f", '{"n": 1')]


def test_elements_need_a_marker_before_their_tags():
    with pytest.raises(InvalidInput, match="needs a marker and then a closing tag"):
        ReplyFormat("own", calls="<call {name}>{elements}</call>")
