"""Every request ends, once, and leaves nothing behind."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.engines.replay import event, events
from tests.engines.serving import QUESTION, Front, eventually, replayed
from tests.internals import engine_named
from tests.serving import serve
from tests.support import folder, load
from tokenlane import EngineError

THE, BLUE = 504, 4461
FOR_EVER = 300.0


@pytest.fixture
def front(smollm2_front):
    return smollm2_front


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


def test_200_requests_with_bad_words_succeed_50_at_a_time(front):
    front.engine.says("It is a city.")
    with ThreadPoolExecutor(50) as threads:
        texts = list(threads.map(lambda n: front.content(bad_words=[f"Paris{n}"]), range(200)))
    assert texts == ["It is a city."] * 200
    assert len({body["bad_words"][0] for body in front.engine.bodies}) == 200


def test_200_aborted_streams_leave_nothing_in_flight(front):
    front.engine.script = lambda body: [event([THE]), FOR_EVER]
    streams = [open_request(front, stream=True) for _ in range(200)]
    assert all(stream.recv(12) == b"HTTP/1.1 200" for stream in streams)
    assert front.server.metric("tokenlane_generations_in_flight") == 200
    for stream in streams:
        stream.close()
    front.settles()


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_before_the_first_token_cancels_every_choice(front, stream):
    front.engine.script = lambda body: [FOR_EVER]
    with open_request(front, stream=stream, n=3):
        eventually(lambda: len(front.engine.replies) == 3)
    front.settles()


def test_a_matched_stop_cancels_the_engine(front):
    front.engine.script = lambda body: [event([THE, BLUE, THE]), FOR_EVER]
    [choice] = front.chat(stop="lue", return_token_ids=True).choices
    assert (choice.message.content, choice.token_ids) == ("The b", [THE, BLUE])
    assert (choice.finish_reason, choice.stop_reason) == ("stop", "lue")
    front.settles()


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
def test_a_failure_is_a_last_chunk_and_an_error_or_else_a_502(front, ending, cause):
    front.engine.script = lambda body: [event([THE]), event([BLUE]), *ending]
    choices = until_it_raises(front.chat(stream=True, stop="blue sky"), cause)
    assert "".join(choice.delta.content or "" for choice in choices) == "The blue"
    assert [choice.finish_reason for choice in choices] == [None, None, "error"]
    assert cause in choices[-1].stop_reason
    with pytest.raises(openai.APIStatusError, match=cause) as raised:
        front.chat()
    assert raised.value.status_code == 502
    front.settles()


def test_a_dead_engine_fails_only_its_requests_and_serving_resumes(front):
    engine = front.engine
    engine.says("Back.")
    engine.die()
    try:
        with pytest.raises(openai.InternalServerError, match="Check that it is running"):
            front.chat(stream=True)
        assert front.server.post("/tokenize", json={"prompt": "The"}).json()["tokens"] == [THE]
        assert front.server.get("/health").is_success
    finally:
        engine.listen()
    engine.tokenizer = load("gpt2")
    try:
        with pytest.raises(openai.InternalServerError, match="another vocabulary"):
            front.chat()
    finally:
        engine.tokenizer = load("smollm2")
    assert front.content() == "Back."
    failures = r'tokenlane_requests_total(?={.*path="/v1/chat/completions",status="502")'
    assert front.server.metric(failures) >= 2


@pytest.mark.extended
def test_a_timeout_ends_the_request_and_cancels_the_engine():
    with replayed("smollm2", "--request-timeout", 1.5) as front:
        front.engine.script = lambda body: [*events([THE], None), FOR_EVER]
        stream = front.chat(stream=True)
        with pytest.raises(openai.APIStatusError) as raised:
            front.chat()
        assert raised.value.status_code == 504
        *_, last = until_it_raises(stream, "--request-timeout")
        assert last.finish_reason == "error"
        assert "--request-timeout" in last.stop_reason
        front.settles()


@pytest.fixture(scope="module")
def endless():
    flags = ("--engine", "tests.generation.custom_engines:Endless", "--request-timeout", 1.5)
    with serve(folder("smollm2"), *flags, "--max-model-len", 10**9) as server:
        yield server


@pytest.mark.extended
def test_a_reader_that_stalls_holds_the_engine_back_and_loses_nothing(endless):
    assert endless.get("/v1/models").json()["data"][0]["max_model_len"] == 10**8
    # Long steps soon fill the buffers of the connection.
    text = (" " + "-" * 64) * 30
    body = {"prompt": text, "max_tokens": None, "stream": True}
    report = re.compile(r"gave (\d+) steps, and then stood for (\S+) s")
    start = len(endless.log.read_text())
    with endless.stream("POST", "/v1/completions", json=body) as response:
        eventually(lambda: report.search(endless.log.read_text(), start))
        *chunks, error, _done = response.read().split(b"data: ")[1:]
    steps, idle_seconds = report.search(endless.log.read_text(), start).groups()
    assert float(idle_seconds) > 0.3
    choices = [json.loads(chunk)["choices"][0] for chunk in chunks]
    assert "".join(choice["text"] for choice in choices) == text * int(steps)
    assert [choice["finish_reason"] for choice in choices] == [*[None] * len(choices[1:]), "error"]
    assert json.loads(error)["error"]["code"] == 504


def test_an_impossible_token_has_openais_lowest_logprob_and_an_unscored_one_has_none(endless):
    [choice] = Front(endless).chat(logprobs=True, top_logprobs=1, max_tokens=1).choices
    [entry] = choice.logprobs.content
    assert (entry.logprob, entry.top_logprobs[0].logprob) == (-9999.0, None)


def test_a_users_engine_is_given_the_api_key_or_refuses_it():
    keyed = engine_named("tests.generation.custom_engines:Keyed", api_key="secret")
    assert keyed.api_key == "secret"
    with pytest.raises(EngineError, match="--engine-api-key as api_key"):
        engine_named("tests.generation.custom_engines:Endless", api_key="secret")
