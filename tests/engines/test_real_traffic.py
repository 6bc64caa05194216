"""Engines that are busy, oddly set up, or behind something."""

import json

import openai
import pytest

from tests.engines.replay import ReplayEngine, events
from tests.engines.test_remote import generate, ids_of
from tests.support import load
from tokenlane import TokenlaneError

THE = 504
FAILURES = "tokenlane_engine_failures_total"


@pytest.fixture
def front(smollm2_front):
    return smollm2_front


def llama_event(ids, count, stop=False, **more):
    fields = {"content": "", "tokens": ids, "tokens_predicted": count, "stop": stop, **more}
    return b"data: %b\n\n" % json.dumps(fields).encode()


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("stream", [False, True])
def test_a_busy_engines_status_and_wait_reach_the_client(front, status, stream):
    front.engine.script = lambda body: [status, b'{"error": {"message": "Full"}}']
    failures = front.server.metric(FAILURES)
    with pytest.raises(openai.APIStatusError, match="Full") as raised:
        front.chat(stream=stream)
    assert (raised.value.status_code, raised.value.response.headers["retry-after"]) == (status, "7")
    assert front.server.metric(FAILURES) == failures


def test_a_failure_is_one_line_in_the_log(front):
    front.engine.script = lambda body: [500, b"out of\nmemory on device 3"]
    with pytest.raises(openai.InternalServerError):
        front.chat()
    [line] = [line for line in front.server.log.read_text().splitlines() if "device 3" in line]
    assert "ERROR" in line


def test_empty_events_and_comments_are_skipped(replay):
    replay.script = lambda body: [b"data:\n\n: hello\n\ndata: \r\n\r\n", *events([THE, THE])]
    assert ids_of(generate("vllm", replay)) == [THE, THE]


def test_a_seed_of_minus_one_is_no_seed(front):
    front.engine.says("Yes")
    front.chat(seed=-1, n=3)
    assert [body["seed"] for body in front.engine.bodies] == [None] * 3


def test_cached_tokens_come_from_the_event_after_the_end(front):
    usage = b'data: {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 16}}}\n\n'
    front.engine.script = lambda body: [*events([THE, 2]), 0.02, usage, b"data: [DONE]\n\n"]
    assert front.chat(n=2).usage.prompt_tokens_details.cached_tokens == 16


def test_with_no_known_context_vllm_is_not_left_to_stop_at_16():
    refusal = b'{"error": {"message": "max_tokens=9 cannot be greater than max_model_len=700."}}'
    with ReplayEngine(load("smollm2"), context=None) as replay:
        replay.script = lambda body: [400, refusal] if body["max_tokens"] > 700 else events([THE])
        assert ids_of(generate("vllm", replay)) == [THE]
    assert replay.bodies[-1]["max_tokens"] == 699


def test_llama_cpp_gets_a_window_that_newer_builds_take(replay):
    replay.script = lambda body: [llama_event([THE], 1), llama_event([], 1, True)]
    generate("llama.cpp", replay, repetition_penalty=1.2)
    assert replay.bodies[0]["repeat_last_n"] == replay.context


def test_llama_cpps_last_event_gives_its_cached_tokens(replay):
    ending = llama_event([], 2, True, stop_type="eos", timings={"cache_n": 1})
    replay.script = lambda body: [llama_event([THE], 1), llama_event([2], 2), 0.02, ending]
    _, last = generate("llama.cpp", replay, stop_ids=frozenset([2]))
    assert (last.ids, last.finish_reason, last.cached_tokens) == ([2], "stop", 1)


def test_llama_cpps_shared_context_running_out_is_a_503(replay):
    error = b'data: {"error": {"code": 500, "message": "Context size has been exceeded."}}\n\n'
    replay.script = lambda body: [error]
    with pytest.raises(TokenlaneError, match="slots share") as raised:
        generate("llama.cpp", replay)
    assert raised.value.status == 503


def test_the_request_id_and_the_trace_reach_the_engine(front):
    front.engine.says("Yes")
    trace = "00-" + "a" * 32 + "-" + "b" * 16 + "-01"
    headers = {"x-request-id": "r-17", "traceparent": trace}
    response = front.server.post("/v1/completions", json={"prompt": "a"}, headers=headers)
    assert response.headers["x-request-id"] == "r-17"
    assert f"x-request-id: r-17\r\ntraceparent: {trace}\r\n" in front.engine.heads[-1]
