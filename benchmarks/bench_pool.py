"""One tokenizer under many threads, short requests beside a huge one, and bulk work."""

import asyncio
import copy
import json
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

from benchmarks.harness import Row, in_env, real_text
from tests.serving import serve
from tokenlane import Tokenizer, TokenizerPool
from tokenlane.datasets.job import BulkJob, Files
from tokenlane.datasets.rows import BulkOptions

THREADS = 8
OPTIONS = [{}, {"max_length": 256}, {"add_special_tokens": False}, {"max_length": 1024}]
ARRIVALS_A_SECOND = 200
BULK_MB = 24


def run(model: Path) -> Iterator[Row]:
    ours, peers = shared(model), in_env("beside", workarounds, model)
    for peer, theirs in peers.items():
        work = f"A 2 KB text, {THREADS} threads, mixed options"
        yield Row(work, ours, f"transformers, {peer}", theirs, "µs")
    for kind in ("thread", "process"):
        worst, huge = beside_a_huge_prompt(model, kind)
        work = f"Worst short request at {ARRIVALS_A_SECOND} a second, {kind} pool"
        yield Row(work, worst, "the 4 MB prompt beside it", huge, "ms")
    tokenizer = Tokenizer.load(model)
    inline, far = (asyncio.run(one_call(tokenizer, kind)) for kind in ("thread", "process"))
    yield Row("One 2 KB call, thread pool", inline, "process pool", far, "µs")
    for size, name in ((2000, "2 KB"), (100, "100-byte")):
        for kind in ("thread", "process"):
            one, two = (bulk_rate(tokenizer, kind, workers, size) for workers in (1, 2))
            yield Row(f"Bulk, {name} lines, 2 {kind} workers", two, "1 worker", one, "MB/s")


def texts(count: int, size: int = 2000) -> list[str]:
    """No two are the same."""
    prose = " ".join(real_text().split())
    starts = (i * (size + 7) % (len(prose) - size) for i in range(count))
    return [f"{i} {prose[start : start + size]}" for i, start in enumerate(starts)]


def microseconds_a_text(encode, count: int) -> float:
    """A round to warm up, then the median of three."""
    work, rounds = list(zip(texts(4 * count), cycle(OPTIONS), strict=False)), []
    together = threading.Barrier(THREADS)

    def encode_all(share: list) -> None:
        together.wait()
        for text, options in share:
            encode(text, **options)

    with ThreadPoolExecutor(THREADS) as threads:
        for at in range(0, len(work), count):
            each = count // THREADS
            shares = [work[i : i + each] for i in range(at, at + count, each)]
            start = time.perf_counter()
            list(threads.map(encode_all, shares))
            rounds.append((time.perf_counter() - start) / count * 1e6)
    return statistics.median(rounds[1:])


def shared(model: Path) -> float:
    return microseconds_a_text(Tokenizer.load(model).encode, 4000)


def workarounds(model: str) -> dict[str, float]:
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    from transformers import AutoTokenizer

    host, lock, local = AutoTokenizer.from_pretrained(model), threading.Lock(), threading.local()

    def locked(text: str, **options) -> list[int]:
        with lock:
            return host.encode(text, truncation="max_length" in options, **options)

    def copied(text: str, **options) -> list[int]:
        if not hasattr(local, "host"):
            local.host = copy.deepcopy(host)
        return local.host.encode(text, truncation="max_length" in options, **options)

    return {
        "a lock": microseconds_a_text(locked, 240),
        "a copy per thread": microseconds_a_text(copied, 240),
    }


def beside_a_huge_prompt(model: Path, kind: str) -> tuple[float, float]:
    """The medians of three rounds, in milliseconds."""
    huge = json.dumps({"prompt": " ".join(texts(2000))}).encode()
    with serve(model, "--tokenizer-pool-type", kind) as server:
        rounds = [asyncio.run(one_round(server.base_url.port, huge)) for _ in range(4)][1:]
    worst, whole = (statistics.median(column) * 1e3 for column in zip(*rounds, strict=True))
    return worst, whole


async def one_round(port: int, huge: bytes, path: str = "/tokenize") -> tuple[float, float]:
    """A request's time counts from when it was due, so a stall cannot hide the ones behind it."""
    start = time.perf_counter()
    slow, shorts = asyncio.create_task(post(port, huge, start, path)), []
    for index in range(30 * ARRIVALS_A_SECOND):
        if slow.done():
            break
        due = start + index / ARRIVALS_A_SECOND
        await asyncio.sleep(due - time.perf_counter())
        shorts.append(asyncio.create_task(post(port, b'{"prompt": "Hello there"}', due)))
    return max(await asyncio.gather(*shorts)), await slow


async def post(port: int, body: bytes, due: float, path: str = "/tokenize") -> float:
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**24)
    head = b"POST %b HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
    writer.write(head % (path.encode(), len(body)) + body)
    async with asyncio.timeout(60):
        answer = await reader.read(2**16)
        while await reader.read(2**20):
            pass
    writer.close()
    assert answer.startswith(b"HTTP/1.1 200"), answer[:400]
    return time.perf_counter() - due


async def one_call(tokenizer: Tokenizer, kind: str) -> float:
    times = []
    async with TokenizerPool(tokenizer, kind=kind, size=1) as pool:
        for text in texts(300):
            start = time.perf_counter()
            await pool.encode(text)
            times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def bulk_rate(tokenizer: Tokenizer, kind: str, workers: int, size: int) -> float:
    """From the first block written to the last, so start-up is left out."""
    marks = []
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.txt"), Path(folder, "out.jsonl")
        count = min(BULK_MB * 10**6 // size, 60_000)
        source.write_text("\n".join(islice(cycle(texts(5000, size)), count)))

        def report(done) -> None:
            marks.append((time.perf_counter(), done.bytes_read))

        pool = TokenizerPool(tokenizer, kind=kind, size=workers)
        asyncio.run(BulkJob(Files([source], target), BulkOptions(), report, print).run(pool))
    (start, first), (end, last) = marks[workers - 1], marks[-1]
    return (last - first) / (end - start) / 1e6
