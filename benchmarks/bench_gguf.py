"""Loading a GGUF file up to its first ids, against the `gguf` package only opening it."""

import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from benchmarks.harness import Row, in_env

RUNS = 3


def run(model: Path) -> Iterable[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.gguf")
        size = in_env("light", convert, model, path)
        theirs = _median("light", seconds_to_open, path)
        for env, line in (("light", "1.x"), ("beside", "0.2x")):
            work = f"Load a GGUF of {size:,} tokens and encode, tokenizers {line}"
            ours = _median(env, seconds_to_first_ids, path)
            yield Row(work, ours, "`gguf`, opening it", theirs, "s")


def _median(env, function, path: Path) -> float:
    """Each run has a process of its own, so nothing is warm."""
    return statistics.median(in_env(env, function, path) for _ in range(RUNS))


def convert(model: str, path: str) -> int:
    from tests.model.writers import convert_to_gguf
    from tokenlane import Tokenizer

    # The time does not depend on which split the file names.
    return Tokenizer.load(convert_to_gguf(Path(model), path, "qwen2")).vocab_size


def seconds_to_first_ids(path: str) -> float:
    from tokenlane import Tokenizer

    start = time.perf_counter()
    Tokenizer.load(path).encode("The first request.")
    return time.perf_counter() - start


def seconds_to_open(path: str) -> float:
    from gguf import GGUFReader

    start = time.perf_counter()
    GGUFReader(path)
    return time.perf_counter() - start
