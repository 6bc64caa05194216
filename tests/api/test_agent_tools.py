"""Tools that are deferred, added, removed, built in, custom or in a namespace."""

import json

import openai
import pytest
from pydantic import TypeAdapter

from tests.api import agent
from tests.api.agent import ASK, MESSAGES_TOOL, RESPONSES_TOOL
from tests.api.test_responses import streamed
from tests.support import load

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
CLOCK = {"name": "clock", "input_schema": {"type": "object"}}
FUNCTION = {"type": "function", "name": "clock"}
SEARCH = {"type": "tool_search", "execution": "client"}
DEFERRED = {"defer_loading": True}
REFERENCE = {"type": "tool_reference", "name": "weather"}
FOUND = {"type": "tool_reference", "tool_name": "weather"}
USE = {
    "role": "assistant",
    "content": [{"type": "tool_use", "id": "a", "name": "clock", "input": {}}],
}
DIGITS = {"syntax": "lark", "definition": 'start: INT ("\\n" INT)*\n%import common.INT'}


def post(front, path, history=(ASK,), suffix="", **body):
    fields = {"input": history} if path == RESPONSES else {"messages": history, "max_tokens": 999}
    return front.server.post(path + suffix, json=fields | body)


def prompt(front, path, history=(ASK,), **body):
    response = post(front, path, history, "/render", **body)
    assert response.status_code == 200, response.text
    return load("qwen3").decode(response.json()["token_ids"])


def system(kind, tool):
    return {"role": "system", "content": [{"type": kind, "tool": tool}]}


def result(block):
    content = [{"type": "tool_result", "tool_use_id": "a", "content": [block]}]
    return {"role": "user", "content": content}


def update(**tools):
    return {"type": "configuration_update", "tools": tools}


ADDITIONS = [
    (MESSAGES, [CLOCK, MESSAGES_TOOL | DEFERRED], [USE, result(FOUND)]),
    # SGLang takes this spelling in a result too.
    (MESSAGES, [CLOCK, MESSAGES_TOOL | DEFERRED], [USE, result(REFERENCE)]),
    (MESSAGES, [CLOCK, MESSAGES_TOOL | DEFERRED], [system("tool_addition", REFERENCE)]),
    (
        MESSAGES,
        [CLOCK],
        [system("tool_addition", {"type": "tool_definition", "definition": MESSAGES_TOOL})],
    ),
    (
        RESPONSES,
        [SEARCH, RESPONSES_TOOL | DEFERRED],
        [
            {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "rain"}},
            {"type": "tool_search_output", "call_id": "a", "tools": [RESPONSES_TOOL | DEFERRED]},
        ],
    ),
    (RESPONSES, [FUNCTION], [{"type": "additional_tools", "tools": [RESPONSES_TOOL]}]),
    (RESPONSES, [FUNCTION], [update(add=[{"definition": RESPONSES_TOOL}])]),
    (
        RESPONSES,
        [FUNCTION, RESPONSES_TOOL | DEFERRED],
        [update(add=[{"reference": {"type": "function", "name": "weather"}}])],
    ),
]


@pytest.mark.parametrize(("path", "tools", "addition"), ADDITIONS)
def test_a_tool_is_shown_where_it_is_added_and_can_then_be_forced(front, path, tools, addition):
    before = prompt(front, path, tools=tools)
    after = prompt(front, path, [ASK, *addition], tools=tools)
    assert "Today's weather." not in before
    assert after.count("Today's weather.") == 1
    assert after.startswith(before.removesuffix("assistant\n"))
    front.engine.says(agent.thinks("Hm.") + agent.call("weather", city="Oslo"))
    choice = {"type": "tool" if path == MESSAGES else "function", "name": "weather"}
    response = post(front, path, [ASK, *addition], tools=tools, tool_choice=choice)
    assert (response.status_code, "Oslo" in response.text) == (200, True)
    assert agent.last_prompt(front.engine).startswith(after)


def test_the_first_tools_join_the_templates_list(front):
    added = {"type": "additional_tools", "role": "developer", "tools": [RESPONSES_TOOL]}
    assert prompt(front, RESPONSES, [added, ASK]) == prompt(
        front, RESPONSES, tools=[RESPONSES_TOOL]
    )
    assert "weather" in prompt(front, RESPONSES, [ASK, added]).partition("</tools>\n")[0]


@pytest.mark.parametrize(
    ("path", "tools"),
    [
        (MESSAGES, [MESSAGES_TOOL | DEFERRED, {"type": "tool_search_tool_regex", "name": "s"}]),
        (RESPONSES, [RESPONSES_TOOL | DEFERRED, {"type": "tool_search"}]),
    ],
)
def test_a_search_that_nobody_runs_hides_no_tool(front, path, tools):
    assert "Today's weather." in prompt(front, path, tools=tools)


@pytest.mark.parametrize(
    ("path", "tools", "removal"),
    [
        (MESSAGES, [CLOCK, MESSAGES_TOOL], system("tool_removal", REFERENCE)),
        (RESPONSES, [FUNCTION, RESPONSES_TOOL], update(replace=[{"reference": FUNCTION}])),
        (
            RESPONSES,
            [FUNCTION, RESPONSES_TOOL],
            update(remove=[{"type": "function", "name": "weather"}]),
        ),
    ],
)
def test_a_removed_tool_stays_in_the_prompt_and_is_never_called(front, path, tools, removal):
    text = prompt(front, path, [ASK, removal], tools=tools)
    assert text.startswith(prompt(front, path, tools=tools).removesuffix("assistant\n"))
    assert "You can no longer call: weather." in text
    for name, status in (("clock", 200), ("weather", 502)):
        front.engine.says(agent.call(name))
        assert post(front, path, [ASK, removal], tools=tools).status_code == status


