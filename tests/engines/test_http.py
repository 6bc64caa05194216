"""Our HTTP client, asking an engine for its context length."""

import asyncio
import ssl
import subprocess
import sys

import pytest

from tests.internals import engine_named
from tokenlane import EngineError, InvalidInput

BODY = b'{"data": [{"max_model_len": 7}]}'
SIZED = b"content-length: %d\r\n\r\n%b" % (len(BODY), BODY)


def call(answer, api_key=None):
    """What a call gives if a server answers with these bytes, and the head of its request."""
    heads = []

    async def serve(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(answer)
        writer.close()

    async def run():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/proxy/v1/"
            return await engine_named("vllm", url, api_key).probe()

    return asyncio.run(run()), heads[0]


@pytest.mark.parametrize(
    "rest",
    [
        SIZED,
        b"transfer-encoding: chunked\r\n\r\n1\r\n{\r\n1f\r\n%b\r\n0\r\n\r\n" % BODY[1:],
        b"\r\n" + BODY,
    ],
)
def test_a_body_may_end_in_any_of_the_three_ways(rest):
    value, head = call(b"HTTP/1.1 200 OK\r\n" + rest, api_key="secret")
    assert value == 7
    assert head.startswith(b"GET /proxy/v1/models HTTP/1.1\r\n")
    assert b"\r\nauthorization: Bearer secret\r\n" in head


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (b"", "closed before"),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n" + BODY, "closed before"),
        (b"SSH-2.0\r\n", "connection to vllm"),
        (b"HTTP/1.1 401 No\r\n\r\nwrong key", "401: wrong key"),
        (b"HTTP/1.1 200 OK\r\n\r\n<html>", "another program"),
    ],
)
def test_a_broken_answer_is_an_engine_error(answer, cause):
    with pytest.raises(EngineError, match=cause):
        call(answer)


def test_a_key_cannot_add_a_header():
    with pytest.raises(InvalidInput, match="--engine-api-key"):
        call(b"", api_key="a\r\nb: c")


class Answering:
    """A server that gives each request of a connection the next of its answers."""

    def __init__(self, *answers):
        self.answers, self.heads, self.connections = answers, [], 0

    async def __call__(self, reader, writer):
        self.connections += 1
        for answer in self.answers:
            self.heads.append(await reader.readuntil(b"\r\n\r\n"))
            writer.write(answer)
        await reader.read(1)
        writer.close()


SEVEN = b"HTTP/1.1 200 OK\r\n" + SIZED


def calls(server, count, url="http://127.0.0.1:{port}", tls=None, before=lambda port: None):
    async def run():
        async with await asyncio.start_server(server, "127.0.0.1", 0, ssl=tls) as listening:
            port = listening.sockets[0].getsockname()[1]
            before(port)
            engine = engine_named("vllm", url.format(port=port))
            try:
                return [await engine.probe() for _ in range(count)]
            finally:
                await engine.close()

    return asyncio.run(run())


def test_an_early_hint_is_skipped():
    assert calls(Answering(b"HTTP/1.1 103 Early Hints\r\nlink: <a>\r\n\r\n" + SEVEN), 1) == [7]


def test_a_connection_is_reused_until_the_engine_closes_it():
    server = Answering(SEVEN, SEVEN)
    assert calls(server, 4) == [7] * 4
    assert server.connections == 2


def test_the_proxy_variables_are_followed(monkeypatch):
    server = Answering(SEVEN)
    monkeypatch.delenv("no_proxy", raising=False)

    def use_proxy(port):
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{port}")

    assert calls(server, 1, "http://127.0.0.1:9/v1", before=use_proxy) == [7]
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert calls(server, 1) == [7]
    targets = [head.split()[1] for head in server.heads]
    assert targets == [b"http://127.0.0.1:9/v1/models", b"/v1/models"]


@pytest.mark.parametrize("no_proxy", ["127.0.0.0/8", "example.com, 127.0.0.1", "*"])
@pytest.mark.parametrize("proxy", ["http://127.0.0.1:9", "socks5://127.0.0.1:9"])
def test_an_engine_that_no_proxy_names_is_reached_directly(monkeypatch, no_proxy, proxy):
    monkeypatch.setenv("all_proxy", proxy)
    monkeypatch.setenv("no_proxy", no_proxy)
    assert calls(Answering(SEVEN), 1) == [7]


@pytest.mark.parametrize(("scheme", "fix"), [("socks5", "Install httpx2"), ("ftp", "Mend")])
def test_a_proxy_that_cannot_be_used_is_named(monkeypatch, scheme, fix):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("http_proxy", f"{scheme}://me:secret@127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "::1")
    with pytest.raises(InvalidInput, match=f"http_proxy.*{fix}") as raised:
        engine_named("vllm", "http://127.0.0.1:1")
    assert "secret" not in str(raised.value)
    engine_named("vllm", "http://[::1]:1")


def test_tls_trusts_a_private_ca_only_if_it_is_named(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=engine -days 1"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with pytest.raises(EngineError, match="certificate"):
        calls(Answering(SEVEN), 1, "https://127.0.0.1:{port}", tls)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert calls(Answering(SEVEN), 1, "https://127.0.0.1:{port}", tls) == [7]
