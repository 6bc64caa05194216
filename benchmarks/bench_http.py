"""The same requests over HTTP to `tokenlane serve` and to `vllm-rs render`, by turns."""

import asyncio
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks import workloads
from benchmarks.harness import ENVS, Row
from tokenlane import InvalidInput, Renderer, Tokenizer

CONTEXT = 262_144
# Well within the time after which a server closes an idle connection.
REUSE_SECONDS = 3
HEAD = (
    b"POST /v1/chat/completions/render HTTP/1.1\r\nHost: localhost\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n"
)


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
        """Of all its threads and children."""
        family = [self.process, *self.process.children(recursive=True)]
        return sum(time.clock_gettime((~member.pid << 3) | 2) for member in family)

    def ask(self, bodies: Sequence[bytes], clients: int) -> list[tuple[float, bytes]]:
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
                writer.write(HEAD % len(body) + body)
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                answer = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
                answers[index] = (time.perf_counter() - start, answer)
            self.idle.append((time.monotonic(), reader, writer))

        async def run_all() -> None:
            await asyncio.wait_for(asyncio.gather(*(client() for _ in range(clients))), 600)

        self.runner.run(run_all())
        return answers


@dataclass
class Tally:
    cpu: float = 0
    latencies: list[float] = field(default_factory=list)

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


def replay(servers: Sequence[Server], chats: list[workloads.Chat], clients: int) -> list[Tally]:
    """Each server gets each request once, in up to 24 rounds. Their ids must be equal."""
    bodies = [json.dumps({"model": "m", "max_tokens": 16, **chat}).encode() for chat in chats]
    tallies, size = [Tally() for _ in servers], max(len(bodies) // 24, clients * 4 - 3)
    for at in range(0, len(bodies), size):
        ids = []
        for server, tally in zip(servers, tallies, strict=True):
            tally.cpu -= server.cpu_seconds()
            answers = server.ask(bodies[at : at + size], clients)
            tally.cpu += server.cpu_seconds()
            tally.latencies += [latency for latency, _ in answers]
            ids.append([json.loads(answer)["token_ids"] for _, answer in answers])
        if any(other != ids[0] for other in ids):
            raise RuntimeError(f"The servers' ids differ in the requests from {at} on.")
    return tallies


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


def takes_tools(model: Path, chats: list[workloads.Chat]) -> bool:
    try:
        return bool(chats and Renderer(Tokenizer.load(model)).render(**chats[0]))
    except InvalidInput:
        return False


def run(model: Path) -> Iterator[Row]:
    short, agent = workloads.short_chats(6200), workloads.agent_turns()
    long = list(workloads.growing_chat(88, 152, 4500))
    works = [("Short chats", short[:200], short[200:], 2.0)]
    if takes_tools(model, agent):
        works.append(("Agent turns", [], agent, 1.0))
    works.append(("Next turn of a long chat", long[:1], long[1:], 0.75))
    for clients in (1, 32):
        with with_long_context(model) as folder, ExitStack() as stack:
            ours = [sys.executable, "-m", "tokenlane", "serve", folder]
            commands = [ours, [ENVS / "vllm-rs/vllm-rs", "render", folder]]
            commands += [[*ours, "--segment-cache-mib", 0]] * (clients == 1)
            servers = [stack.enter_context(started(*command)) for command in commands]
            for name, warm_up, chats, target in works:
                replay(servers, warm_up, 1)
                yield from rows(name, replay(servers, chats, clients), clients, target)
            ours_mib, theirs_mib = (s.process.memory_info().rss / 2**20 for s in servers[:2])
            work = f"Resident memory afterwards, {clients} at once"
            yield Row(work, ours_mib, "vllm-rs", theirs_mib, "MiB", at_most=1)


def rows(name: str, tallies: list[Tally], clients: int, target: float) -> Iterator[Row]:
    ours, theirs, *uncached = (1e3 * tally.cpu / len(tally.latencies) for tally in tallies)
    name = f"{name}, {clients} at once"
    yield Row(f"{name}: CPU a request", ours, "vllm-rs", theirs, "ms", at_most=target)
    for cpu in uncached:
        yield Row(f"{name}: CPU a request, cache off", cpu, "vllm-rs", theirs, "ms")
    for percent in (50, 99):
        ours, theirs = (tally.percentile(percent) for tally in tallies[:2])
        yield Row(f"{name}: p{percent} latency", ours, "vllm-rs", theirs, "ms")
