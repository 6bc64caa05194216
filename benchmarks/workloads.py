"""Chats for benchmarks, as the bodies of chat requests, in the order a server would get them."""

import json
from collections.abc import Iterator
from typing import Any

from benchmarks.harness import data, real_text

Chat = dict[str, Any]


def short_chats(count: int) -> list[Chat]:
    """One system prompt, and a different question of 200 characters each time."""
    text, system = real_text(), {"role": "system", "content": "You are a helpful assistant."}
    step = (len(text) - 200) // count
    return [
        {"messages": [system, {"role": "user", "content": text[at : at + 200]}]}
        for at in range(0, step * count, step)
    ]


def agent_turns() -> list[Chat]:
    """tau-bench's airline conversations, each up to every point where the model speaks."""
    path = data("chat", "tau-bench-airline.jsonl")
    chats = map(json.loads, path.read_text().split("\n")[:-1]) if path else ()
    return [
        {"messages": chat["messages"][:end], "tools": chat["tools"]}
        for chat in chats
        for end, message in enumerate(chat["messages"])
        if message["role"] == "assistant"
    ]


def growing_chat(first: int, last: int, chars_a_turn: int) -> Iterator[Chat]:
    """One conversation at each length from `first` to `last` turns. No message comes twice."""
    text, half = real_text(), chars_a_turn // 2
    messages = []
    for index in range(2 * last - 1):
        at = index * half % (len(text) - half)
        role = "assistant" if index % 2 else "user"
        messages.append({"role": role, "content": f"{index}. {text[at : at + half]}"})
    for turns in range(first, last + 1):
        yield {"messages": messages[: 2 * turns - 1]}
