"""Making a conversation fit a number of tokens."""

from collections.abc import Callable
from typing import TypeVar

from tokenlane.chat.messages.normalise import count_instructions
from tokenlane.chat.templates.probe import Message
from tokenlane.errors import ContextExceeded, TooMuchHistory

T = TypeVar("T")


class TooLong(Exception):
    """`size` reads as in "the prompt has 9000 tokens"."""

    def __init__(self, count: int, size: str) -> None:
        self.count = count
        self.size = size

    def explain(self, limit: int, may_drop: bool) -> ContextExceeded:
        problem = f"The prompt has {self.size} but the limit is {limit}."
        if may_drop:
            problem += " That is with every turn dropped but the system prompt and the last."
            error = ContextExceeded(problem, "Shorten those.", option=None, param="messages")
        else:
            advice = 'Shorten it, or pass overflow="drop_oldest".'
            error = ContextExceeded(problem, advice, option="overflow", param="messages")
        error.count = self.count
        return error


def drop_oldest(messages: list[Message], build: Callable[[range], T], keeps_few: bool) -> T:
    """Drop as few turns as will do, for a conversation that does not fit whole.

    `build` is given the indices to leave out, and raises if the rest is still too much. With
    `keeps_few` the search begins at the newest turns, and so never builds much more than fits.
    """
    first = count_instructions(messages)
    starts = [index for index in _turn_starts(messages) if index > first]
    if keeps_few or not starts:
        starts.insert(0, first)  # The whole conversation may fit after all.
    best = build(range(first, starts[-1]))
    low = 0
    high = len(starts) - 1
    while low < high:
        middle = (low + high) // 2
        if keeps_few:
            middle = max(middle, high - (len(starts) - high))
        try:
            best = build(range(first, starts[middle]))
            high = middle
        except (TooLong, TooMuchHistory):
            low = middle + 1
    return best


def _turn_starts(messages: list[Message]) -> list[int]:
    """User messages, except those that stand between a tool call and one of its results."""
    starts: list[int] = []
    callers: dict[object, int] = {}
    last_caller = 0
    for index, message in enumerate(messages):
        if message["role"] == "user":
            starts.append(index)
        elif message["role"] == "tool":
            caller = callers.get(message.get("tool_call_id"), last_caller or index)
            while starts and starts[-1] > caller:
                starts.pop()
        for call in message.get("tool_calls", ()):
            callers[call.get("id")] = last_caller = index
    return starts
