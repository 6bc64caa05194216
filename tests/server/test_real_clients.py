"""What ordinary and broken HTTP clients and proxies do, and what operators set."""

import gzip
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest

from tests.engines.replay import ReplayEngine, event, events
from tests.engines.serving import QUESTION, Front, eventually, replayed
from tests.proxies import nginx
from tests.server.test_connections import connected, post
from tests.serving import serve
from tests.support import folder, load

THE = 504


@pytest.fixture(scope="module")
def front():
    flags = ("--keep-alive-timeout", 1, "--allowed-origins", "http://page.test", "--log-requests")
    with replayed(
        "smollm2", *flags, "--root-path", "/llm", "--served-model-name", "a/b"
    ) as running:
        yield running


@pytest.mark.parametrize("is_split", [False, True])
def test_a_wish_for_http_2_is_declined_and_the_body_kept(smollm2, is_split):
    request = post(
        "The", b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: A"
    )
    with connected(smollm2) as connection:
        for _ in range(2):
            connection.send(request[:-9] if is_split else request)
            if is_split:
                time.sleep(0.01)
                connection.send(request[-9:])
            assert connection.tokens() == [THE]


def test_a_head_that_never_ends_has_a_deadline(front):
    def seconds_until_closed(start, is_reused):
        began = time.monotonic()
        with connected(front.server) as connection:
            if is_reused:
                connection.send(b"GET /health HTTP/1.1\r\n\r\n")
                assert connection.answer()[0] == 200
            connection.send(start)
            assert connection.file.read() == b""
        return time.monotonic() - began

    starts = [b"", b"\r\n", b"POST /tokenize HTTP/1.1\r\nHost:"]
    with ThreadPoolExecutor(6) as threads:
        waits = threads.map(seconds_until_closed, starts * 2, [False] * 3 + [True] * 3)
        assert min(waits) > 0.9


def test_an_idle_connection_is_closed_but_not_one_with_a_request_under_way(front):
    with (
        connected(front.server) as waiting,
        connected(front.server) as quick,
        connected(front.server) as slow,
    ):
        waiting.send(post("Hello") + post("Hello")[:-3])
        assert waiting.tokens() == [19556]
        quick.send(post("Hello"))
        slow.send(post(["Hello"] * 1000))
        assert (quick.tokens(), quick.file.read()) == ([19556], b"")
        assert (slow.tokens(), slow.file.read()) == ([[19556]] * 1000, b"")
        waiting.send(post("Hello")[-3:])
        assert waiting.tokens() == [19556]


@pytest.mark.parametrize("size", [70_000, 40 * 2**20])
def test_a_huge_header_gets_a_431(smollm2, size):
    with connected(smollm2) as connection:
        with suppress(ConnectionError):
            connection.send(post("The", b"X: " + b"a" * size))
        status, body = connection.answer()
    assert status == body["error"]["code"] == 431


def test_a_header_within_the_limit_beside_a_large_body_is_fine(smollm2):
    with connected(smollm2) as connection:
        connection.send(post("The" * 50_000, b"X: " + b"a" * 60_000))
        assert connection.answer()[0] == 200


def test_a_body_with_a_mark_works_and_a_compressed_one_says_why_not(smollm2):
    body = '{"prompt": "The"}'
    assert smollm2.post("/tokenize", content=body.encode("utf-8-sig")).json()["tokens"] == [THE]
    assert "UTF-8" in smollm2.post("/tokenize", content=body.encode("utf-16")).text
    headers = {"content-encoding": "gzip"}
    response = smollm2.post("/tokenize", content=gzip.compress(body.encode()), headers=headers)
    assert (response.status_code, "gzip" in response.text) == (415, True)


