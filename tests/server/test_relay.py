"""An engine's steps reach the client by plain calls, and the shortcuts there change no byte."""

import asyncio
import json
import re
import time
from contextlib import closing
from http.client import HTTPResponse
from itertools import pairwise

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.engines.replay import ReplayEngine, event, events
from tests.engines.serving import QUESTION, eventually
from tests.engines.test_sglang import sglang_events
from tests.generation.test_endings import open_request
from tests.internals import OUTLET
from tests.support import folder, load
from tokenlane import ChatModel

SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "minLength": 9}}}
FUNCTION = {"name": "f", "parameters": SCHEMA}
CHAT = {"messages": QUESTION, "stream_options": {"include_usage": True}}
BODIES = [
    ("/v1/completions", {"prompt": "Once", "stream_options": {"include_usage": True}}),
    ("/v1/chat/completions", CHAT),
    ("/v1/chat/completions", CHAT | {"include_reasoning": False}),
    ("/v1/chat/completions", CHAT | {"return_token_ids": True}),
    ("/v1/chat/completions", CHAT | {"thinking_token_budget": 4}),
    ("/v1/chat/completions", CHAT | {"response_format": {"type": "json_object"}}),
    *[
        ("/v1/chat/completions", CHAT | {"tools": [{"type": "function", "function": function}]})
        for function in (FUNCTION, FUNCTION | {"strict": True})
    ],
    ("/v1/responses", {"input": "Hi", "tools": [{"type": "function", **FUNCTION}]}),
    ("/v1/responses", {"input": "Hi", "tools": [{"type": "custom", "name": "f"}]}),
    *[
        ("/v1/messages", {"messages": QUESTION, "tools": [{"name": "f", **tool}], **more})
        for tool in ({"input_schema": SCHEMA, "eager_input_streaming": e} for e in (True, False))
        for more in ({}, {"return_token_ids": True})
    ],
]
WORDS = st.lists(st.sampled_from([" sky", " is", " blue", " 100%b", "\n", " 🦉", " <"]), max_size=9)
PROSE = WORDS.map("".join)
ARGUMENTS = PROSE.map(lambda text: json.dumps({"a": text}, ensure_ascii=False))
CALL = ARGUMENTS.map('<tool_call>\n{{"name": "f", "arguments": {}}}\n</tool_call>'.format)
REASONING = st.just("") | PROSE.map("<think>\n{}\n</think>\n\n".format)
REPLY = st.tuples(REASONING, PROSE | CALL | ARGUMENTS).map("".join)
LONG_CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "The sky is blue"}}\n</tool_call>'
# What differs between any two answers.
RANDOM = re.compile(rb'"(id|item_id|call_id|created|created_at|completed_at)":[^,}]*')


def llama_events(ids):
    tokens = [([token_id], False) for token_id in ids] + [([], True)]
    fields = [
        {"content": "", "tokens": new, "tokens_predicted": min(count, len(ids)), "stop": stop}
        for count, (new, stop) in enumerate(tokens, 1)
    ]
    return [b"data: %b\n\n" % json.dumps(each).encode() for each in fields]


EVENTS = {
    "vllm": events,
    "sglang": lambda ids: sglang_events([[token_id] for token_id in ids]),
    "llama.cpp": llama_events,
}


class Client:
    """It calls the application as a server would, with or without our own server's outlet."""

    def __init__(self, kind, engine, runner, application):
        self.kind, self.engine, self._runner, self._application = kind, engine, runner, application

    def says(self, text, cuts=None):
        """With `cuts`, the stream's parts end at those places, and not between its events."""
        ids = load("qwen3").encode(f"{text}<|im_end|>")

        def script(body):
            prompt = body.get("prompt") or body.get("input_ids")
            if prompt is None:  # SGLang is told to abort.
                return [b"{}"]
            sampled = max(n for n in range(len(ids)) if n == 0 or prompt[-n:] == ids[:n])
            parts = EVENTS[self.kind](ids[sampled:])
            if cuts is None:
                return parts
            whole = b"".join(parts)
            places = sorted({0, len(whole), *(cut % len(whole) for cut in cuts)})
            return [whole[start:end] for start, end in pairwise(places)]

        self.engine.script = script

    def ask(self, path, body, has_outlet):
        """The answer, and how many messages the task had to send."""
        parts, messages = [], []
        requests = [{"type": "http.request", "body": json.dumps(body).encode()}]

        class Outlet:
            add = parts.append

            def is_full(self):
                return False

        async def receive():
            return requests.pop() if requests else await asyncio.Future()

        async def send(message):
            messages.append(message)
            parts.append(message.get("body", b""))

        scope = {"type": "http", "method": "POST", "path": path, "headers": []}
        scope |= {OUTLET: Outlet()} if has_outlet else {}
        self._runner.run(self._application(scope, receive, send))
        return RANDOM.sub(b"", b"".join(parts)), len(messages)


@pytest.fixture(
    scope="module",
    params=[
        "vllm",
        *(pytest.param(k, marks=pytest.mark.extended) for k in ("sglang", "llama.cpp")),
    ],
)
def client(request):
    with ReplayEngine(load("qwen3")) as engine, asyncio.Runner() as runner:
        model = ChatModel(folder("qwen3"), engine=request.param, engine_url=engine.url)
        runner.run(model.__aenter__())
        yield Client(request.param, engine, runner, model.asgi())
        runner.run(model.__aexit__())


