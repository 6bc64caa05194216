"""What the benchmarks share: environments, timing and rows of results.

A benchmark is a module `bench_NAME.py` with a function `run(model: Path) -> Iterable[Row]`.
"""

import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
ENVS = ROOT / ".venvs"


@dataclass(frozen=True)
class Row:
    """Two measurements in one unit."""

    work: str
    ours: float
    peer: str
    theirs: float
    unit: str

    def markdown(self) -> str:
        ours, theirs = (f"{_figure(value)} {self.unit}" for value in (self.ours, self.theirs))
        ratio = self.ours / self.theirs
        shown = f"{ratio:.2f}x" if ratio >= 0.1 else f"1/{1 / ratio:,.0f}"
        return f"| {self.work} | {ours} | {self.peer} | {theirs} | {shown} |"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def in_env(env: str, function: Callable[..., Any], *args: Any) -> Any:
    """Call a module-level function in a new process of an environment. Values travel as JSON."""
    call = json.dumps([function.__module__, function.__name__, args], default=str)
    command = [ENVS / env / "bin/python", "-m", __name__, call]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=1800)
    return json.loads(done.stdout.splitlines()[-1])


def median_seconds(function: Callable[[Any], object], inputs: Iterable[Any]) -> float:
    """Each input is used once, so that no cache has seen it."""
    times = []
    for item in inputs:
        start = time.perf_counter()
        function(item)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def median_ms_by_turns(
    calls: dict[str, Callable[[Any], object]], inputs: Iterable[Any]
) -> dict[str, float]:
    """Every call gets every input once, and none is always first. The first input warms up."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    order = list(calls)
    for item in inputs:
        order.reverse()
        for name in order:
            start = time.perf_counter()
            calls[name](item)
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(values[1:]) for name, values in times.items()}


def data(*parts: str) -> Path | None:
    """A file of the public test data, if it is at hand."""
    root = os.environ.get("TOKENLANE_TEST_DATA")
    return Path(root, *parts) if root else None


def real_text() -> str:
    """English prose: a novel from the test data, or else Python's own manual."""
    if novel := data("text", "en-pride-and-prejudice.txt"):
        return novel.read_text()
    from pydoc_data.topics import topics

    return "\n".join(dict.fromkeys("\n".join(topics.values()).split("\n")))


if __name__ == "__main__":
    module, name, arguments = json.loads(sys.argv[1])
    print(json.dumps(getattr(importlib.import_module(module), name)(*arguments)))
