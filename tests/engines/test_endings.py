"""Every request ends, once, and leaves nothing behind."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.engines.replay import event, events
from tests.engines.serving import QUESTION, eventually, replayed
from tests.support import folder, load
from tokenlane import EngineError, Renderer, Step, TokenizerPool
from tokenlane.api.completions.read import CompletionRequest
from tokenlane.api.completions.routes import text_completion
from tokenlane.api.route import Call
from tokenlane.engines.table import make_engine
from tokenlane.generation.model import ServedModel
from tokenlane.generation.settings import Settings
from tokenlane.server.relay import Relay

THE, BLUE = 504, 4461
FOR_EVER = 300.0


def open_request(front, **body):
    data = json.dumps({"messages": QUESTION, **body}).encode()
    connection = socket.create_connection(("127.0.0.1", front.server.base_url.port), timeout=30)
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n"
    connection.sendall(head % len(data) + data)
    return connection


def until_it_raises(stream, cause):
    choices = []
    with pytest.raises(openai.APIError, match=cause):
        choices.extend(chunk.choices[0] for chunk in stream)
    return choices


def test_200_requests_with_bad_words_succeed_50_at_a_time(smollm2):
    smollm2.engine.says("It is a city.")
    with ThreadPoolExecutor(50) as threads:
        texts = list(threads.map(lambda n: smollm2.content(bad_words=[f"Paris{n}"]), range(200)))
    assert texts == ["It is a city."] * 200
    assert len({body["bad_words"][0] for body in smollm2.engine.bodies}) == 200


def test_200_aborted_streams_leave_nothing_in_flight(smollm2):
    smollm2.engine.script = lambda body: [event([THE]), FOR_EVER]
    streams = [open_request(smollm2, stream=True) for _ in range(200)]
    assert all(stream.recv(12) == b"HTTP/1.1 200" for stream in streams)
    assert smollm2.server.metric("tokenlane_generations_in_flight") == 200
    for stream in streams:
        stream.close()
    smollm2.settles()


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_before_the_first_token_cancels_every_choice(smollm2, stream):
    smollm2.engine.script = lambda body: [FOR_EVER]
    with open_request(smollm2, stream=stream, n=3):
        eventually(lambda: len(smollm2.engine.replies) == 3)
    smollm2.settles()


def test_a_matched_stop_cancels_the_engine(smollm2):
    smollm2.engine.script = lambda body: [event([THE, BLUE, THE]), FOR_EVER]
    [choice] = smollm2.chat(stop="lue", return_token_ids=True).choices
    assert (choice.message.content, choice.token_ids) == ("The b", [THE, BLUE])
    assert (choice.finish_reason, choice.stop_reason) == ("stop", "lue")
    smollm2.settles()


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ([None], "connection"),
        ([], "broke off"),
        ([b'data: {"error": {"message": "out of memory"}}\n\n'], "out of memory"),
        ([b"data: <html>\n\n"], "<html>"),
        ([event([], "abort")], "abort"),
        ([event([10**9])], "this model lacks"),
    ],
)
def test_a_failure_is_a_last_chunk_and_an_error_or_else_a_502(smollm2, ending, cause):
    smollm2.engine.script = lambda body: [event([THE]), event([BLUE]), *ending]
    choices = until_it_raises(smollm2.chat(stream=True, stop="blue sky"), cause)
    assert "".join(choice.delta.content or "" for choice in choices) == "The blue"
    assert [choice.finish_reason for choice in choices] == [None, None, "error"]
    assert cause in choices[-1].stop_reason
    with pytest.raises(openai.APIStatusError, match=cause) as raised:
        smollm2.chat()
    assert raised.value.status_code == 502
    smollm2.settles()


def test_a_dead_engine_fails_only_its_requests_and_serving_resumes(smollm2):
    engine = smollm2.engine
    engine.says("Back.")
    engine.die()
    try:
        with pytest.raises(openai.InternalServerError, match="Check that it is running"):
            smollm2.chat(stream=True)
        assert smollm2.server.post("/tokenize", json={"prompt": "The"}).json()["tokens"] == [THE]
        assert smollm2.server.get("/health").is_success
    finally:
        engine.listen()
    engine.tokenizer = load("gpt2")
    try:
        with pytest.raises(openai.InternalServerError, match="another vocabulary"):
            smollm2.chat()
    finally:
        engine.tokenizer = load("smollm2")
    assert smollm2.content() == "Back."
    failures = r'tokenlane_requests_total(?={path="/v1/chat/completions",status="502")'
    assert smollm2.server.metric(failures) >= 2


def test_a_timeout_ends_the_request_and_cancels_the_engine():
    with replayed("smollm2", "--request-timeout", 1.5) as front:
        front.engine.script = lambda body: [*events([THE], None), FOR_EVER]
        *_, last = until_it_raises(front.chat(stream=True), "--request-timeout")
        assert last.finish_reason == "error"
        assert "--request-timeout" in last.stop_reason
        with pytest.raises(openai.APIStatusError) as raised:
            front.chat()
        assert raised.value.status_code == 504
        front.settles()


class Endless:
    """An engine of a user's own."""

    steps, is_generating = 0, False

    async def start(self, tokenizer):
        return 4096

    async def generate(self, prompt, sampling):
        self.is_generating = True
        try:
            while self.steps < 100_000:
                self.steps += 1
                yield Step([THE])
        finally:
            self.is_generating = False

    async def close(self):
        pass


def test_a_reader_that_stalls_holds_the_engine_back_and_loses_nothing():
    async def stall():
        renderer = Renderer(load("smollm2"))
        settings = Settings(
            model_names=(str(folder("smollm2")),),
            engine_kind="tests.engines.test_endings:Endless",
            request_seconds=0.2,
        )
        async with ServedModel(renderer, TokenizerPool(renderer), settings) as model:
            assert model.facts.context == 4096
            sent = []

            async def send(message):
                while len(sent) == 3 and model.link.engine.is_generating:
                    await asyncio.sleep(0.01)
                sent.append(message.get("body", b""))

            body = CompletionRequest(prompt=[1], max_tokens=None, stream=True)
            call = Call(model, [])
            await Relay(call, await text_completion(call, body)).run(asyncio.Event().wait, send)
            return model.link.engine.steps, b"".join(sent).split(b"data: ")[1:]

    steps, (*chunks, error, _done) = asyncio.run(stall())
    choices = [json.loads(chunk)["choices"][0] for chunk in chunks]
    assert steps == 3
    assert "".join(choice["text"] for choice in choices) == "The" * steps
    assert [choice["finish_reason"] for choice in choices] == [None, None, None, "error"]
    assert json.loads(error)["error"]["code"] == 504


class Keyed(Endless):
    def __init__(self, api_key=None):
        self.api_key = api_key


def test_a_users_engine_is_given_the_api_key_or_refuses_it():
    assert make_engine(f"{__name__}:Keyed", None, "secret", "m", None).api_key == "secret"
    with pytest.raises(EngineError, match="--engine-api-key as api_key"):
        make_engine(f"{__name__}:Endless", None, "secret", "m", None)
