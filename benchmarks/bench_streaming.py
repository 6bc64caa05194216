"""What a streamed token costs the server, over a loopback engine that replays ids.

The engine sends every token on its own, and the same number a second however many streams are
open, so that batching does not flatter the busier runs.
"""

import asyncio
import json
import os
import statistics
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import aclosing, asynccontextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import psutil

from benchmarks.harness import Row, real_text
from benchmarks.servers import RUNS, cpu_seconds
from tests.engines.replay import ReplayEngine, event
from tests.proxies import nginx
from tests.serving import serve
from tokenlane import Tokenizer

TOKENS_A_SECOND = 1000
SECONDS = 2
PROBES = 40
CHAT = {"messages": [{"role": "user", "content": "Tell me a story."}], "stream": True}


class Relay(NamedTuple):
    port: int
    pid: int


class Load:
    """Streams of the engine's, which a relay passes on."""

    def __init__(self, engine: ReplayEngine, ids: list[int]) -> None:
        self._engine = engine
        self._events = [event([token_id]) for token_id in ids]
        self._tokens = 0

    def cpu_a_token(self, *sides: tuple[Relay, int]) -> list[float]:
        """Microseconds for each relay and number of streams, in the run of the median ratio."""
        runs = [[asyncio.run(self._cost(*side)) for side in sides] for _ in range(RUNS)]
        return sorted(runs, key=lambda costs: costs[0] / costs[1])[RUNS // 2]

    async def first_tokens(self, relay: Relay, count: int) -> list[float]:
        """Milliseconds to a first token through the relay and without it, beside other streams."""
        async with self._streams(relay, count - 1):
            ports = (relay.port, self._engine.port)
            waits = [[await _first_token(port) for port in ports] for _ in range(PROBES)]
        return [1e3 * statistics.median(side) for side in zip(*waits, strict=True)]

    async def _cost(self, relay: Relay, count: int) -> float:
        process = psutil.Process(relay.pid)
        async with self._streams(relay, count):
            cpu = cpu_seconds(process)
            first = self._tokens
            await asyncio.sleep(SECONDS)
            return 1e6 * (cpu_seconds(process) - cpu) / (self._tokens - first)

    @asynccontextmanager
    async def _streams(self, relay: Relay, count: int) -> AsyncIterator[None]:
        def script(body: dict) -> Iterator[bytes | float]:
            for part in islice(cycle(self._events), 100_000):
                yield part
                yield max(count, 1) / TOKENS_A_SECOND

        async def read() -> None:
            async for _ in _chunks(relay.port):
                self._tokens += 1

        self._engine.script = script
        readers = []
        for _ in range(count):
            readers.append(asyncio.create_task(read()))
            await asyncio.sleep(1 / TOKENS_A_SECOND)
        await asyncio.sleep(0.3)
        yield
        for reader in readers:
            reader.cancel()


def run(model: Path) -> Iterable[Row]:
    tokenizer = Tokenizer.load(model)
    ids = tokenizer.encode(real_text()[20_000:40_000], add_special_tokens=False)
    with ReplayEngine(tokenizer) as engine:
        load = Load(engine, ids)
        flags = ("--engine", "vllm", "--engine-url", engine.url)
        settings = "proxy_http_version 1.1; proxy_buffering off;"
        with (
            serve(model, *flags) as server,
            nginx(f"location / {{ proxy_pass {engine.url}; {settings} }}") as proxy,
        ):
            ours = Relay(server.base_url.port, server.process.pid)
            cpu, theirs = load.cpu_a_token((ours, 16), (Relay(*proxy), 16))
            yield Row("CPU a token, 16 streams", cpu, "nginx", theirs, "µs", at_most=3)
            many, few = load.cpu_a_token((ours, 256), (ours, 16))
            yield Row("CPU a token, 256 streams", many, "16 streams", few, "µs", at_most=1.5)
            for count, name in ((1, "1 stream"), (256, "256 streams")):
                through, direct = asyncio.run(load.first_tokens(ours, count))
                name = f"Added time to first token, {name}"
                yield Row(name, through - direct, "engine", direct, "ms")
            # Only a connection through a proxy uses httpx2.
            with (
                patch.dict(os.environ, http_proxy=proxy.url, no_proxy=""),
                serve(model, *flags) as other,
            ):
                proxied = Relay(other.base_url.port, other.process.pid)
                slow, cpu = load.cpu_a_token((proxied, 16), (ours, 16))
            yield Row("CPU a token with httpx2 as the client", slow, "our own", cpu, "µs")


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
