"""What whole replies cost `tokenlane serve` and `vllm-rs serve`, before one stand-in engine."""

import argparse
import inspect
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

from benchmarks import workloads
from benchmarks.harness import ENVS, Row, real_text
from benchmarks.servers import RUNS, Server, body_of, started, tokenlane, with_long_context
from benchmarks.stand_in import StandIn, stand_in
from tokenlane import Tokenizer

REPLIES = 128
TOKENS = 300
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
_PARAMETERS = {
    "type": "object",
    "properties": {"text": {"type": "string"}},
    "required": ["text"],
    "additionalProperties": False,
}
# The fields in which any of the protocols sends a reply's text.
_TEXT_FIELDS = ("reasoning", "content", "arguments", "thinking", "text", "partial_json")


class Script(NamedTuple):
    """What the engine says, and the text that must reach the client."""

    ids: list[int]
    text: str


class Side(NamedTuple):
    server: Server
    script: Script
    fields: dict
    path: str = CHAT


def run(model: Path) -> Iterator[Row]:
    tokenizer = Tokenizer.load(model)
    if len(tokenizer.encode("<think><tool_call>", add_special_tokens=False)) != 2:
        return  # The replies are written as Qwen3 writes them.
    prose, call = scripts(tokenizer)
    with with_long_context(model) as folder, stand_in(folder) as engine:
        with serving(folder, engine) as ours, serving_vllm_rs(folder, engine) as theirs:
            for name, is_stream in (("streamed", True), ("not streamed", False)):
                sides = [Side(server, prose, {"stream": is_stream}) for server in (ours, theirs)]
                [(cost, peers)] = against_last(engine, sides)
                yield Row(f"{REPLIES} replies, {name}", cost, "vllm-rs", peers, "µs")
            plain = Side(ours, prose, {"stream": True})
            kinds = other_streams(ours, prose, call)
            costs = against_last(engine, [*kinds.values(), plain])
            for name, (cost, plains) in zip(kinds, costs, strict=True):
                yield Row(name, cost, "the plain stream", plains, "µs")
        # Only a connection through a proxy uses httpx2. The engine can be its own proxy.
        with serving(folder, engine) as ours, patch.dict(os.environ, http_proxy=engine.url):
            os.environ["no_proxy"] = ""
            with serving(folder, engine) as proxied:
                sides = [Side(server, prose, {"stream": True}) for server in (proxied, ours)]
                [(cost, direct)] = against_last(engine, sides)
        yield Row("Through a proxy, with httpx2", cost, "the plain stream", direct, "µs")


@contextmanager
def serving(folder: Path, engine: StandIn, *flags: object) -> Iterator[Server]:
    command = tokenlane(folder, "--engine", "vllm", "--engine-url", engine.url, *flags)
    with started(*command) as server:
        yield server


@contextmanager
def serving_vllm_rs(folder: Path, engine: StandIn) -> Iterator[Server]:
    """It logs no request, since ours does not."""
    flags = ("--remote-generation-url", engine.grpc_url, "--disable-access-log")
    with started(ENVS / "vllm-rs/vllm-rs", "serve", folder, *flags) as server:
        yield server


