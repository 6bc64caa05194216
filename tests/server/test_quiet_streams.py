"""A stream that has nothing to say still sends something, so that no proxy cuts it."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.engines.replay import event, events
from tests.engines.serving import QUESTION, Front, replayed
from tests.proxies import nginx
from tests.support import load

INTERVAL = 0.2
BODIES = {
    "/v1/chat/completions": {"messages": QUESTION},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": QUESTION},
    "/v1/messages": {"messages": QUESTION, "max_tokens": 999},
}
PINGS = (": keep-alive", "event: ping")


@pytest.fixture(scope="module")
def front():
    with replayed("qwen3", "--sse-keep-alive-interval", INTERVAL) as front:
        yield front


def said(text):
    return load("qwen3").encode(text)


def streams(front, bodies=BODIES):
    """For each route at once: its status and its lines."""

    def stream(path):
        response = front.server.post(path, json=bodies[path] | {"stream": True})
        return response.status_code, response.text.splitlines()

    with ThreadPoolExecutor() as threads:
        return list(threads.map(stream, bodies))


def test_a_quiet_stream_gets_pings_before_and_between_tokens(front):
    front.engine.script = lambda body: [0.5, event(said("Owls")), 0.5, *events(said(" hoot"))]
    for status, lines in streams(front):
        [word, *_] = [at for at, line in enumerate(lines) if "Owls" in line]
        assert status == 200
        assert any(line in PINGS for line in lines[:word])
        assert any(line in PINGS for line in lines[word:])


def test_ids_that_give_no_event_count_as_quiet(front):
    hidden = [part for _ in range(30) for part in (event(said(" hm")), 0.02)]
    front.engine.script = lambda body: [event(said("<think>")), *hidden, *events(said("</think>A"))]
    body = BODIES["/v1/messages"] | {"thinking": {"type": "adaptive", "display": "omitted"}}
    [(_, lines)] = streams(front, {"/v1/messages": body})
    assert not any(" hm" in line for line in lines)
    # Each stream of Messages begins with one.
    assert lines.count("event: ping") >= 2


def test_a_busy_stream_gets_no_pings(front):
    words = [part for _ in range(100) for part in (event(said(" a")), 0.004)]
    front.engine.script = lambda body: [*words, *events(said("."))]
    [(_, lines)] = streams(front, {"/v1/completions": {"prompt": "Hi", "max_tokens": 999}})
    # A machine that stalls may earn one.
    assert lines.count(": keep-alive") <= 1


def test_a_quick_refusal_keeps_its_status_and_a_late_one_is_an_event(front):
    refusal = json.dumps({"error": {"message": "No owls."}}).encode()
    front.engine.script = lambda body: [400, refusal]
    assert [status for status, _ in streams(front)] == [400] * 4
    front.engine.script = lambda body: [400, 0.5, refusal]
    for status, lines in streams(front):
        assert status == 200
        assert any("No owls." in line and '"error"' in line for line in lines)


@pytest.mark.full
def test_each_sdk_reads_a_quiet_stream_through_nginx(front):
    first, last = event(said("Owls")), events(said(" hoot<|im_end|>"))
    front.engine.script = lambda body: [1.5, first, 1.5, *last]
    location = f"location / {{ proxy_pass {front.server.base_url}; proxy_read_timeout 1s; }}"
    with nginx(location) as proxy, httpx.Client(base_url=proxy.url) as server:
        behind = Front(server)
        openai, anthropic = behind.client, behind.anthropic_client

        def chat():
            return "".join(behind.deltas())

        def completion():
            return "".join(chunk.choices[0].text for chunk in behind.complete("Hi", stream=True))

        def response():
            with openai.responses.stream(model="", input=QUESTION) as stream:
                return stream.get_final_response().output_text

        def message():
            with anthropic.messages.stream(model="", messages=QUESTION, max_tokens=9) as stream:
                return stream.get_final_text()

        with ThreadPoolExecutor() as threads:
            texts = [threads.submit(read) for read in (chat, completion, response, message)]
        assert [text.result() for text in texts] == ["Owls hoot"] * 4
