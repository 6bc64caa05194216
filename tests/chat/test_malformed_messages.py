"""Each fault of a message is named, and each unusual form that is allowed is understood."""

import pytest

from tests.chat.helpers import PLAIN, calls, result, says
from tests.support import load
from tokenlane import InvalidInput, Renderer

ALL = "{{ tools | tojson }}{% for m in messages %}{{ m | tojson }}{% endfor %}"
HI = says("user", "Hi")


def render(template, *messages, **options):
    return Renderer(load("smollm2"), chat_template=template).render(list(messages), **options).text


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        (says("assistant", "", function_call={"name": "f"}), "retired field"),
        (says("assistant", "a", reasoning=["b"]), "reasoning that is not a string"),
        (says("user", [{"type": "text", "text": 1}]), "text is not a string"),
        (calls() | {"role": "user", "content": "a"}, "list in an assistant message"),
        (says("assistant", "", tool_calls={"id": "a"}), "list in an assistant message"),
        (calls(name=None), 'that has a "name"'),
        (calls(call_id=7), "id that is not a string"),
    ],
)
def test_a_fault_is_named_with_its_message(message, fault):
    with pytest.raises(InvalidInput, match=rf"messages\[1\] .*{fault}"):
        render(ALL, HI, message)


def test_a_result_that_the_template_would_drop_is_refused():
    template = PLAIN.replace("in messages", "in messages if m.role != 'tool'")
    with pytest.raises(InvalidInput, match="lacks tool results"):
        render(template, HI, result())


def test_thinking_parts_become_the_reasoning():
    template = "{% for m in messages %}[{{ m.reasoning_content }}]{{ m.content }}{% endfor %}"
    parts = [{"type": "thinking", "thinking": text} for text in ("H", "m")]
    turn = says("assistant", [*parts, {"type": "text", "text": "Ok"}])
    assert render(template, HI, turn) == "[]Hi[Hm]Ok"


@pytest.mark.parametrize("union", ["anyOf", "oneOf"])
def test_a_template_that_needs_one_type_gets_the_first_of_a_union(union):
    template = (
        "{% for tool in tools or [] %}{{ tool.function.name + tool.function.description }}"
        "{% for p in tool.function.parameters.properties.values() %}<{{ p.type + '' }}>"
        "{% endfor %}{% endfor %}"
    )
    properties = {"n": {union: [{"type": "null"}, {"type": "integer"}]}}
    function = {"name": "f", "description": "", "parameters": {"properties": properties}}
    tools = [{"type": "function", "function": function}]
    assert render(template + PLAIN, HI, tools=tools).startswith("f<integer>")