def scripts(tokenizer: Tokenizer) -> tuple[Script, Script]:
    """Reasoning and an answer, and then brief reasoning and a call that writes source code."""

    def cut(text: str, tokens: int) -> str:
        return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:tokens]).strip()

    def script(reasoning: str, written: str, rest: str) -> Script:
        text = f"<think>\n{reasoning}\n</think>\n\n{written}<|im_end|>"
        return Script(tokenizer.encode(text, add_special_tokens=False), reasoning + rest)

    # A model breaks its lines only between paragraphs.
    paragraphs = re.sub(r"(?<!\n)\n(?!\n)", " ", real_text())
    thought = cut(paragraphs[20_000:30_000], TOKENS // 2)
    answer = cut(paragraphs[30_000:40_000], TOKENS // 2)
    code = json.dumps(inspect.getsource(argparse.HelpFormatter))[1:-1]
    arguments = f'{{"text": "{cut(code, TOKENS - 30).rstrip(chr(92))}"}}'
    call = f'<tool_call>\n{{"name": "write", "arguments": {arguments}}}\n</tool_call>'
    return script(thought, answer, answer), script(cut(thought, 10), call, arguments)


def other_streams(server: Server, prose: Script, call: Script) -> dict[str, Side]:
    function = {"name": "write", "parameters": _PARAMETERS}

    def side(script: Script, tool: dict | None, path: str = CHAT) -> Side:
        return Side(server, script, {"stream": True} | ({"tools": [tool]} if tool else {}), path)

    loose, strict = (
        {"type": "function", "function": function | {"strict": is_strict}}
        for is_strict in (False, True)
    )
    for_responses = {"type": "function", "strict": False, **function}
    for_messages = {"name": "write", "input_schema": _PARAMETERS, "eager_input_streaming": True}
    return {
        "A long tool argument": side(call, loose),
        "A long argument of a strict tool": side(call, strict),
        "Through Responses": side(prose, None, RESPONSES),
        "A long tool argument through Responses": side(call, for_responses, RESPONSES),
        "Through Messages": side(prose, None, MESSAGES),
        "A long tool argument through Messages": side(call, for_messages, MESSAGES),
    }


def against_last(engine: StandIn, sides: Sequence[Side]) -> list[tuple[float, float]]:
    """For each other side, its cost and the last side's, in the run of their median ratio."""
    for side in sides:
        cost_of(engine, side, run=0)  # This warms it up.
    runs = [[cost_of(engine, side, run) for side in sides] for run in range(1, RUNS + 1)]
    found = []
    for index in range(len(sides) - 1):
        pairs = {costs[index] / costs[-1]: (costs[index], costs[-1]) for costs in runs}
        found.append(pairs[median(pairs)])
    return found


def cost_of(engine: StandIn, side: Side, run: int) -> float:
    """Microseconds of CPU a token, with all that the requests cost besides."""
    # Empty replies open the connections, as a busy server has them.
    engine.says(side.script.ids[-1:])
    side.server.ask(requests(side, -1), REPLIES, side.path)
    engine.says(side.script.ids)
    bodies = requests(side, run)
    before = side.server.cpu_seconds()
    answers = side.server.ask(bodies, REPLIES, side.path)
    seconds = side.server.cpu_seconds() - before
    # Servers differ in the line breaks that they keep around reasoning.
    expected = side.script.text.replace("\n", "")
    for _, answer in answers:
        if text_of(answer).replace("\n", "") != expected:
            raise RuntimeError(f"A reply has other text: {text_of(answer)!r}")
    return 1e6 * seconds / (REPLIES * len(side.script.ids))


def requests(side: Side, run: int) -> list[bytes]:
    return [request(chat, side) for chat in workloads.short_chats(REPLIES, run)]


def request(chat: workloads.Chat, side: Side) -> bytes:
    system, question = chat["messages"]
    if side.path == RESPONSES:
        return json.dumps({"model": "m", "input": chat["messages"], **side.fields}).encode()
    if side.path == MESSAGES:
        chat = {"system": system["content"], "messages": [question]}
    return body_of({**chat, "max_tokens": 2 * TOKENS, **side.fields})


def text_of(answer: bytes) -> str:
    """All that a whole answer or a stream's deltas say, in order."""
    if answer.startswith(b"{"):
        message = json.loads(answer)["choices"][0]["message"]
        return message["reasoning"] + message["content"]
    events = [json.loads(line[5:]) for line in answer.split(b"\n") if line.startswith(b"data: {")]
    deltas = [(event.get("choices") or [event])[0].get("delta") for event in events]
    return "".join(map(_text_in, deltas))


def _text_in(delta: dict | str | None) -> str:
    if not isinstance(delta, dict):
        return delta or ""
    calls = [call["function"] for call in delta.get("tool_calls") or ()]
    return "".join(part.get(name) or "" for part in [delta, *calls] for name in _TEXT_FIELDS)
