"""A chat completion's `tool_choice` of the type "allowed_tools"."""

import openai
import pytest

from tests.api import agent
from tests.api.agent import ASK, CHAT_TOOL, RESPONSES_TOOL

CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [CLOCK, CHAT_TOOL]


def allowing(*names, mode="auto"):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def rendered(front, path="/v1/chat/completions/render", **body):
    response = front.server.post(path, json={"messages": [ASK], "input": [ASK]} | body)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_it_is_the_request_that_offers_only_those_tools(front, mode):
    narrowed = rendered(front, tools=TOOLS, tool_choice=allowing("weather", mode=mode))
    plain = rendered(front, tools=[CHAT_TOOL], tool_choice=mode)
    assert narrowed | {"request_id": ""} == plain | {"request_id": ""}
    assert narrowed["token_ids"] != rendered(front, tools=TOOLS)["token_ids"]


def test_tokenize_and_responses_give_the_same_ids(front):
    body = {"tools": TOOLS, "tool_choice": allowing("weather")}
    ids = rendered(front, **body)["token_ids"]
    assert rendered(front, "/tokenize", **body)["tokens"] == ids
    tools = [{"type": "function", "name": "clock"}, RESPONSES_TOOL]
    choice = {"type": "allowed_tools", "tools": [{"type": "function", "name": "weather"}]}
    other = rendered(front, "/v1/responses/render", tools=tools, tool_choice=choice)
    assert other["token_ids"] == ids


def test_openais_client_gets_the_call(front):
    agent.play(front.engine)
    answer = front.client.chat.completions.create(
        model="m", messages=[ASK], tools=TOOLS, tool_choice=allowing("weather")
    )
    assert [call.function.name for call in answer.choices[0].message.tool_calls] == ["weather"]
    assert "clock" not in agent.last_prompt(front.engine)


@pytest.mark.parametrize(
    ("tools", "choice", "cause"),
    [
        (TOOLS, allowing("moon"), "allows 'moon', which is not among the tools"),
        (None, allowing("moon"), "allows 'moon', which is not among the tools"),
        (TOOLS, allowing("clock", mode="often"), "often"),
        (TOOLS, allowing(mode="required"), "not in tools"),
        (TOOLS, {"type": "allowed_tools"}, "tool_choice.allowed_tools is not valid"),
        ([7], allowing("clock"), r"tools\[0\] must be an object"),
    ],
)
def test_a_bad_one_is_refused_with_its_cause(front, tools, choice, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        front.client.chat.completions.create(
            model="m", messages=[ASK], tools=tools, tool_choice=choice
        )
