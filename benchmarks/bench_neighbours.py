"""How long a short request waits beside one that has very many messages, or very many scores."""

import asyncio
import json
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench_pool import one_round
from benchmarks.harness import Row
from tests.engines.replay import ReplayEngine, event
from tests.serving import serve
from tokenlane import Tokenizer

MESSAGES = 30_000
REPLY_IDS = 128
CONTEXT = 2**20
ROUNDS = 3


def run(model: Path) -> Iterator[Row]:
    with ReplayEngine(Tokenizer.load(model), CONTEXT) as engine:
        flags = ("--engine", "vllm", "--engine-url", engine.url, "--max-model-len", CONTEXT)
        with serve(model, *flags) as server:
            port = server.base_url.port
            engine.says("Yes.")
            for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages"):
                bodies = [many_messages(path, number) for number in range(ROUNDS)]
                yield beside(f"{MESSAGES:,} messages to `{path}`", port, path, bodies)
            reply = scored_reply()
            engine.script = lambda body: [reply]
            for is_stream in (False, True):
                chat = {"messages": [{"role": "user", "content": "Hi"}], "stream": is_stream}
                body = chat | {"n": 128, "logprobs": True, "top_logprobs": 20}
                name = f"`n: 128` with 20 logprobs, {'streamed' if is_stream else 'whole'}"
                yield beside(name, port, "/v1/chat/completions", [body] * ROUNDS)


def beside(name: str, port: int, path: str, bodies: list[dict]) -> Row:
    rounds = [asyncio.run(one_round(port, json.dumps(body).encode(), path)) for body in bodies]
    worst, whole = (statistics.median(column) * 1e3 for column in zip(*rounds, strict=True))
    return Row(f"Worst wait beside {name}", worst, "that request", whole, "ms")


def many_messages(path: str, number: int) -> dict:
    """No cache has seen any of them."""
    messages = [
        {"role": "assistant" if index % 2 else "user", "content": f"{path[4]} {number} {index}"}
        for index in range(MESSAGES + 1)
    ]
    return {"input": messages} if "responses" in path else {"messages": messages, "max_tokens": 9}


def scored_reply() -> bytes:
    """All of it is ready at once, which leaves the server no pause."""
    best = {f"token_id:{token_id}": -1.5 for token_id in range(1000, 1020)}
    scores = {"token_logprobs": [-1.5], "top_logprobs": [best]}
    steps = [event([1000], logprobs=scores)] * (REPLY_IDS - 1)
    return b"".join([*steps, event([1000], "length", logprobs=scores)])
