"""Agent frameworks, against a scripted engine."""

import asyncio

import pytest

from tests.api import agent
from tests.api.agent import ANSWER, ASK
from tests.engines.replay import event
from tests.engines.serving import replayed
from tests.support import load

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def front():
    with replayed("qwen3", "--served-model-name", "m") as running:
        yield running


@pytest.fixture
def cities():
    return []


@pytest.fixture
def weather(cities):
    def weather(city: str) -> str:
        """Today's weather."""
        cities.append(city)
        return "20 C"

    return weather


def url(front, protocol):
    return str(front.server.base_url) + ("" if protocol == "messages" else "/v1")


def agents_sdk(front, protocol, tool, stream):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    kind = {"chat": agents.OpenAIChatCompletionsModel, "responses": agents.OpenAIResponsesModel}
    model = kind[protocol]("m", openai.AsyncOpenAI(base_url=url(front, protocol), api_key="none"))
    worker = agents.Agent(name="a", model=model, tools=[agents.function_tool(tool)])

    async def run():
        if not stream:
            return (await agents.Runner.run(worker, ASK["content"])).final_output
        result = agents.Runner.run_streamed(worker, ASK["content"])
        async for _ in result.stream_events():
            pass
        return result.final_output

    return asyncio.run(run())


def langchain(front, protocol, tool, stream):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    options = {"model": "m", "base_url": url(front, protocol), "api_key": "none", "max_retries": 0}
    if protocol == "messages":
        model = ChatAnthropic(**options)
    else:
        model = ChatOpenAI(use_responses_api=protocol == "responses", **options)
    model, messages = model.bind_tools([tool]), [ASK]
    for _ in range(3):
        first, *rest = model.stream(messages) if stream else [model.invoke(messages)]
        reply = sum(rest, first)
        results = [ToolMessage(tool(**c["args"]), tool_call_id=c["id"]) for c in reply.tool_calls]
        messages += [reply, *results]
    return reply.text


def pydantic_ai(front, protocol, tool, stream):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    kind, provider = {
        "chat": (OpenAIChatModel, OpenAIProvider),
        "responses": (OpenAIResponsesModel, OpenAIProvider),
        "messages": (AnthropicModel, AnthropicProvider),
    }[protocol]
    model = kind("m", provider=provider(base_url=url(front, protocol), api_key="none"))

    async def read_events(context, events):
        async for _ in events:
            pass

    run = Agent(model, tools=[tool]).run(
        ASK["content"], event_stream_handler=read_events if stream else None
    )
    return asyncio.run(run).output


CLIENTS = [
    (agents_sdk, "chat"),
    (agents_sdk, "responses"),
    *(
        (run, protocol)
        for run in (langchain, pydantic_ai)
        for protocol in ("chat", "responses", "messages")
    ),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("run", "protocol"), CLIENTS)
def test_a_loop_of_two_tool_turns(front, run, protocol, weather, cities, stream):
    agent.play(front.engine)
    assert run(front, protocol, weather, stream) == ANSWER
    assert cities == ["Oslo", "Lima"]


@pytest.mark.parametrize(("run", "protocol"), CLIENTS)
def test_half_a_call_is_an_error_and_runs_no_tool(front, run, protocol, weather, cities):
    ids = load("qwen3").encode(agent.TURNS[0])[:-3]
    front.engine.script = lambda body: [*(event([i]) for i in ids), None]
    with pytest.raises(Exception, match="connection to vllm"):
        run(front, protocol, weather, stream=True)
    assert not cities


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_langchain_knows_a_prompt_that_is_too_long(front, protocol, weather, monkeypatch):
    from langchain_core.exceptions import ContextOverflowError

    monkeypatch.setitem(ASK, "content", "owl " * 9000)
    with pytest.raises(ContextOverflowError):
        langchain(front, protocol, weather, stream=False)