@pytest.mark.parametrize(
    ("tool", "arguments", "key"),
    [
        ({"type": "shell"}, {"commands": ["ls"]}, "action"),
        ({"type": "local_shell"}, {"type": "exec", "command": ["ls"], "env": {}}, "action"),
        ({"type": "apply_patch"}, {"type": "update_file", "path": "a", "diff": "+b"}, "operation"),
        (SEARCH, {"query": "rain"}, "arguments"),
    ],
)
def test_a_built_in_tool_is_called_in_its_own_shape_and_read_back(front, tool, arguments, key):
    written = agent.call(tool["type"], **arguments)
    front.engine.says(written)
    [item] = post(front, RESPONSES, tools=[tool]).json()["output"]
    TypeAdapter(openai.types.responses.ResponseOutputItem).validate_python(item)
    assert item["type"] == f"{tool['type']}_call"
    assert arguments.items() <= item[key].items()
    items = [data["item"] for data in streamed(front, tools=[tool]) if "item" in data]
    assert [(each["status"], each[key]) for each in items] == [
        ("in_progress", item[key]),
        ("completed", item[key]),
    ]
    assert written in prompt(front, RESPONSES, [ASK, item], tools=[tool])


def test_arguments_that_do_not_fit_a_built_in_tool_come_back_as_they_are(front):
    front.engine.says(agent.call("apply_patch", path="a"))
    [item] = post(front, RESPONSES, tools=[{"type": "apply_patch"}]).json()["output"]
    assert (item["type"], item["arguments"]) == ("function_call", '{"path": "a"}')


@pytest.mark.parametrize(("owners", "namespace"), [(["birds"], "birds"), (["birds", "bats"], None)])
def test_a_bare_name_gets_the_only_namespace_that_has_it(front, owners, namespace):
    tools = [{"type": "namespace", "name": owner, "tools": [FUNCTION]} for owner in owners]
    tools.append({"type": "custom", "name": "count", "format": {"type": "grammar", **DIGITS}})
    front.engine.says(agent.call("clock"))
    [item] = post(front, RESPONSES, tools=tools).json()["output"]
    assert (item["name"], item.get("namespace")) == ("clock", namespace)


def custom(path, grammar):
    if path == RESPONSES:
        return {"type": "custom", "name": "count", "format": {"type": "grammar", **grammar}}
    fields = {"name": "count", "format": {"type": "grammar", "grammar": grammar}}
    return {"type": "custom", "custom": fields}


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize("grammar", [DIGITS, {"syntax": "regex", "definition": r"\d+\n\d+"}])
def test_a_custom_tools_grammar_goes_to_the_engine_and_is_checked(front, path, grammar):
    tools = [custom(path, grammar)]
    front.engine.says(agent.call("count", numbers="1\n2"))
    assert '"input":"1\\n2"' in post(front, path, tools=tools).text
    assert "count" in front.engine.bodies[-1]["structured_outputs"]["structural_tag"]
    front.engine.says(agent.call("count", input="1\ntwo"))
    assert post(front, path, tools=tools).status_code == 502
    recursive = {"syntax": "lark", "definition": 'start: "(" start? ")"'}
    refusal = post(front, path, tools=[custom(path, recursive)])
    assert (refusal.status_code, "is recursive" in refusal.text) == (400, True)


def test_a_custom_tool_in_a_chat_is_forced_streamed_and_read_back(front):
    written = agent.call("count", input="1\n2")
    front.engine.says(agent.thinks("Hm.") + written)
    options = {"model": "m", "messages": [ASK], "tools": [custom(CHAT, DIGITS)]}
    options["tool_choice"] = {"type": "custom", "custom": {"name": "count"}}
    message = front.client.chat.completions.create(**options).choices[0].message
    [call] = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "count", "1\n2")
    chunks = agent.sent_events(front.server.post(CHAT, json=options | {"stream": True}))
    [delta] = [
        each for chunk in chunks for each in chunk["choices"][0]["delta"].get("tool_calls", ())
    ]
    assert delta["custom"] == {"name": "count", "input": "1\n2"}
    assert written in prompt(front, CHAT, [ASK, message.model_dump(exclude_none=True)])


@pytest.mark.parametrize(
    ("field", "beta", "is_eager"),
    [(None, "", False), (True, "", True), (None, "fine-grained-tool-streaming-2025-05-14", True)],
)
def test_an_input_streams_only_where_the_client_asks(front, field, beta, is_eager):
    front.engine.says(agent.call("weather", city="Oslo in the rain"))
    tools = [MESSAGES_TOOL | {"eager_input_streaming": field}]
    body = {"messages": [ASK], "max_tokens": 99, "tools": tools, "stream": True}
    sent = agent.sent_events(
        front.server.post(MESSAGES, json=body, headers={"anthropic-beta": beta})
    )
    pieces = [data["delta"]["partial_json"] for data in sent if "index" in data and "delta" in data]
    assert json.loads("".join(pieces)) == {"city": "Oslo in the rain"}
    assert (len(pieces) > 1) == is_eager


@pytest.mark.parametrize("kind", ["function", "custom", "apply_patch"])
def test_only_a_namespace_may_hold_tools(front, kind):
    response = post(front, RESPONSES, tools=[FUNCTION | {"type": kind, "tools": [RESPONSES_TOOL]}])
    assert response.status_code == 400
    assert "only a namespace" in response.json()["error"]["message"]
