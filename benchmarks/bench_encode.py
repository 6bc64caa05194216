"""Encoding 32 KB of unseen text, importing, and the memory that threads add."""

import statistics
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.harness import Row, in_env, median_ms_by_turns, real_text
from tokenlane import Tokenizer

SIZE = 32_000


def by_turns(calls: dict[str, Callable[[str], list[int]]]) -> dict[str, float]:
    text = real_text()
    pieces = (text[at : at + SIZE] for at in range(0, len(text) - SIZE, SIZE))
    return median_ms_by_turns(calls, pieces)


def against_bare_backend(model: str) -> dict[str, float]:
    tok, file = Tokenizer.load(model), str(Path(model, "tokenizer.json"))
    if tok.backend == "fastokens":
        import fastokens

        bare = fastokens.Tokenizer.from_file(file)
    else:
        import tokenizers

        bare = tokenizers.Tokenizer.from_file(file)
        bare = bare.compile() if tok.backend == "tokenizers-1" else bare
    calls = {"ours": tok.encode, "bare": lambda text: bare.encode(text).ids}
    return by_turns(calls) | {"backend": tok.backend}


def with_transformers(model: str) -> float:
    from transformers import AutoTokenizer

    return by_turns({"theirs": AutoTokenizer.from_pretrained(model).encode})["theirs"]


def import_ms(*statements: str) -> list[float]:
    """The median of seven new processes for each statement, which take turns."""

    def seconds(statement: str) -> float:
        code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
        return float(subprocess.check_output([sys.executable, "-c", code]))

    runs = [list(map(seconds, statements)) for _ in range(7)]
    return [1e3 * statistics.median(times) for times in zip(*runs, strict=True)]


def thread_memory(model: str) -> tuple[float, float]:
    """MiB that eight threads add to a tokenizer in use, and MiB that loading it took."""
    process, text, together = psutil.Process(), real_text()[:2000], threading.Barrier(8)
    empty = process.memory_info().rss
    tok = Tokenizer.load(model)
    tok.encode(text)
    loaded = process.memory_info().rss

    def work(_: int) -> None:
        together.wait()
        for _ in range(200):
            tok.encode(text)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
        return (process.memory_info().rss - loaded) / 2**20, (loaded - empty) / 2**20


def run(model: Path) -> Iterator[Row]:
    theirs = in_env("beside", with_transformers, model)
    for env in ("light", "beside"):
        times = in_env(env, against_bare_backend, model)
        work = f"Encode 32 KB on {times['backend']}"
        yield Row(work, times["ours"], "transformers", theirs, "ms")
        yield Row(work, times["ours"], "the bare backend", times["bare"], "ms")
        added, one = in_env(env, thread_memory, model)
        work = f"Memory that 8 threads add on {times['backend']}"
        yield Row(work, added, "one loaded tokenizer", one, "MiB")
    statements = ("import tokenlane", "from tokenlane import Tokenizer, Renderer")
    peer = "from transformers import AutoTokenizer"
    theirs, *times = in_env("beside", import_ms, peer, *statements)
    for statement, ours in zip(statements, times, strict=True):
        yield Row(f"`{statement}`", ours, "importing `AutoTokenizer`", theirs, "ms")
