"""The same requests over HTTP to `tokenlane serve` and to `vllm-rs render`, by turns."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness import Row
from benchmarks.servers import (
    CONTEXT,
    RUNS,
    Server,
    Side,
    Tally,
    body_of,
    by_turns,
    median_run,
    started,
    tokenlane,
    vllm_rs,
    with_long_context,
)
from tests.engines.replay import ReplayEngine
from tokenlane import InvalidInput, Renderer, Tokenizer

# For each run, the chats that warm the servers up and those that count.
Work = Callable[[int], tuple[list[workloads.Chat], list[workloads.Chat]]]
CHAT = "/v1/chat/completions"


def run(model: Path) -> Iterator[Row]:
    has_tools = takes_tools(model)
    with with_long_context(model) as folder:
        yield from against_peer("Short chats, 1 at once", folder, short_chats, 1)
        yield from against_peer("Short chats, 32 at once", folder, short_chats, 32)
        if has_tools:
            yield from against_peer("Agent turns", folder, agent_turns, 1)
        yield from against_peer("Next turn of a long chat", folder, long_chats(1), 1)
        yield from against_peer("A long prompt never seen", folder, unseen_chats, 1)
        yield from many_long_chats(folder)
        yield from generating(folder, has_tools)


def short_chats(run: int) -> tuple[list[workloads.Chat], list[workloads.Chat]]:
    chats = workloads.short_chats(2600, run)
    return chats[:200], chats[200:]


def agent_turns(run: int) -> tuple[list[workloads.Chat], list[workloads.Chat]]:
    return [], workloads.agent_turns(run)


def long_chats(count: int) -> Work:
    """So many chats take turns. Together they take 32 turns or more, after one each."""

    def work(run: int) -> tuple[list[workloads.Chat], list[workloads.Chat]]:
        chats = workloads.long_chats(count, 1 + max(32 // count, 2), run)
        return chats[:count], chats[count:]

    return work


def unseen_chats(run: int) -> tuple[list[workloads.Chat], list[workloads.Chat]]:
    return [], workloads.long_chats(8, 1, RUNS + run)


@contextmanager
def both(folder: Path) -> Iterator[list[Server]]:
    with started(*tokenlane(folder)) as ours, started(*vllm_rs(folder)) as theirs:
        yield [ours, theirs]


def measure(servers: list[Server], work: Work, clients: int, runs: int = RUNS) -> list[Tally]:
    found = []
    for number in range(runs):
        for chats in work(number):
            bodies = list(map(body_of, chats))
            tallies = by_turns([Side(server, bodies) for server in servers], clients)
        found.append(tallies)
    return median_run(found)


def against_peer(name: str, folder: Path, work: Work, clients: int) -> Iterator[Row]:
    # Both servers are new, since vllm-rs gets slower at long prompts after other work.
    with both(folder) as servers:
        ours, theirs = measure(servers, work, clients)
    yield Row(f"{name}: CPU", ours.cpu_ms, "vllm-rs", theirs.cpu_ms, "ms")
    yield Row(f"{name}: p50 latency", ours.percentile(50), "vllm-rs", theirs.percentile(50), "ms")


def many_long_chats(folder: Path) -> Iterator[Row]:
    for count in (8, 32, 64, 128):
        with both(folder) as servers:
            ours, theirs = measure(servers, long_chats(count), 1, RUNS if count == 32 else 1)
            name = f"{count} long chats taking turns"
            yield Row(f"{name}: CPU", ours.cpu_ms, "vllm-rs", theirs.cpu_ms, "ms")
    with both(folder) as servers:
        measure(servers, long_chats(32), 1, runs=1)
        ours_mib, theirs_mib = (server.resident_mib() for server in servers)
        yield Row("Memory with 32 long chats", ours_mib, "vllm-rs", theirs_mib, "MiB")


def generating(folder: Path, has_tools: bool) -> Iterator[Row]:
    """The engine answers with one token. Each side has a server, and so a cache, of its own."""
    with ReplayEngine(Tokenizer.load(folder), CONTEXT) as engine:
        engine.says("")
        command = tokenlane(folder, "--engine", "vllm", "--engine-url", engine.url)
        with started(*command) as first, started(*command) as second:
            runs = []
            for number in range(RUNS):
                for chats in long_chats(1)(number):
                    bodies = list(map(body_of, chats))
                    tallies = by_turns([Side(first, bodies, CHAT), Side(second, bodies)])
                    engine.bodies.clear()
                runs.append(tallies)
            ours, rendered = median_run(runs)
            name = "Next turn of a long chat, generating: CPU"
            yield Row(name, ours.cpu_ms, "rendering it", rendered.cpu_ms, "ms")
            if has_tools:
                yield from protocols(engine, first, second)


def protocols(engine: ReplayEngine, first: Server, second: Server) -> Iterator[Row]:
    spellings = {"/v1/responses": workloads.as_responses, "/v1/messages": workloads.as_messages}
    for offset, (path, spelled) in enumerate(spellings.items()):
        runs = []
        for number in range(RUNS):
            chats = workloads.agent_turns(offset * RUNS + number)
            other = Side(first, [body_of(spelled(chat)) for chat in chats], path)
            runs.append(by_turns([other, Side(second, list(map(body_of, chats)), CHAT)]))
            engine.bodies.clear()
        ours, chat = median_run(runs)
        name = f"Agent turns through `{path}`: CPU"
        yield Row(name, ours.cpu_ms, "the chat route", chat.cpu_ms, "ms")


def takes_tools(model: Path) -> bool:
    chats = workloads.agent_turns(0)
    try:
        return bool(chats and Renderer(Tokenizer.load(model)).render(**chats[0]))
    except InvalidInput:
        return False