def test_a_stream_over_http_1_0_is_not_chunked(front):
    front.engine.says("It is")
    body = json.dumps({"prompt": "a", "stream": True}).encode()
    with connected(front.server) as connection:
        connection.send(
            b"POST /v1/completions HTTP/1.0\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        head, _, stream = connection.file.read().partition(b"\r\n\r\n")
    assert b"chunked" not in head
    assert [block[:6] for block in stream.split(b"\n\n")] == [b"data: "] * 4 + [b""]


def test_behind_nginx_a_stream_is_prompt_and_its_failure_raises(front):
    front.engine.script = lambda body: [event([THE]), 300.0]
    with nginx(f"location /llm/ {{ proxy_pass {front.server.base_url}; }}") as proxy:
        client = openai.OpenAI(base_url=f"{proxy.url}/llm/v1", api_key="none", timeout=20)
        stream = client.chat.completions.create(model="", messages=QUESTION, stream=True)
        assert next(stream).choices[0].delta.content == "The"
        front.engine.die()
        front.engine.listen()
        with pytest.raises(openai.APIError, match="connection to vllm"):
            list(stream)


@pytest.mark.extended
def test_replies_that_outlast_the_shutdown_timeout_end_in_an_error():
    with replayed("smollm2", "--shutdown-timeout", 0.3) as front:
        front.engine.script = lambda body: [event([THE]), 300.0]
        stream = front.chat(stream=True)
        with connected(front.server) as whole:
            whole.send(post("a").replace(b"/tokenize", b"/v1/completions"))
            eventually(lambda: len(front.engine.replies) == 2)
            front.server.process.terminate()
            assert whole.answer()[0] == 503
        with pytest.raises(openai.APIError, match="--shutdown-timeout"):
            list(stream)
        assert front.server.process.wait(30) == 0


@pytest.mark.extended
def test_a_huge_answer_is_whole(front):
    top = {f"token_id:{i}": -2.0 for i in range(1000, 1020)}
    scores = {"token_logprobs": [-1.0] * 2000, "top_logprobs": [top] * 2000}
    front.engine.script = lambda body: [event([THE] * 2000, "length", logprobs=scores)]
    body = {"messages": QUESTION, "n": 2, "logprobs": True, "top_logprobs": 20}
    choices = front.server.post("/v1/chat/completions", json=body).json()["choices"]
    assert [len(choice["logprobs"]["content"]) for choice in choices] == [2000, 2000]


@pytest.mark.parametrize("path", ["/tokenize", "/v1/completions"])
def test_only_a_listed_origin_may_call_from_a_browser(front, smollm2, path):
    def allowed(server, origin, method):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        response = server.request(method, path, json={"prompt": "a"}, headers=headers)
        return response.headers.get("access-control-allow-origin")

    front.engine.says("Hi")
    for method in ("OPTIONS", "POST"):
        assert allowed(front.server, "http://page.test", method) == "http://page.test"
        assert allowed(front.server, "http://other.test", method) is None
        assert allowed(smollm2, "http://page.test", method) is None


def test_each_answer_has_a_request_id_and_an_unsafe_one_is_replaced(smollm2):
    for path in ("/tokenize", "/nowhere"):
        ids = [smollm2.post(path, json={"prompt": "a"}).headers["x-request-id"] for _ in range(2)]
        assert ids[0] != ids[1]
    assert smollm2.get("/health", headers={"x-request-id": "a b"}).headers["x-request-id"] != "a b"


def test_a_model_can_be_asked_for_by_a_name_with_a_slash(front):
    assert front.client.models.retrieve("a/b").id == "a/b"
    assert front.server.get("/llm/v1/models/a/b").json()["max_model_len"] == 8192
    with pytest.raises(openai.NotFoundError):
        front.client.models.retrieve("c")


def test_a_request_is_one_line_of_json_without_its_text(front):
    front.engine.says("A secret reply")
    headers = {"x-request-id": "r-9"}
    front.server.post("/v1/completions", json={"prompt": "A secret"}, headers=headers)
    eventually(lambda: "r-9" in front.server.log.read_text())
    log = front.server.log.read_text()
    [line] = [json.loads(line) for line in log.splitlines() if "r-9" in line]
    assert (line["status"], line["prompt_tokens"], line["completion_tokens"]) == (200, 2, 4)
    assert line["failed_with"] is None
    assert "secret" not in log


def test_the_log_tells_a_stream_that_broke_off_from_a_whole_one(front):
    front.engine.script = lambda body: [event([THE]), None]
    body = {"prompt": "A", "stream": True}
    front.server.post("/v1/completions", json=body, headers={"x-request-id": "broken-1"})
    eventually(lambda: "broken-1" in front.server.log.read_text())
    lines = front.server.log.read_text().splitlines()
    [line] = [json.loads(line) for line in lines if "broken-1" in line]
    assert (line["status"], line["failed_with"]) == (200, 502)


def test_the_histograms_count_tokens(front):
    names = ["time_to_first_token_seconds_count", "time_between_tokens_seconds_count"]
    names = [f"tokenlane_{name}" for name in [*names, "prompt_length_tokens_sum"]]
    before = list(map(front.server.metric, names))
    front.engine.script = lambda body: events([THE] * 5)
    front.complete("A b")
    assert [front.server.metric(name) - old for name, old in zip(names, before, strict=True)] == [
        1,
        4,
        2,
    ]


@pytest.mark.extended
def test_an_engine_may_start_later_and_start_again():
    with ReplayEngine(load("smollm2"), context=100) as engine:
        engine.says("Hi")
        engine.die()
        flags = ("--engine", "vllm", "--engine-url", engine.url, "--wait-for-engine")
        with serve(folder("smollm2"), *flags) as server:
            assert server.post("/tokenize", json={"prompt": "The"}).json()["tokens"] == [THE]
            assert (server.get("/health").status_code, server.get("/ready").status_code) == (
                200,
                503,
            )
            assert server.post("/v1/completions", json={"prompt": "a"}).status_code == 503
            engine.listen()
            eventually(lambda: server.get("/ready").is_success)
            assert Front(server).content() == "Hi"
            assert engine.bodies[0]["max_tokens"] == 100 - 37
            engine.tokenizer = load("gpt2")
            assert server.get("/ready").status_code == 503
            assert "another vocabulary" in server.log.read_text()
            assert server.post("/v1/completions", json={"prompt": "a"}).status_code == 502
            engine.tokenizer = load("smollm2")
            assert server.get("/ready").is_success


def test_without_an_engine_ready_follows_health(smollm2):
    assert smollm2.get("/ready").is_success
    assert smollm2.get("/version").json()["version"][0].isdigit()
    assert "--engine local" in smollm2.log.read_text()


def test_an_adapter_that_the_engine_loads_is_listed_and_passed_on(front):
    front.engine.says("Hi")
    cards = [{"id": "base", "max_model_len": 8192}, {"id": "pirate", "parent": "base"}]
    front.engine.pages["/v1/models"] = {"data": cards}
    assert front.client.chat.completions.create(model="pirate", messages=QUESTION).model == "pirate"
    assert front.engine.bodies[-1]["model"] == "pirate"
    assert [(card.id, card.parent) for card in front.client.models.list()] == [
        ("a/b", None),
        ("pirate", "a/b"),
    ]


def test_server_wide_defaults_give_way_to_a_request_and_come_from_variables(monkeypatch):
    monkeypatch.setenv("TOKENLANE_OVERRIDE_GENERATION_CONFIG", '{"top_k": 3, "max_new_tokens": 7}')
    monkeypatch.setenv("TOKENLANE_PORT", "tcp://127.0.0.1:1")
    flags = (
        "--chat-template",
        "{{ word }}{{ messages[0].content }}",
        "--default-chat-template-kwargs",
        '{"word": "The"}',
    )
    with serve(folder("smollm2"), *flags) as server:

        def rendered(**fields):
            body = {"messages": [{"role": "user", "content": " blue"}], **fields}
            answer = server.post("/v1/chat/completions/render", json=body).json()
            params = answer["sampling_params"]
            return answer["token_ids"], params["top_k"], params["max_tokens"]

        assert rendered(max_tokens=50) == ([THE, 4461], 3, 7)
        assert rendered(chat_template_kwargs={"word": ""}, top_k=5, max_tokens=2) == ([4461], 5, 2)
