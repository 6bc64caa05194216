"""Best effort, strict schemas and GBNF, over HTTP."""

import json

import openai
import pytest

from tests.reply.replies import tool

TAGS = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
SCHEMA = {"type": "object", "properties": {"tags": TAGS}}
CALL = '[{"name": "label", "arguments": {"tags": ["a"]}}]'


@pytest.fixture
def front(smollm2_front):
    return smollm2_front


def chat_with_tools(front, tools, **options):
    """SmolLM2's own template takes no tools."""
    template = "{{ tools | tojson }}{{ messages[0].content }}"
    return front.chat(tools=tools, chat_template=template, **options)


def sent_grammar(front):
    return front.engine.bodies[-1]["structured_outputs"]


def as_format(schema, **fields):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, **fields}}


def strict(definition):
    return definition | {"function": definition["function"] | {"strict": True}}


def test_a_response_format_is_a_best_effort_unless_it_is_strict(front):
    front.engine.says('{"tags": ["a"]}')
    for fields in ({}, {"strict": False}):
        assert front.content(response_format=as_format(SCHEMA, **fields)) == '{"tags": ["a"]}'
        tags = sent_grammar(front)["json"]["properties"]["tags"]
        assert tags == {"type": "array", "items": {"type": "string"}}
    with pytest.raises(openai.BadRequestError, match="at #/properties/tags: uniqueItems") as caught:
        front.chat(response_format=as_format(SCHEMA, strict=True))
    assert caught.value.param == "response_format"


def test_only_a_strict_tool_is_refused_and_it_is_named(front):
    label, count = tool("label", tags=TAGS), tool("count", file={"format": "path"})
    front.engine.says(CALL)
    answer = chat_with_tools(front, [strict(count), label], tool_choice="required")
    assert json.loads(answer.choices[0].message.tool_calls[0].function.arguments) == {"tags": ["a"]}
    with pytest.raises(openai.BadRequestError) as caught:
        chat_with_tools(front, [count, strict(label)], tool_choice="required")
    place = "the tool 'label' cannot be used at #/properties/tags: uniqueItems"
    assert place in caught.value.body["message"]
    assert caught.value.param == "tools"


@pytest.mark.parametrize(
    "options",
    [
        {"tool_choice": "required"},
        {"tool_choice": {"type": "function", "function": {"name": "label"}}},
        {"response_format": {"type": "json_object"}},
    ],
)
def test_a_malformed_tool_is_named(front, options):
    with pytest.raises(openai.BadRequestError) as caught:
        chat_with_tools(front, [tool("count"), tool("label", tags="list")], **options)
    assert "'label' cannot be used at #/properties/tags: type" in caught.value.body["message"]


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "yes" | "no"',
        '\n# An answer.\r\nroot ::= word "s"\r\nword ::= [a-z]+\r\n',
        'start: "yes" | "no"',
        'start: "yes" | "a ::= b"',
        '// root ::= a\nstart: "yes"',
    ],
)
def test_a_grammar_is_gbnf_or_lark(front, grammar):
    front.engine.says("yes")
    assert front.content(structured_outputs={"grammar": grammar}) == "yes"
    assert sent_grammar(front)["grammar"] == grammar


def test_bad_gbnf_is_refused_in_its_own_terms(front):
    with pytest.raises(openai.BadRequestError, match="no rule") as caught:
        front.chat(structured_outputs={"grammar": "root ::= other"})
    assert caught.value.param == "structured_outputs"


@pytest.mark.parametrize("grammar", ["#" * 9999, 7], ids=["comment", "number"])
def test_what_is_neither_gbnf_nor_lark_is_refused(front, grammar):
    with pytest.raises(openai.BadRequestError, match=r"lark|grammar"):
        front.chat(structured_outputs={"grammar": grammar})
