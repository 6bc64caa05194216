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
def test_the_prompt_stays_the_same_and_a_grammar_bars_the_others(front, mode):
    narrowed = rendered(front, tools=TOOLS, tool_choice=allowing("weather", mode=mode))
    assert narrowed["token_ids"] == rendered(front, tools=TOOLS)["token_ids"]
    grammar = narrowed["sampling_params"]["structured_outputs"]["structural_tag"]
    assert ("weather" in grammar, "clock" in grammar) == (True, False)


def test_the_prompt_leaves_the_others_out_where_no_grammar_can_hold(front):
    narrowed = rendered(front, tools=TOOLS, tool_choice=allowing("weather"), ignore_eos=True)
    assert narrowed["token_ids"] == rendered(front, tools=[CHAT_TOOL])["token_ids"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("more", [{}, {"ignore_eos": True}])
def test_a_barred_tool_never_comes_back_as_a_call(front, stream, more):
    front.engine.says(agent.call("clock"))
    body = {"messages": [ASK], "tools": TOOLS, "tool_choice": allowing("weather"), **more}
    text = front.server.post("/v1/chat/completions", json=body | {"stream": stream}).text
    assert "not among the tools" in text
    assert "tool_calls" not in text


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
