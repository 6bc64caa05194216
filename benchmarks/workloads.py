"""Chats for benchmarks, as the bodies of chat requests, in the order a server would get them.

`run` is written into the text, so that a server has not seen one run's chats in another.
"""

import argparse
import inspect
import json
import random
from functools import cache
from typing import Any

from benchmarks.harness import data, real_text

Chat = dict[str, Any]
_MESSAGE_CHARS = 2250
# A long chat has from about 100,000 to 170,000 tokens of Qwen3's.
_FEWEST_TURNS = 92
_MOST_TURNS = 152


def short_chats(count: int, run: int) -> list[Chat]:
    """One system prompt, and a different question of 200 characters each time."""
    text = real_text()
    system = {"role": "system", "content": "You are a helpful assistant."}
    step = (len(text) - 200) // count
    return [
        {"messages": [system, {"role": "user", "content": f"{run}. {text[at : at + 195]}"}]}
        for at in range(0, step * count, step)
    ]


def agent_turns(run: int) -> list[Chat]:
    """tau-bench's airline conversations, each up to every point where the model speaks."""
    path = data("chat", "tau-bench-airline.jsonl")
    chats = list(map(json.loads, path.read_text().split("\n")[:-1])) if path else []
    for chat in chats:
        for message in chat["messages"]:
            if message["content"]:
                message["content"] += f" {run}"
    return [
        {"messages": chat["messages"][:end], "tools": chat["tools"]}
        for chat in chats
        for end, message in enumerate(chat["messages"])
        if message["role"] == "assistant"
    ]


def long_chats(count: int, turns: int, run: int) -> list[Chat]:
    """Chats that take turns, each growing by a question and an answer. No message comes twice.

    A third of the messages are source code, and one has an emoji.
    """
    chance = random.Random(run)
    histories = []
    for number in range(count):
        first = chance.randint(_FEWEST_TURNS, _MOST_TURNS - turns)
        messages = [_message(f"{run}.{number}", i, chance) for i in range(2 * (first + turns))]
        histories.append((messages, 2 * first + 1))
    return [
        {"messages": messages[: length + 2 * turn]}
        for turn in range(turns)
        for messages, length in histories
    ]


def as_responses(chat: Chat) -> Chat:
    items = []
    for message in chat["messages"]:
        if message["role"] == "tool":
            result = {"call_id": message["tool_call_id"], "output": message["content"]}
            items.append({"type": "function_call_output", **result})
        elif message["content"]:
            items.append({"role": message["role"], "content": message["content"]})
        for call in message.get("tool_calls") or ():
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    tools = [{"type": "function", **tool["function"]} for tool in chat["tools"]]
    return {"input": items, "tools": tools, "max_output_tokens": 16}


def as_messages(chat: Chat) -> Chat:
    system, *history = chat["messages"]
    messages = []
    for message in history:
        if message["role"] == "tool":
            result = {"tool_use_id": message["tool_call_id"], "content": message["content"]}
            messages.append({"role": "user", "content": [{"type": "tool_result", **result}]})
            continue
        blocks = [{"type": "text", "text": message["content"]}] if message["content"] else []
        for call in message.get("tool_calls") or ():
            function = call["function"]
            use = {"name": function["name"], "input": json.loads(function["arguments"])}
            blocks.append({"type": "tool_use", "id": call["id"], **use})
        messages.append({"role": message["role"], "content": blocks})
    functions = [dict(tool["function"]) for tool in chat["tools"]]
    tools = [{"input_schema": function.pop("parameters"), **function} for function in functions]
    return {"system": system["content"], "messages": messages, "tools": tools}


def _message(chat: str, index: int, chance: random.Random) -> dict[str, str]:
    text = _code() if index % 3 == 2 else _prose()
    start = chance.randrange(len(text) - _MESSAGE_CHARS)
    emoji = " 🦉" if index == 4 else ""
    content = f"{chat}.{index}{emoji} {text[start : start + _MESSAGE_CHARS]}."
    return {"role": "assistant" if index % 2 else "user", "content": content}


_prose = cache(real_text)


@cache
def _code() -> str:
    return "".join(map(inspect.getsource, (argparse, inspect, random)))
