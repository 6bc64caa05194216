"""An engine gets a prompt only while it is known to be the one that was checked."""

import json
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socket import SHUT_RDWR

import openai
import pytest

from tests.cli.command import run
from tests.engines.replay import ReplayEngine, event
from tests.engines.serving import Front, free_port, replayed
from tests.serving import serve
from tests.support import folder, load


@contextmanager
def keeping_connections(port, model, context=100):
    """An engine that keeps its connections open, as the real ones do. Gives the paths asked for."""
    paths = []
    connections = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.answer(json.dumps({"data": [{"max_model_len": context}]}).encode())

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if self.path == "/detokenize":
                ids = [i for i in body["tokens"] if i < load(model).vocab_size]
                self.answer(json.dumps({"prompt": load(model).decode(ids)}).encode())
            else:
                self.answer(event([100], "length"))

        def answer(self, data):
            paths.append(self.path)
            connections.append(self.connection)
            self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(data), data))

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield paths
        finally:
            server.shutdown()
            for connection in connections:
                with suppress(OSError):
                    connection.shutdown(SHUT_RDWR)


@pytest.mark.extended
def test_each_new_process_is_checked_once_before_its_first_prompt():
    port = free_port()
    flags = ("--engine", "vllm", "--engine-url", f"http://127.0.0.1:{port}")
    with ExitStack() as engine:
        paths = engine.enter_context(keeping_connections(port, "smollm2"))
        with serve(folder("smollm2"), *flags) as server:
            front = Front(server)
            front.complete("a", max_tokens=1)
            paths.clear()
            with pytest.raises(openai.BadRequestError, match="100"):
                front.complete([5] * 150, max_tokens=1)
            front.complete("a", max_tokens=1)
            assert paths == ["/v1/completions"]

            engine.close()
            with keeping_connections(port, "smollm2", context=200):
                assert front.complete([5] * 150, max_tokens=1).usage.prompt_tokens == 150

            with keeping_connections(port, "gpt2") as paths:
                for _ in range(2):
                    with pytest.raises(openai.InternalServerError, match="another vocabulary"):
                        front.complete("a", max_tokens=1)
                assert "/v1/completions" not in paths


def test_an_engine_that_keeps_no_connection_is_checked_before_each_prompt():
    with replayed("smollm2") as front:
        front.engine.says("Yes")
        front.engine.tokenizer = load("gpt2")
        with pytest.raises(openai.InternalServerError, match="another vocabulary"):
            front.chat()
        assert front.engine.bodies == []
        front.engine.tokenizer = load("smollm2")
        assert front.content() == "Yes"


class WithoutTokenizer(ReplayEngine):
    def _parts(self, path, body):
        return [404, b"Not Found"] if path == "/detokenize" else super()._parts(path, body)


@pytest.mark.extended
def test_an_engine_that_cannot_decode_needs_the_operators_word():
    with WithoutTokenizer(load("smollm2")) as engine:
        engine.says("Yes")
        flags = ("--engine", "vllm", "--engine-url", engine.url)
        refused = run("serve", "smollm2", "--port", "0", *flags)
        assert refused.returncode != 0
        assert b"--trust-engine-vocabulary" in refused.stderr
        with serve(folder("smollm2"), *flags, "--trust-engine-vocabulary") as server:
            assert Front(server).content() == "Yes"
