"""The memory and the speed of `tokenlane encode --input`, for each format of a data set."""

import csv
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench_pool import texts
from benchmarks.harness import Row, in_env

RECORDS = 10_000
# Each job has an input, an output and its flags.
JOBS = [
    ("chats.jsonl.gz", "out.parquet", ["--labels"]),
    ("texts.json", "out.jsonl", []),
    ("texts.csv", "out.jsonl", []),
    ("texts.parquet", "out.jsonl", []),
]


def run(model: Path) -> Iterator[Row]:
    for source, target, flags in JOBS:
        peaks = []
        for count in (RECORDS, 10 * RECORDS):
            with tempfile.TemporaryDirectory() as folder:
                # A child's peak counts its parent's memory, so another process makes the input.
                in_env("light", write, Path(folder, source), count)
                files = ["--input", Path(folder, source), "--output", Path(folder, target)]
                peak, seconds = measure(["encode", model, *files, *flags])
            peaks.append(peak)
        work = f"Peak memory, `{source}` to `{target}`, in {seconds:.0f} s"
        yield Row(work, peaks[1], "a tenth of the input", peaks[0], "MiB")


def write(path: str, count: int) -> None:
    """Records of 2 KB, no two alike. The Parquet file is one row group, which is the worst case."""
    samples = texts(count)
    if path.endswith(".gz"):
        with gzip.open(path, "wt", compresslevel=1) as file:
            for text in samples:
                question = {"role": "user", "content": text[:1000]}
                answer = {"role": "assistant", "content": text[1000:]}
                print(json.dumps({"messages": [question, answer]}), file=file)
    elif path.endswith(".json"):
        Path(path).write_text(json.dumps([{"text": text} for text in samples]))
    elif path.endswith(".csv"):
        with open(path, "w", newline="") as file:
            csv.writer(file).writerows([text] for text in ["text", *samples])
    else:
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({"text": samples}), path)


def measure(arguments: list[object]) -> tuple[float, float]:
    """The command's peak resident MiB, as Linux counts it, and its seconds."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "tokenlane", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed.")
    return usage.ru_maxrss / 1024, time.perf_counter() - start
