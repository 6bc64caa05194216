import json
import re
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.chat.helpers import says
from tests.chat.test_images import asks, picture
from tests.engines.serving import eventually
from tests.serving import serve
from tests.support import folder, load

HUGE = "The lamp, 20480 ways. " * 190_000
LONGEST_RUN = 4 * 2**20


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "truncated"),
        (b'{"prompt":', "truncated"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b"[]", "object"),
        (b'{"prompt": "a", "x": ' + b"[" * 100_000, "nested|truncated"),
        (b'{"messages": [{"role": "user", "x": ' + b"[" * 70 + b"]" * 70 + b"}]}", "nested"),
        (b'{"prompt": "a", "messages": []}', "exactly one"),
        (b'{"messages": [{"role": "user", "x": 1e999}]}', "range"),
    ],
    ids=range(8),
)
def test_a_bad_body_is_a_400_with_its_cause(smollm2, body, cause):
    response = smollm2.post("/tokenize", content=body)
    error = response.json()["error"]
    assert response.status_code == error["code"] == 400
    assert re.search(cause, error["message"])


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


def body_fields(server, path):
    """The names of all the fields that the server's OpenAPI document gives a route's body."""
    document = server.get("/openapi.json").json()
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    names = [choice["$ref"].rpartition("/")[2] for choice in schema.get("anyOf", [schema])]
    schemas = document["components"]["schemas"]
    return sorted({field for name in names for field in schemas[name]["properties"]})


@pytest.mark.extended
@pytest.mark.parametrize(
    "path", ["/tokenize", "/v1/chat/completions/render", "/v1/completions/render"]
)
def test_no_input_gives_a_500(qwen3, path):
    names = st.sampled_from(body_fields(qwen3, path))
    statuses = Counter()

    @given(MESSAGES, st.dictionaries(names, VALUES, max_size=2))
    def check(messages, fields):
        base = {"prompt": "a b"} if path == "/v1/completions/render" else {"messages": messages}
        status = qwen3.post(path, json=base | fields).status_code
        assert status in (200, 400, 404)
        statuses[status] += 1

    check()
    assert min(statuses[200], statuses[400]) >= 10


@pytest.fixture(scope="module")
def limited():
    with serve(folder("gpt2"), "--max-body-bytes", "100000") as server:
        yield server


def test_a_body_over_the_limit_is_refused_announced_or_not(limited):
    body = json.dumps({"prompt": "a" * 100_000}).encode()
    assert limited.post("/tokenize", content=body).status_code == 413
    parts = iter([body[:60_000], body[60_000:]])
    assert limited.post("/tokenize", content=parts).status_code == 413
    assert limited.post("/tokenize", json={"prompt": "a"}).status_code == 200


def test_many_unfinished_bodies_hold_up_only_large_requests(limited):
    address = (limited.base_url.host, limited.base_url.port)
    head = b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 100000\r\n\r\n"

    def status_of(text):
        return limited.post("/tokenize", json={"prompt": text}).status_code

    large = " a" * 40_000
    with ExitStack() as clients:
        count = 0
        while status_of(large) == 200:
            assert count < 100
            client = clients.enter_context(socket.create_connection(address, 30))
            client.sendall(head + bytes(99_999))
            count += 1
        assert count >= 16
        assert status_of("a") == 200
        assert status_of(large) == 503
    eventually(lambda: status_of(large) == 200)


@pytest.mark.extended
def test_short_requests_pass_a_huge_one_and_a_full_queue_says_so():
    # WordPiece is slow on every backend, so the huge prompt is still running when we look.
    flags = ("--max-queue", "1", "--chat-template", "{{ messages[0].content }}")
    flags += ("--allowed-media-domains", "127.0.0.1")
    with serve(folder("bert"), *flags) as server, ThreadPoolExecutor(1) as threads:
        huge = threads.submit(server.post, "/tokenize", json={"prompt": HUGE * 2})
        while not server.metric("tokenlane_pool_pending"):
            assert not huge.done()
        refused = server.post("/tokenize", json={"prompt": HUGE[:100_000]})
        short = server.post("/tokenize", json={"prompt": "a"})
        short_chat = server.post("/tokenize", json={"messages": [says("user", "a")]})
        # Tiny images count as the many ids that they expand to.
        images = server.post("/tokenize", json={"messages": [asks(picture(), picture())]})
        assert not huge.done()
        assert (short_chat.json()["tokens"], images.status_code) == ([1037], 503)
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


@pytest.mark.parametrize(
    "runs",
    [
        [LONGEST_RUN],
        [LONGEST_RUN + 1],
        [3, LONGEST_RUN, 3],
        [3, LONGEST_RUN + 1, 3],
        [LONGEST_RUN, LONGEST_RUN],
        [LONGEST_RUN - 1, 0, LONGEST_RUN + 1],
    ],
    ids=str,
)
@pytest.mark.parametrize("separator", " ,")
def test_only_a_run_past_the_limit_is_refused_as_one(smollm2, runs, separator):
    """A text that passes this check is then refused as too long, so none has to be encoded."""
    text = separator.join("a" * length for length in runs)
    error = smollm2.post("/v1/completions/render", json={"prompt": text}).json()["error"]
    cause = "characters in a row" if max(runs) > LONGEST_RUN else "prompt is too long"
    assert cause in error["message"]
