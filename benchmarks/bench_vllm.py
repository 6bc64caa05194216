"""vLLM's CPU time for a render, with and without `--tokenizer-mode tokenlane`.

It starts vLLM twice, so it takes a few minutes.
"""

import json
import sys
from collections.abc import Iterable
from itertools import cycle
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import ENVS, Row, real_text
from tests.peers.vllm_server import rendering

CONTEXT = 2**18
LONG_TURNS, TURN_CHARS = 101, 4000
SHORT_REQUESTS, NEXT_TURNS = 300, 15


def run(model: Path) -> Iterable[Row]:
    if not (ENVS / "vllm/.ready").exists():
        print("Skipped: build vLLM's environment with make .venvs/vllm/.ready", file=sys.stderr)
        return
    ours, stock = _measure(model, "tokenlane"), _measure(model, "auto")
    for work in ("A short chat", "The next turn of a long chat"):
        (our_ms, our_ids), (stock_ms, stock_ids) = ours.pop(0), stock.pop(0)
        assert our_ids == stock_ids, "The ids differ."
        label = f"{work}, {len(our_ids[-1]):,} tokens"
        yield Row(label, our_ms, "stock vLLM", stock_ms, "ms of CPU")


def _measure(model: Path, mode: str) -> list[tuple[float, list[list[int]]]]:
    text = real_text()
    pages = cycle(text[at : at + TURN_CHARS] for at in range(0, len(text), TURN_CHARS))
    turns = [
        {"role": "assistant" if turn % 2 else "user", "content": f"{turn}. {next(pages)}"}
        for turn in range(LONG_TURNS + 2 * NEXT_TURNS)
    ]
    short = [[{"role": "user", "content": text[at : at + 100]}] for at in range(SHORT_REQUESTS + 1)]
    long = [turns[:count] for count in range(LONG_TURNS, len(turns) + 1, 2)]
    overrides = json.dumps({"max_position_embeddings": CONTEXT})
    flags = ("--renderer-num-workers", 4, "--max-model-len", CONTEXT, "--hf-overrides", overrides)
    with rendering(model, "--tokenizer-mode", mode, *flags) as server:
        return [_cpu_ms(server, chats) for chats in (short, long)]


def _cpu_ms(server: Any, chats: list[Any]) -> tuple[float, list[list[int]]]:
    """The mean over all chats but the first, which warms the server."""

    def render(messages: Any) -> list[int]:
        body = {"model": "m", "messages": messages, "max_tokens": 1}
        response = server.post("/v1/chat/completions/render", json=body)
        return response.raise_for_status().json()["token_ids"]

    def cpu_seconds() -> float:
        process = psutil.Process(server.process.pid)
        return sum(sum(p.cpu_times()[:2]) for p in (process, *process.children(recursive=True)))

    render(chats[0])
    start = cpu_seconds()
    ids = list(map(render, chats[1:]))
    return 1e3 * (cpu_seconds() - start) / len(ids), ids
