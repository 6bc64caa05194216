"""A conversation's shape: its roles, parts and calls, without any of its words.

A template treats all conversations of one shape alike. So a sample of that shape, with a mark in
place of each text, shows which texts the template leaves out.
"""

import json
import re
from typing import Any, NamedTuple

from tokenlane.chat.templates.probe import REASONING_FIELDS, SIMPLE_TOOL, Message, Traits

# A mark is made of digits, which pass through `tojson`, `upper` and `trim`.
_MARK_START = "9081726354"
_MARK_DIGITS = 8
_MARK = re.compile(rf"{_MARK_START}(\d{{{_MARK_DIGITS}}})")
# This stands for a text that a template may leave out.
_REASONING = "Qthought"
_TOOL_NAME = SIMPLE_TOOL["function"]["name"]
# No template tells roles apart by more characters than these.
_LONGEST_ROLE = 64

# A message's role, content, calls' ids, result's id, and whether it has reasoning and a name.
# The content is None, whether its string has words, or each part's type. Each id is a number.
# These are plain tuples because every render makes some.
Shape = tuple[str, bool | tuple[str, ...] | None, tuple[int | None, ...], int | None, bool, bool]


def shapes_of(messages: list[Message]) -> tuple[Shape, ...]:
    numbers: dict[str, int] = {}
    shapes: list[Shape] = []
    for message in messages:
        role = message["role"][:_LONGEST_ROLE]
        content = message["content"]
        if type(content) is str:
            content = content != ""
        elif content is not None:
            content = tuple([part["type"] if part.get("text") != "" else "" for part in content])
        if len(message) == 2:
            shapes.append((role, content, (), None, False, False))
            continue
        calls = tuple([_number(call.get("id"), numbers) for call in message.get("tool_calls", ())])
        answered = _number(message.get("tool_call_id"), numbers)
        has_reasoning = bool(message.get("reasoning"))
        shapes.append((role, content, calls, answered, has_reasoning, "name" in message))
    return tuple(shapes)


def size_of(shapes: tuple[Shape, ...]) -> int:
    """How many messages, parts and calls there are."""
    size = len(shapes)
    for _, content, calls, *_ in shapes:
        size += len(calls) + (len(content) if isinstance(content, tuple) else 0)
    return size


def _number(call_id: str | None, numbers: dict[str, int]) -> int | None:
    return numbers.setdefault(call_id, len(numbers)) if call_id else None


class Place(NamedTuple):
    """Where a mark stands in a conversation."""

    message: int
    # It is "text" or "tool call".
    what: str


class Sample:
    """Messages of the given shapes, with a different mark for each text and each call."""

    def __init__(self, shapes: tuple[Shape, ...], traits: Traits) -> None:
        self._traits = traits
        self._places: list[Place] = []
        self.messages = [self._message(index, shape) for index, shape in enumerate(shapes)]

    def missing_from(self, text: str) -> set[Place]:
        found = set(map(int, _MARK.findall(text)))
        return {place for number, place in enumerate(self._places) if number not in found}

    def _message(self, index: int, shape: Shape) -> Message:
        role, content, calls, answered, has_reasoning, has_name = shape
        message: Message = {"role": role, "content": None}
        if content is True and calls and self._traits.text_as_reasoning:
            message["content"] = _REASONING
        elif isinstance(content, tuple):
            message["content"] = [self._part(index, kind) for kind in content]
        elif content is not None:
            message["content"] = self._mark(index, "text") if content else ""
        if calls:
            message["tool_calls"] = [self._call(index, number) for number in calls]
        if answered is not None:
            message["tool_call_id"] = _call_id(answered)
        if has_reasoning:
            message |= dict.fromkeys(REASONING_FIELDS, _REASONING)
        if has_name:
            message["name"] = _TOOL_NAME
        return message

    def _part(self, index: int, kind: str) -> Message:
        if kind == "image":
            return {"type": "image"}
        return {"type": "text", "text": self._mark(index, "text") if kind else ""}

    def _call(self, index: int, number: int | None) -> Message:
        arguments: Any = {"key": self._mark(index, "tool call")}
        if not self._traits.object_arguments:
            arguments = json.dumps(arguments)
        call = {"type": "function", "function": {"name": _TOOL_NAME, "arguments": arguments}}
        return call if number is None else call | {"id": _call_id(number)}

    def _mark(self, index: int, what: str) -> str:
        mark = f"{_MARK_START}{len(self._places):0{_MARK_DIGITS}}"
        self._places.append(Place(index, what))
        return mark


def _call_id(number: int) -> str:
    return f"q{number:08}"
