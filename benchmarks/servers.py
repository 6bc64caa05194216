"""Servers under test: starting them, sending them requests, and counting their CPU time."""

import asyncio
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.harness import ENVS

CONTEXT = 262_144
# Well within the time after which a server closes an idle connection.
REUSE_SECONDS = 3
RUNS = 5
RENDER = "/v1/chat/completions/render"
HEAD = (
    b"POST %b HTTP/1.1\r\nHost: localhost\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n"
)


def cpu_seconds(process: psutil.Process) -> float:
    """Of all its threads and children, by Linux's precise clock for a process."""
    family = [process, *process.children(recursive=True)]
    return sum(time.clock_gettime((~member.pid << 3) | 2) for member in family)


@dataclass
class Server:
    process: psutil.Process
    port: int
    runner: asyncio.Runner
    # Connections stay open from one call of `ask` to the next, as a client's pool keeps them.
    idle: list[tuple[float, asyncio.StreamReader, asyncio.StreamWriter]] = field(
        default_factory=list
    )

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.process)

    def resident_mib(self) -> float:
        return self.process.memory_info().rss / 2**20

    def ask(
        self, bodies: Sequence[bytes], clients: int, path: str = RENDER
    ) -> list[tuple[float, bytes]]:
        """The latency and the answer of each request."""
        answers: list[tuple[float, bytes]] = [(0, b"")] * len(bodies)
        queue = iter(enumerate(bodies))

        async def connect() -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
            while self.idle:
                since, reader, writer = self.idle.pop()
                if time.monotonic() - since < REUSE_SECONDS:
                    return reader, writer
                writer.close()
            return await asyncio.open_connection("127.0.0.1", self.port, limit=2**24)

        async def client() -> None:
            reader, writer = await connect()
            for index, body in queue:
                start = time.perf_counter()
                writer.write(HEAD % (path.encode(), len(body)) + body)
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                answer = await _body(reader, head)
                if not head.startswith(b"http/1.1 200"):
                    raise RuntimeError(answer[:500])
                answers[index] = (time.perf_counter() - start, answer)
            self.idle.append((time.monotonic(), reader, writer))

        async def run_all() -> None:
            await asyncio.wait_for(asyncio.gather(*(client() for _ in range(clients))), 600)

        self.runner.run(run_all())
        return answers


async def _body(reader: asyncio.StreamReader, head: bytes) -> bytes:
    """A stream keeps the lines that frame its chunks."""
    if b"content-length:" not in head:
        return await reader.readuntil(b"\r\n0\r\n\r\n")
    return await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))


@dataclass
class Tally:
    cpu: float = 0
    latencies: list[float] = field(default_factory=list)

    @property
    def cpu_ms(self) -> float:
        return 1e3 * self.cpu / len(self.latencies)

    def percentile(self, percent: int) -> float:
        return 1e3 * statistics.quantiles(self.latencies, n=100, method="inclusive")[percent - 1]


@contextmanager
def started(*command: object) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--served-model-name", "m", "--port", port, "--max-model-len", CONTEXT]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen(list(map(str, [*command, *flags])), **quiet) as process:
        try:
            for _ in range(1200):
                with socket.socket() as attempt:
                    if attempt.connect_ex(("127.0.0.1", port)) == 0:
                        break
                if process.poll() is not None:
                    raise RuntimeError(f"{command} ended with status {process.returncode}")
                time.sleep(0.05)
            with asyncio.Runner() as runner:
                yield (server := Server(process, port, runner))
                for _, _, writer in server.idle:
                    writer.close()
        finally:
            process.terminate()


@contextmanager
def with_long_context(model: Path) -> Iterator[Path]:
    """vllm-rs holds to the context length in config.json, and reads the family from the name."""
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, model.name)
        folder.mkdir()
        for file in model.iterdir():
            if file.name != "config.json":
                (folder / file.name).symlink_to(file.resolve())
        config = json.loads((model / "config.json").read_text())
        config["max_position_embeddings"] = CONTEXT
        (folder / "config.json").write_text(json.dumps(config))
        yield folder


def tokenlane(folder: Path, *flags: object) -> list[object]:
    return [sys.executable, "-m", "tokenlane", "serve", folder, *flags]


def vllm_rs(folder: Path) -> list[object]:
    return [ENVS / "vllm-rs/vllm-rs", "render", folder]


def body_of(chat: dict) -> bytes:
    return json.dumps({"model": "m", "max_tokens": 16, **chat}, ensure_ascii=False).encode()


@dataclass
class Side:
    """One side of a comparison: a server, a route, and the requests in that route's protocol."""

    server: Server
    bodies: Sequence[bytes]
    path: str = RENDER


def by_turns(sides: Sequence[Side], clients: int = 1) -> list[Tally]:
    """Each side gets each of its requests once, in up to 24 rounds. Rendered ids must be equal."""
    count = len(sides[0].bodies)
    tallies = [Tally() for _ in sides]
    order = list(zip(sides, tallies, strict=True))
    size = max(count // 24, clients * 4 - 3)
    for at in range(0, count, size):
        ids = set()
        # The side that goes first finds colder CPU caches, so the order changes with each round.
        order.reverse()
        for side, tally in order:
            tally.cpu -= side.server.cpu_seconds()
            answers = side.server.ask(side.bodies[at : at + size], clients, side.path)
            tally.cpu += side.server.cpu_seconds()
            tally.latencies += [latency for latency, _ in answers]
            if side.path == RENDER:
                ids.add(tuple(_ids_in(answer) for _, answer in answers))
        if len(ids) > 1:
            raise RuntimeError(f"The servers' ids differ in the requests from {at} on.")
    return tallies


def median_run(runs: Sequence[list[Tally]]) -> list[Tally]:
    """The run whose first two sides have the median ratio."""
    return sorted(runs, key=lambda tallies: tallies[0].cpu / tallies[1].cpu)[len(runs) // 2]


def _ids_in(answer: bytes) -> bytes:
    start = answer.index(b'"token_ids":[')
    return answer[start : answer.index(b"]", start)]
