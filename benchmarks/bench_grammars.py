"""Many strict tools, against the same request with tools that are not strict."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from benchmarks.harness import Row
from tests.generation.puppet import PUPPET, as_json, as_xml, many_tools
from tests.serving import serve

FORMATS = {"JSON": ("hermes", as_json), "XML": ("qwen_xml", as_xml)}


def run(model: Path) -> Iterable[Row]:
    for name, (reply_format, write) in FORMATS.items():
        for count in (50, 500):
            strict, free = (
                _costs(model, reply_format, write, count, is_strict) for is_strict in (True, False)
            )
            work = f"{count} strict tools in {name}"
            yield Row(f"{work}, first request", strict[0], "not strict", free[0], "ms")
            yield Row(f"{work}, later requests", strict[1], "not strict", free[1], "ms")
            yield Row(f"{work}, memory", strict[2], "not strict", free[2], "MB")


def _costs(
    model: Path, reply_format: str, write: Callable[[str, dict], str], count: int, is_strict: bool
) -> tuple[float, float, float]:
    """The strict side's engine follows our matcher, as `local` does. No other engine needs one."""
    tools = many_tools(count)
    for tool in tools:
        tool["function"]["strict"] = is_strict
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": tools,
        "truncate_prompt_tokens": 64,
        "cache_salt": write("tool_0", {"p0_1": 3}),
    }
    engine = f"{PUPPET}:{'Obedient' if is_strict else 'Puppet'}"
    with serve(model, "--reply-format", reply_format, "--engine", engine) as server:
        times = []
        for _ in range(6):
            start = time.perf_counter()
            server.post("/v1/chat/completions", json=body).raise_for_status()
            times.append(1e3 * (time.perf_counter() - start))
        memory = psutil.Process(server.process.pid).memory_info().rss
    return times[0], sorted(times[1:])[2], memory / 1e6
