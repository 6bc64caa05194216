"""The next turn of a long conversation in the library, and how time and memory grow."""

import statistics
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.harness import Row, data, in_env, median_seconds, real_text
from benchmarks.workloads import Chat, short_chats
from tokenlane import Renderer, Tokenizer

# About 1,200 tokens of English.
TURN = 4800


def growing_chat(first: int, last: int, chars_a_turn: int) -> Iterator[Chat]:
    """One conversation at each length from `first` to `last` turns. No message comes twice."""
    text = real_text()
    half = chars_a_turn // 2
    messages = []
    for index in range(2 * last - 1):
        at = index * half % (len(text) - half)
        role = "assistant" if index % 2 else "user"
        messages.append({"role": role, "content": f"{index}. {text[at : at + half]}"})
    for turns in range(first, last + 1):
        yield {"messages": messages[: 2 * turns - 1]}


def next_turn(model: str, backend: str, turns: int) -> dict[str, float]:
    renderer = Renderer(Tokenizer.load(model, backend=backend))
    first, *chats, last = growing_chat(turns - 6, turns + 6, TURN)
    renderer.render(**first)
    seconds = median_seconds(lambda chat: renderer.render(**chat).ids, chats)
    tracemalloc.start()
    count = len(renderer.render(**last).ids)
    peak = tracemalloc.get_traced_memory()[1] / 2**20
    return {"ms": 1e3 * seconds, "MiB": peak, "ids": count, "on": renderer.tokenizer.backend}


def with_transformers(model: str) -> float:
    from transformers import AutoTokenizer

    apply = AutoTokenizer.from_pretrained(model).apply_chat_template
    chats = growing_chat(98, 102, TURN)
    return 1e3 * median_seconds(lambda c: apply(c["messages"], add_generation_prompt=True), chats)


def resident_mib(model: str) -> list[float]:
    """After 100,000 distinct requests, which fill the cache, and after 100,000 more."""
    renderer, chats, sizes = Renderer(Tokenizer.load(model)), short_chats(1000, 0), []
    for number in range(200_000):
        system, user = chats[number % 1000]["messages"]
        renderer.render([system, user | {"content": f"{number} {user['content']}"}])
        if number % 100_000 == 99_999:
            sizes.append(psutil.Process().memory_info().rss / 2**20)
    return sizes


def many_messages(model: str, template: str) -> list[float]:
    """Milliseconds at 240 turns and at 960, timed by turns because the machine's speed varies."""
    renderer = Renderer(Tokenizer.load(model), chat_template=Path(template).read_text())

    def seconds(chat: Chat) -> float:
        return median_seconds(lambda each: renderer.render(**each), [chat])

    pairs = zip(growing_chat(240, 260, 80), growing_chat(960, 980, 80), strict=True)
    rounds = [[seconds(chat) for chat in pair] for pair in pairs]
    return [1e3 * statistics.median(side) for side in zip(*rounds, strict=True)]


def run(model: Path) -> Iterator[Row]:
    theirs = in_env("beside", with_transformers, model)
    for env, backend in (("beside", "tokenizers"), ("beside", "auto"), ("light", "auto")):
        ours = in_env(env, next_turn, model, backend, 100)
        work = f"Next turn of 100 on {ours['on']}, {ours['ids']:,} ids"
        yield Row(work, ours["ms"], "`apply_chat_template`", theirs, "ms")
    larger = in_env("light", next_turn, model, "auto", 1000)
    for unit in ("ms", "MiB"):
        yield Row("Next turn of 1,000", larger[unit], "of 100", ours[unit], unit)
    # As it is written, this template searches the history again for each message.
    if template := data("templates", "google-gemma-4-31B-it.jinja"):
        few, many = in_env("light", many_messages, model, template)
        yield Row("Gemma 4's template, 960 short turns", many, "240 turns", few, "ms")
    early, late = in_env("light", resident_mib, model)
    yield Row("Memory after 200,000 requests", late, "after 100,000", early, "MiB")
