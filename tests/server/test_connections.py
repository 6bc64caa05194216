"""However a request's bytes arrive, and whichever way it is served, the answer is the same."""

import http.client
import json
import socket
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest

from tests.support import load
from tokenlane.server.outlet import Outlet


def post(text, *headers):
    body = json.dumps({"prompt": text}).encode()
    lines = [b"POST /tokenize HTTP/1.1", b"Host: x", b"Content-Length: %d" % len(body), *headers]
    return b"\r\n".join([*lines, b"", body])


class Connection:
    def __init__(self, client):
        self.send, self.file = client.sendall, client.makefile("rb")

    def answer(self):
        status = int(self.file.readline().split()[1])
        headers = http.client.parse_headers(self.file)
        return status, json.loads(self.file.read(int(headers["content-length"] or 0)) or "null")

    def tokens(self):
        return self.answer()[1]["tokens"]


@contextmanager
def connected(server):
    with socket.create_connection((server.base_url.host, server.base_url.port), 30) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = Connection(client)
        with connection.file:
            yield connection


@pytest.mark.parametrize("pause", [0.001, 0.15])
def test_a_request_may_be_cut_anywhere(smollm2, pause):
    request = post("Hello world")
    with connected(smollm2) as connection:
        for cut in range(1, len(request), 1 if pause < 0.1 else 11):
            connection.send(request[:cut])
            time.sleep(pause)
            connection.send(request[cut:])
            assert connection.tokens() == [19556, 905]


def test_pipelined_requests_of_all_sizes_are_answered_in_order(smollm2):
    texts = [f"{n} owls" * (30_000 if n % 7 == 3 else 1) for n in range(12)]
    with connected(smollm2) as connection:
        for _ in range(2):
            connection.send(b"".join(map(post, texts)))
            assert [connection.tokens() for _ in texts] == load("smollm2").encode_batch(texts)


def test_a_chunked_body_and_an_error_leave_the_connection_usable(smollm2):
    head = b"POST /tokenize HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"
    with connected(smollm2) as connection:
        connection.send(head + b'a\r\n{"prompt":\r\n8\r\n"Hello"}\r\n0\r\n\r\n')
        assert connection.tokens() == [19556]
        connection.send(post(7))
        status, body = connection.answer()
        assert (status, body["error"]["param"]) == (400, "body.prompt")
        connection.send(post("Hello", b"Connection: close"))
        assert (connection.tokens(), connection.file.read()) == ([19556], b"")


def test_a_client_that_expects_it_is_told_to_continue(smollm2):
    head, blank, body = post("Hello", b"Expect: 100-continue").partition(b"\r\n\r\n")
    with connected(smollm2) as connection:
        connection.send(head + blank)
        assert connection.answer() == (100, None)
        connection.send(body)
        assert connection.tokens() == [19556]


def test_a_small_request_for_much_work_is_served_and_counted_once(smollm2):
    before = smollm2.metric("tokenlane_prompt_tokens_total")
    with connected(smollm2) as connection:
        connection.send(post(["Hello"] * 1000))
        assert connection.tokens() == [[19556]] * 1000
    assert smollm2.metric("tokenlane_prompt_tokens_total") == before + 1000


@pytest.mark.extended
def test_an_idle_connection_outlasts_a_clients_own_limit(smollm2):
    with connected(smollm2) as quick, connected(smollm2) as slow:
        for pause in (0, httpx.Limits().keepalive_expiry + 1):
            time.sleep(pause)
            quick.send(post("Hello"))
            slow.send(post(["Hello"] * 1000))
            assert (quick.tokens(), slow.tokens()) == ([19556], [[19556]] * 1000)


def test_a_whole_answer_leaves_in_one_write():
    writes = []
    transport = SimpleNamespace(write=writes.append, close=None, is_closing=None)
    transport.writelines = lambda parts: writes.append(b"".join(parts))
    head = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n"
    stream = [b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n", head]
    for answer in ([head, b"{}"], stream):
        joining = Outlet(transport, None)
        for part in answer:
            joining.write(part)
    assert writes == [head + b"{}", *stream]
