import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.serving import serve
from tests.support import folder, load
from tokenlane import InvalidInput
from tokenlane.api.completions.read import ChatRequest, CompletionRequest
from tokenlane.api.tokenize.vllm import TokenizeRequest
from tokenlane.generation import prompts as long_runs

HUGE = "The lamp, 20480 ways. " * 190_000


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b'{"prompt":',
        b'{"prompt": "\xff"}',
        b"[]",
        b'{"prompt": "a", "x": ' + b"[" * 100_000,
        b'{"messages": [{"role": "user", "x": ' + b"[" * 70 + b"]" * 70 + b"}]}",
        b'{"prompt": "a", "messages": []}',
        b'{"messages": [{"role": "user", "x": 1e999}]}',
    ],
    ids=range(8),
)
def test_a_bad_body_is_a_400(smollm2, body):
    response = smollm2.post("/tokenize", content=body)
    assert response.status_code == response.json()["error"]["code"] == 400


def test_a_wrong_method_names_the_right_one(smollm2):
    response = smollm2.get("/tokenize")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


WORDS = [
    *("role", "content", "type", "text", "user", "assistant", "tool", "system", "function", "name"),
    *("tool_calls", "arguments", "id", "tool_call_id", "image_url", "url", "reasoning", "<think>"),
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**65) | st.sampled_from([*WORDS, "", 0.5, 1, -1]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=8,
)
MESSAGES = st.lists(
    st.builds(
        lambda role, rest: rest | {"role": role},
        st.sampled_from(["user", "assistant", "tool", "system"]),
        st.dictionaries(st.sampled_from(WORDS), VALUES, max_size=3),
    ),
    min_size=1,
    max_size=3,
)


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("/tokenize", TokenizeRequest),
        ("/v1/chat/completions/render", ChatRequest),
        ("/v1/completions/render", CompletionRequest),
    ],
)
def test_no_input_gives_a_500(qwen3, path, kind):
    @settings(max_examples=300)
    @given(MESSAGES, st.dictionaries(st.sampled_from(kind.__struct_fields__), VALUES, max_size=2))
    def check(messages, fields):
        base = {"prompt": "a b"} if kind is CompletionRequest else {"messages": messages}
        assert qwen3.post(path, json=base | fields).status_code in (200, 400, 404)

    check()


def test_a_body_over_the_limit_is_refused_announced_or_not():
    with serve(folder("gpt2"), "--max-body-bytes", "1000") as server:
        body = json.dumps({"prompt": "a" * 1000}).encode()
        assert server.post("/tokenize", content=body).status_code == 413
        assert server.post("/tokenize", content=iter([body[:600], body[600:]])).status_code == 413
        assert server.post("/tokenize", json={"prompt": "a"}).status_code == 200


def test_many_unfinished_bodies_hold_up_only_large_requests():
    head = b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 100000\r\n\r\n"
    large = {"prompt": " a" * 40_000}

    def large_is_answered_with(status):
        return any(server.post("/tokenize", json=large).status_code == status for _ in range(200))

    with serve(folder("gpt2"), "--max-body-bytes", "100000") as server:
        with ExitStack() as clients:
            for _ in range(16):
                address = (server.base_url.host, server.base_url.port)
                clients.enter_context(socket.create_connection(address, 30)).sendall(
                    head + bytes(99_999)
                )
            assert large_is_answered_with(503)
            assert server.post("/tokenize", json={"prompt": "a"}).status_code == 200
        assert large_is_answered_with(200)


def test_short_requests_pass_a_huge_one_and_a_full_queue_says_so():
    # WordPiece is slow on every backend, so the huge prompt is still running when we look.
    with serve(folder("bert"), "--max-queue", "1") as server, ThreadPoolExecutor(1) as threads:
        huge = threads.submit(server.post, "/tokenize", json={"prompt": HUGE * 2})
        while not server.metric("tokenlane_pool_pending"):
            assert not huge.done()
        refused = server.post("/tokenize", json={"prompt": HUGE[:100_000]})
        short = server.post("/tokenize", json={"prompt": "a"})
        assert not huge.done()
        assert (refused.status_code, short.json()["tokens"]) == (503, [101, 1037, 102])
        assert huge.result().json()["count"] == 2 + 380_000 * (
            len(load("bert").encode(HUGE[:22])) - 2
        )


def test_sigterm_answers_the_requests_in_flight_and_exits_cleanly():
    with serve(folder("gpt2")) as server:
        body = b'{"prompt": "Hello"}'
        with socket.create_connection((server.base_url.host, server.base_url.port), 30) as client:
            client.sendall(b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 19\r\n\r\n")
            for _ in range(1000):
                if server.metric("tokenlane_requests_in_flight"):
                    break
            server.process.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                server.process.wait(0.5)
            client.sendall(body)
            assert b'"tokens":[15496]' in client.makefile("rb").read()
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log.read_text()


def test_a_port_in_use_ends_start_up_with_the_cause(smollm2):
    command = ["serve", str(folder("gpt2")), "--port", str(smollm2.base_url.port)]
    done = subprocess.run([sys.executable, "-m", "tokenlane", *command], capture_output=True)
    assert done.returncode == 1
    assert done.stderr.startswith(b"tokenlane: Cannot listen")


@pytest.mark.parametrize(
    "body",
    [
        lambda text: {"prompt": text},
        lambda text: {"inputs": text},
        lambda text: {"messages": [{"role": "user", "content": [{"type": "text", "text": text}]}]},
    ],
)
def test_a_huge_text_with_no_breaks_is_refused(smollm2, body):
    response = smollm2.post("/tokenize", json=body("a gene: " + "ACGT" * 2**20 + "A."))
    assert response.status_code == 400
    assert "4,194,304 characters in a row" in response.json()["error"]["message"]


@given(st.text("ab ,", max_size=24))
def test_only_a_run_past_the_limit_is_refused(text):
    is_long = re.search("[ab]{5}", text)
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(InvalidInput) if is_long else nullcontext(),
    ):
        patch.setattr(long_runs, "MAX_RUN_CHARS", 4)
        long_runs.check_runs(text, "prompt")


def test_a_huge_image_is_no_run_of_text():
    image = {"type": "image_url", "image_url": {"url": "data:;base64," + "A" * 2**23}}
    message = {"role": "user", "content": [image]}
    long_runs.check_runs_in_messages([json.dumps(message).encode()])
    with pytest.raises(InvalidInput):
        long_runs.check_runs_in_messages([json.dumps({"content": "A" * 2**23}).encode()])
