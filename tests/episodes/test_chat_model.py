"""`ChatModel`: chats, streams, and the routes inside another application."""

import asyncio
import gc
from contextlib import asynccontextmanager

import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient

from tests.api import agent
from tests.chat.helpers import TOOL
from tests.engines.serving import QUESTION
from tests.episodes.scripted import Scripted, in_a_loop, logprob, says, scripted
from tests.support import folder, load
from tokenlane import ChatModel, EngineError, InvalidInput, Renderer, ReplyStream

TINY = folder("tiny")
REPLY = agent.thinks("Hm 🦉") + "Look 👩‍👧\n" + agent.call("look_up", word="🦉") + "</s>"
HERMES = {"reply_format": "hermes"}


@in_a_loop
async def test_a_chat_gives_the_message_and_its_ids():
    async with scripted(TINY, **HERMES) as llm:
        says(REPLY)
        reply = await llm.chat(QUESTION, tools=[TOOL], temperature=0, logprobs=True)
    assert reply.prompt == Renderer(load("tiny"), **HERMES).render(QUESTION, tools=[TOOL])
    assert reply.ids == load("tiny").encode(REPLY)
    start = len(reply.prompt.ids)
    assert reply.logprobs == [logprob(start + at, i) for at, i in enumerate(reply.ids)]
    assert (reply.message["reasoning"], reply.message["content"]) == ("Hm 🦉", "Look 👩‍👧")
    assert reply.message["tool_calls"][0]["function"]["arguments"] == '{"word": "🦉"}'
    assert reply.finish_reason == "tool_calls"
    assert Scripted.samplings[0].temperature == 0


@in_a_loop
async def test_a_stream_gives_the_deltas_of_a_reply_stream():
    def without_ids(deltas):
        for delta in deltas:
            for call in delta.get("tool_calls", ()):
                call.pop("id", None)
        return deltas

    async with scripted(TINY, **HERMES) as llm:
        says(REPLY)
        stream = llm.stream(QUESTION, tools=[TOOL])
        deltas = [delta async for delta in stream]
    own = ReplyStream(load("tiny"), stream.reply.prompt)
    expected = [delta for token_id in stream.reply.ids for delta in own.push(token_id)]
    assert without_ids(deltas) == without_ids(expected)
    assert "".join(delta.get("content", "") for delta in deltas) == "Look 👩‍👧"


@in_a_loop
async def test_a_stream_holds_the_engine_back_and_leaving_it_cancels_the_work():
    async with scripted(TINY) as llm:
        says("a" * 500)
        async for _ in llm.stream(QUESTION):
            await asyncio.sleep(0.01)
            break
        await asyncio.sleep(0.01)
        assert (Scripted.running, len(Scripted.log[0].ids)) == (0, 1)


@in_a_loop
async def test_an_engines_failure_and_a_deadline_are_raised():
    async with scripted(TINY, request_timeout=0.05) as llm:
        says([64, EngineError("Broken.")], [64, 30.0])
        with pytest.raises(EngineError, match="Broken"):
            _ = [delta async for delta in llm.stream(QUESTION)]
        with pytest.raises(EngineError, match="took over"):
            await llm.chat(QUESTION)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"temprature": 0}, "no field temprature"),
        ({"temperature": -1}, "temperature"),
        ({"stream": True}, "call `stream`"),
        ({"stop": "\ud800"}, "stop"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"model": "other"}, "not served"),
    ],
)
@in_a_loop
async def test_a_wrong_field_is_refused(fields, words):
    async with scripted(TINY) as llm:
        with pytest.raises(InvalidInput, match=words):
            await llm.chat(QUESTION, **fields)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"max_len": 5}, "no flag --max-len"),
        ({"max_model_len": 1}, "max_model_len"),
        ({"request_timeout": "soon"}, "request_timeout"),
        ({"override_generation_config": {"heat": 1}}, "override_generation_config"),
        ({"port": 8000}, "starts none"),
        ({"engine_url": "http://127.0.0.1:1"}, "needs --engine"),
    ],
)
def test_a_wrong_flag_is_refused(flags, words):
    with pytest.raises(InvalidInput, match=words):
        ChatModel(TINY, **flags)


@in_a_loop
async def test_flags_take_pythons_values():
    flags = {"served_model_name": "m", "override_generation_config": {"temperature": 0.25}}
    async with scripted(TINY, max_model_len=100, **flags) as llm:
        says("a</s>")
        reply = await llm.chat(QUESTION, model="m")
    [sampling] = Scripted.samplings
    assert (sampling.temperature, sampling.max_tokens) == (0.25, 100 - len(reply.prompt.ids))


@in_a_loop
async def test_it_works_only_while_it_is_open_and_can_be_opened_again():
    llm = scripted(TINY)
    for _ in range(2):
        with pytest.raises(InvalidInput, match="async with"):
            await llm.chat(QUESTION)
        async with llm:
            says("a</s>")
            assert (await llm.chat(QUESTION)).message["content"] == "a"


@in_a_loop
async def test_replies_under_way_count_towards_the_size_of_episodes():
    async with scripted(TINY, episode_memory_mib=1, max_model_len=50_000) as llm:
        says(*[[0.01, 64]] * 20)
        messages = [{"role": "user", "content": "a " * 20_000}]
        episodes = [llm.episode() for _ in range(20)]
        chats = [episode.chat(messages) for episode in episodes]
        outcomes = await asyncio.gather(*chats, return_exceptions=True)
    # Each prompt takes about an eighth of the room.
    assert sum("are full" in str(outcome) for outcome in outcomes) in (12, 13)


@in_a_loop
async def test_a_stream_keeps_its_episode_open():
    async with scripted(TINY) as llm:
        says("a</s>")
        assert [delta async for delta in llm.episode().stream(QUESTION)] == [{"content": "a"}]


def test_its_routes_work_inside_fastapi_and_share_its_episodes():
    llm = scripted(TINY)

    @asynccontextmanager
    async def lifespan(_):
        async with llm:
            yield

    app = FastAPI(lifespan=lifespan)
    app.mount("/llm", llm.asgi())

    @app.get("/own")
    async def own():
        return (await llm.chat(QUESTION)).message["content"]

    with TestClient(app) as client:
        says("a</s>", "🦉</s>", "c</s>")
        assert client.get("/own").json() == "a"
        episode = llm.episode()
        path = f"/llm/episodes/{episode.id}"
        answer = client.post(f"{path}/v1/responses", json={"input": "Hi", "stream": True})
        assert agent.sent_events(answer)[-1]["response"]["output"][0]["content"][0]["text"] == "🦉"
        answer = client.post("/llm/v1/messages", json={"messages": QUESTION, "max_tokens": 9})
        assert answer.json()["content"][0]["text"] == "c"
        assert client.get(path).json()["sequences"] == episode.sequences() != []
        assert client.post("/llm/tokenize", json={"prompt": "ab"}).json()["count"] == 2
        for route in ("/", "/ready", "/metrics", "/openapi.json", "/v1/models"):
            assert client.get(f"/llm{route}").status_code == 200
        del episode
        gc.collect()
        assert client.get(path).status_code == 404


def test_its_routes_run_alone_and_keep_their_keys():
    with TestClient(scripted(TINY, api_key="sesame").asgi()) as client:
        says("a</s>")
        request = {"url": "/v1/chat/completions", "json": {"messages": QUESTION}}
        assert client.post(**request).status_code == 401
        assert client.post(**request, headers={"x-api-key": "sesame"}).status_code == 200
