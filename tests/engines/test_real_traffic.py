"""Engines that are busy, oddly set up, or behind something."""

import asyncio
import json
import math
import ssl
import subprocess

import openai
import pytest

from tests.engines.replay import ReplayEngine, events
from tests.engines.test_remote import generate, ids_of
from tests.support import load
from tokenlane import EngineError
from tokenlane.api.logprobs import chat_entries
from tokenlane.engines.http import Http
from tokenlane.engines.llama_cpp import LlamaCppEngine
from tokenlane.engines.vllm import VllmEngine
from tokenlane.errors import Unavailable
from tokenlane.generation.run import Score

THE = 504
FAILURES = "tokenlane_engine_failures_total"


def llama_event(ids, count, stop=False, **more):
    fields = {"content": "", "tokens": ids, "tokens_predicted": count, "stop": stop, **more}
    return b"data: %b\n\n" % json.dumps(fields).encode()


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("stream", [False, True])
def test_a_busy_engines_status_and_wait_reach_the_client(smollm2, status, stream):
    smollm2.engine.script = lambda body: [status, b'{"error": {"message": "Full"}}']
    failures = smollm2.server.metric(FAILURES)
    with pytest.raises(openai.APIStatusError, match="Full") as raised:
        smollm2.chat(stream=stream)
    assert (raised.value.status_code, raised.value.response.headers["retry-after"]) == (status, "7")
    assert smollm2.server.metric(FAILURES) == failures


def test_a_failure_is_one_line_in_the_log(smollm2):
    smollm2.engine.script = lambda body: [500, b"out of\nmemory on device 3"]
    with pytest.raises(openai.InternalServerError):
        smollm2.chat()
    [line] = [line for line in smollm2.server.log.read_text().splitlines() if "device 3" in line]
    assert "ERROR" in line


def test_empty_events_and_comments_are_skipped(replay):
    replay.script = lambda body: [b"data:\n\n: hello\n\ndata: \r\n\r\n", *events([THE, THE])]
    assert ids_of(generate(VllmEngine, replay)) == [THE, THE]


def test_a_seed_of_minus_one_is_no_seed(smollm2):
    smollm2.engine.says("Yes")
    smollm2.chat(seed=-1, n=3)
    assert [body["seed"] for body in smollm2.engine.bodies] == [None] * 3


def test_an_impossible_token_has_openais_lowest_logprob():
    for logprob in (-math.inf, math.nan):
        [entry] = chat_entries([[Score(1, b"a", logprob), Score(2, b"b", logprob)]])
        assert entry["logprob"] == entry["top_logprobs"][0]["logprob"] == -9999.0


def test_cached_tokens_come_from_the_event_after_the_end(smollm2):
    usage = b'data: {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 16}}}\n\n'
    smollm2.engine.script = lambda body: [*events([THE, 2]), 0.02, usage, b"data: [DONE]\n\n"]
    assert smollm2.chat(n=2).usage.prompt_tokens_details.cached_tokens == 16


def test_with_no_known_context_vllm_is_not_left_to_stop_at_16():
    refusal = b'{"error": {"message": "max_tokens=9 cannot be greater than max_model_len=700."}}'
    with ReplayEngine(load("smollm2"), context=None) as replay:
        replay.script = lambda body: [400, refusal] if body["max_tokens"] > 700 else events([THE])
        assert ids_of(generate(VllmEngine, replay)) == [THE]
    assert replay.bodies[-1]["max_tokens"] == 699


def test_free_text_in_place_of_a_forced_call_is_an_error(qwen3):
    qwen3.engine.says("I would rather not.")
    options = {
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "tool_choice": "required",
    }
    with pytest.raises(openai.InternalServerError, match="did not keep to the grammar"):
        qwen3.chat(**options)


def test_llama_cpp_gets_a_window_that_newer_builds_take(replay):
    replay.script = lambda body: [llama_event([THE], 1), llama_event([], 1, True)]
    generate(LlamaCppEngine, replay, repetition_penalty=1.2)
    assert replay.bodies[0]["repeat_last_n"] == replay.context


def test_llama_cpps_last_event_gives_its_cached_tokens(replay):
    ending = llama_event([], 2, True, stop_type="eos", timings={"cache_n": 1})
    replay.script = lambda body: [llama_event([THE], 1), llama_event([2], 2), 0.02, ending]
    _, last = generate(LlamaCppEngine, replay, stop_ids=frozenset([2]))
    assert (last.ids, last.finish_reason, last.cached_tokens) == ([2], "stop", 1)


def test_llama_cpps_shared_context_running_out_is_a_503(replay):
    error = b'data: {"error": {"code": 500, "message": "Context size has been exceeded."}}\n\n'
    replay.script = lambda body: [error]
    with pytest.raises(Unavailable, match="slots share"):
        generate(LlamaCppEngine, replay)


def test_the_request_id_and_the_trace_reach_the_engine(smollm2):
    smollm2.engine.says("Yes")
    trace = "00-" + "a" * 32 + "-" + "b" * 16 + "-01"
    headers = {"x-request-id": "r-17", "traceparent": trace}
    response = smollm2.server.post("/v1/completions", json={"prompt": "a"}, headers=headers)
    assert response.headers["x-request-id"] == "r-17"
    assert f"x-request-id: r-17\r\ntraceparent: {trace}\r\n" in smollm2.engine.heads[-1]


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


SEVEN = b"HTTP/1.1 200 OK\r\ncontent-length: 3\r\n\r\n[7]"


def calls(server, count, url="http://127.0.0.1:{port}", tls=None, before=lambda port: None):
    async def run():
        async with await asyncio.start_server(server, "127.0.0.1", 0, ssl=tls) as listening:
            port = listening.sockets[0].getsockname()[1]
            before(port)
            http = Http("engine", url.format(port=port), None)
            try:
                return [await http.call("/props", None, list[int]) for _ in range(count)]
            finally:
                await http.aclose()

    return asyncio.run(run())


def test_an_early_hint_is_skipped():
    assert calls(Answering(b"HTTP/1.1 103 Early Hints\r\nlink: <a>\r\n\r\n" + SEVEN), 1) == [[7]]


def test_a_connection_is_reused_until_the_engine_closes_it():
    server = Answering(SEVEN, SEVEN)
    assert calls(server, 4) == [[7]] * 4
    assert server.connections == 2


def test_the_proxy_variables_are_followed(monkeypatch):
    server = Answering(SEVEN)
    monkeypatch.delenv("no_proxy", raising=False)

    def use_proxy(port):
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{port}")

    assert calls(server, 1, "http://127.0.0.1:9/v1", before=use_proxy) == [[7]]
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert calls(server, 1) == [[7]]
    assert [head.split()[1] for head in server.heads] == [b"http://127.0.0.1:9/props", b"/props"]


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
    assert calls(Answering(SEVEN), 1, "https://127.0.0.1:{port}", tls) == [[7]]
