"""Mistral Nemo's vocabulary as a tekken file, against the same one as a tokenizer.json."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench_encode import by_turns
from benchmarks.harness import Row, data, in_env
from tests.makers import mistral_file
from tokenlane import Tokenizer

RUNS = 5


def run(model: Path) -> Iterator[Row]:
    """The model is always Mistral Nemo. Without the test data there is nothing to compare."""
    converted = data("tokenizers", "mistral-nemo", "tokenizer.json")
    if converted is None:
        return
    files = [mistral_file("tekken"), converted]
    for env, line in (("light", "1.x"), ("beside", "0.2x")):
        rounds = [[in_env(env, seconds_to_first_ids, file) for file in files] for _ in range(RUNS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        work = f"Load a tekken file and encode, tokenizers {line}"
        yield Row(work, ours, "`tokenizer.json`", theirs, "s")
        times = in_env(env, encoding_times, *files)
        work = f"Encode 32 KB from a tekken file, tokenizers {line}"
        yield Row(work, times["tekken"], "`tokenizer.json`", times["json"], "ms")


def seconds_to_first_ids(path: str) -> float:
    start = time.perf_counter()
    Tokenizer.load(path).encode("The first request.")
    return time.perf_counter() - start


def encoding_times(tekken: str, converted: str) -> dict[str, float]:
    calls = {"tekken": Tokenizer.load(tekken).encode, "json": Tokenizer.load(converted).encode}
    return by_turns(calls)