@pytest.mark.parametrize(("path", "body"), BODIES)
@settings(max_examples=6)
@example(f"<think>\nThe sky is so blue\n</think>\n\n{LONG_CALL}", 200, [], [])
@example("The sky is so very blue today", 5, [], [])
@given(
    REPLY,
    st.just(200) | st.integers(1, 25),
    st.sampled_from([[], [], ["is blue"]]),
    st.lists(st.integers(0, 10**4), max_size=9),
)
def test_the_shortcuts_change_no_byte_of_a_stream(client, path, body, text, limit, stops, cuts):
    limit_name = "max_output_tokens" if path == "/v1/responses" else "max_tokens"
    body = body | {"stream": True, limit_name: limit, "stop": stops}
    client.says(text)
    quick, _ = client.ask(path, body, has_outlet=True)
    client.says(text, cuts)
    if path == "/v1/responses":  # Its writer takes no shortcut if it has to keep the ids.
        body["return_token_ids"] = True
    plain, _ = client.ask(path, body, has_outlet=False)
    if path == "/v1/responses":
        plain = re.sub(rb',"prompt_token_ids":\[.*?\],"token_ids":\[.*?\]', b"", plain)
    assert quick == plain
    assert quick.startswith((b"data: ", b"event: ")) or b"BadGateway" in quick


def test_a_comment_is_no_event_wherever_it_is_cut(client):
    ids = load("qwen3").encode(" sky blue<|im_end|>")
    first, *rest = EVENTS[client.kind](ids)
    client.engine.script = lambda body: [first, 0.01, b": ", 0.01, rest[0], *rest]
    answer, _ = client.ask("/v1/chat/completions", {"messages": QUESTION}, has_outlet=True)
    assert b'"content":" sky blue"' in answer


def test_the_task_sends_only_the_start_and_the_end_of_a_stream(client):
    client.says(" blue" * 300)
    answer, sent = client.ask("/v1/chat/completions", CHAT | {"stream": True}, has_outlet=True)
    assert answer.count(b'"content":" blue"') == 300
    assert b'"completion_tokens":301' in answer
    assert sent == 3


@pytest.mark.parametrize(
    ("fields", "intervals"),
    [
        ({}, [32]),
        ({"logprobs": True, "stop_token_ids": [7]}, [32]),
        ({"response_format": {"type": "json_object"}}, [None, 32]),
        ({"stream": True}, [None]),
        ({"stop": "never"}, [None]),
        ({"bad_words": ["never again"]}, [None]),
        ({"thinking_token_budget": 99}, [None]),
        ({"parallel_tool_calls": False, **BODIES[6][1], "stream_options": None}, [None]),
    ],
)
def test_larger_steps_are_asked_for_only_where_none_would_come_late(client, fields, intervals):
    client.says("<think>a</think>{}")
    client.engine.bodies.clear()
    answer, _ = client.ask("/v1/chat/completions", {"messages": QUESTION, **fields}, True)
    assert b'"finish_reason":"stop"' in answer
    params = [body.get("sampling_params", body) for body in client.engine.bodies if len(body) > 1]
    expected = [None] * len(intervals) if client.kind == "llama.cpp" else intervals
    assert [each.get("stream_interval") for each in params] == expected


@pytest.mark.extended
def test_a_reader_that_stalls_holds_a_remote_engine_back_and_loses_nothing(smollm2_front):
    """Its 8,000 events are far more than the sockets between can hold."""
    engine = smollm2_front.engine
    [blue] = engine.tokenizer.encode(" blue")
    part = event([blue], padding="x" * 4000)
    engine.script = lambda body: [*[part] * 8000, event([2], "stop")]
    before = engine.sent_bytes
    with closing(open_request(smollm2_front, stream=True, request_id="x" * 4000)) as connection:
        sizes = [before]

        def stands_still():
            time.sleep(0.3)
            sizes.append(engine.sent_bytes)
            return before < sizes[-1] == sizes[-2]

        eventually(stands_still)
        assert sizes[-1] - before < 8000 * len(part)
        response = HTTPResponse(connection)
        response.begin()
        answer = response.read()
    assert answer.count(b'"content":" blue"') == 8000
    assert answer.endswith(b"data: [DONE]\n\n")
    smollm2_front.settles()


PIPELINED = b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n"


def test_nonsense_behind_a_pipelined_request_touches_no_other_stream(smollm2_front):
    front = smollm2_front
    [blue] = front.engine.tokenizer.encode(" blue")
    front.engine.script = lambda body: [*[event([blue]), 0.005] * 60, event([2], "stop")]
    with closing(open_request(front, stream=True)) as other:
        stream = front.chat(stream=True)
        other.recv(1)
        other.sendall(PIPELINED + b"nonsense\r\n\r\n")
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == " blue" * 60
    front.settles()


def test_leaving_with_a_pipelined_request_cancels_the_engine(smollm2_front):
    front = smollm2_front
    front.engine.script = lambda body: [part for _ in range(200) for part in (event([504]), 0.5)]
    with closing(open_request(front, stream=True)) as connection:
        connection.recv(1)
        connection.sendall(PIPELINED)
        time.sleep(0.1)
    eventually(lambda: not front.engine.replies, seconds=5)
    front.settles()
