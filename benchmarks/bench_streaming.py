"""What a streamed token costs the server, over a loopback engine that replays ids.

The engine sends every token on its own, and the same number a second however many streams are
open, so that batching does not flatter the busier runs.
"""

import asyncio
import json
import statistics
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import aclosing
from itertools import cycle, islice
from pathlib import Path

import psutil

from benchmarks.harness import Row, real_text
from tests.engines.replay import ReplayEngine, event
from tests.serving import Server, serve
from tokenlane import Tokenizer

TOKENS_A_SECOND = 1000
SECONDS = 5
PROBES = 40
CHAT = {"messages": [{"role": "user", "content": "Tell me a story."}], "stream": True}


def run(model: Path) -> Iterable[Row]:
    tokenizer = Tokenizer.load(model)
    ids = tokenizer.encode(real_text()[20_000:40_000], add_special_tokens=False)
    with (
        ReplayEngine(tokenizer) as engine,
        serve(model, "--engine", "vllm", "--engine-url", engine.url) as server,
    ):
        found = {count: asyncio.run(_measure(server, engine, ids, count)) for count in (1, 16, 256)}
    for count, name in ((1, "1 stream"), (256, "256 streams")):
        cpu, through, direct = found[count]
        target = 1.5 if count == 256 else None
        yield Row(f"CPU a token, {name}", cpu, "at 16 streams", found[16][0], "µs", at_most=target)
        yield Row(f"Added time to first token, {name}", through - direct, "engine", direct, "ms")


async def _measure(
    server: Server, engine: ReplayEngine, ids: list[int], count: int
) -> tuple[float, float, float]:
    """Microseconds a token, and milliseconds to a first token with and without the server."""
    port, process = server.base_url.port, psutil.Process(server.process.pid)
    events, tokens = [event([token_id]) for token_id in ids], 0

    def script(body: dict) -> Iterator[bytes | float]:
        for part in islice(cycle(events), 100_000):
            yield from (part, count / TOKENS_A_SECOND)

    async def read() -> None:
        nonlocal tokens
        async for _ in _chunks(port):
            tokens += 1

    engine.script, readers = script, []
    for _ in range(count):
        readers.append(asyncio.create_task(read()))
        await asyncio.sleep(0.005)
    await asyncio.sleep(1)
    cpu, first = sum(process.cpu_times()[:2]), tokens
    await asyncio.sleep(SECONDS)
    cost = (sum(process.cpu_times()[:2]) - cpu) / (tokens - first)
    readers.pop().cancel()  # The probe takes its place.
    waits = [(await _first_token(port), await _first_token(engine.port)) for _ in range(PROBES)]
    for reader in readers:
        reader.cancel()
    through, direct = map(statistics.median, zip(*waits, strict=True))
    return cost * 1e6, through * 1e3, direct * 1e3


async def _first_token(port: int) -> float:
    await asyncio.sleep(0.01)
    start = time.perf_counter()
    async with aclosing(_chunks(port)) as chunks:
        await anext(chunks)
        return time.perf_counter() - start


async def _chunks(port: int) -> AsyncIterator[bytes]:
    """Plain sockets: an HTTP client would cost more than the server does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    body = json.dumps(CHAT).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n"
    writer.write(head % len(body) + body)
    try:
        if b" 200 " not in await reader.readuntil(b"\r\n\r\n"):
            raise RuntimeError(await reader.read(1000))
        while True:
            yield await reader.readuntil(b"\n\n")
    finally:
        writer.close()
