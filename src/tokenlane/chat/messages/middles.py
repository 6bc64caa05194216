"""The middle of a long conversation, which is sampled only where the template may lose some of it.

A long conversation has a new shape on every turn, and its two ends seldom do. So the template is
tried once on each of the middles below, and after that only the ends need a look.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise, repeat
from operator import contains, itemgetter

from tokenlane.chat.messages.normalise import normalise
from tokenlane.chat.templates.probe import Message, Traits
from tokenlane.errors import InvalidInput

# A conversation of up to this many messages has no middle.
_SHORT = 8
# The end of a longer one has at least this many messages.
_END = 4
# The conversations below have one of these letters for each message.
_LETTERS: dict[str, Message] = {
    "s": {"role": "system"},
    "d": {"role": "developer"},
    "u": {"role": "user"},
    "n": {"role": "narrator"},
    "a": {"role": "assistant"},
    "e": {"role": "assistant", "content": ""},
    "r": {"role": "assistant", "reasoning": "?"},
    # This one has two text parts.
    "p": {"role": "assistant"},
    # These make calls: one, one beside text, one beside reasoning and text, and two.
    "c": {"role": "assistant", "content": ""},
    "C": {"role": "assistant"},
    "R": {"role": "assistant", "reasoning": "?"},
    "2": {"role": "assistant", "content": ""},
    # These are results: of the oldest call that has none, and of no known call.
    "t": {"role": "tool"},
    "x": {"role": "tool", "tool_call_id": "unknown"},
}
_CALL_COUNTS = {"c": 1, "C": 1, "R": 1, "2": 2}
_MIDDLES = (
    *("au", "u", "aau", "su", "sau", "assu", "du", "nu", "ru", "pu", "eu"),
    *("ct", "Ct", "Rt", "act", "ctu", "cts", "ctCt", "2tt", "cctt", "cu", "cx", "x", "ax"),
)
# A template that keeps only the latest messages shows it on this conversation.
_LONG = "su" + "au" * 40

# A message's role, and whether it has content and calls.
_Kind = tuple[str, bool, bool]


def without_middle(messages: list[Message]) -> list[Message]:
    """Both cuts are just before an assistant's message, so that the two ends fit together."""
    if len(messages) <= _SHORT:
        return messages
    stop = len(messages) - _END
    while stop and messages[stop]["role"] != "assistant":
        stop -= 1
    # The first reply stays, since many templates treat the first turn apart.
    has_reply = False
    for start in range(stop):
        if messages[start]["role"] == "assistant":
            if has_reply:
                return messages[:start] + messages[stop:]
            has_reply = True
    return messages


class Middles:
    def __init__(self, traits: Traits, find_lost: Callable[[list[Message]], set[int]]) -> None:
        """`find_lost` gives the indices of the messages that the template leaves a text out of."""
        safe: set[tuple[_Kind, _Kind]] = set()
        losses = []
        # Each middle comes twice, since a template may write only the first or the last of a kind.
        for letters in (_LONG, *(f"uau{middle}au{middle}au" for middle in _MIDDLES)):
            try:
                messages = normalise(spelled(letters), traits)
            except InvalidInput:
                continue
            kinds = list(_kinds(messages))
            if lost := find_lost(messages):
                losses.append((set(pairwise(kinds)), {kinds[index] for index in lost}))
            else:
                safe.update(pairwise(kinds))
        # A loss is put down to the neighbours that no whole conversation had, if there are any.
        self._risky_neighbours: set[tuple[_Kind, _Kind]] = set()
        self._risky_kinds: set[_Kind] = set()
        for neighbours, lost_kinds in losses:
            if neighbours <= safe:
                self._risky_kinds |= lost_kinds
            else:
                self._risky_neighbours |= neighbours - safe

    def may_lose(self, messages: list[Message]) -> bool:
        if not (self._risky_kinds or self._risky_neighbours):
            return False
        kinds = list(_kinds(messages))
        if self._risky_kinds.intersection(kinds):
            return True
        return not self._risky_neighbours.isdisjoint(pairwise(kinds))


def _kinds(messages: list[Message]) -> Iterator[_Kind]:
    """Long conversations come here, so it runs no loop in Python."""
    roles = map(itemgetter("role"), messages)
    have_content = map(bool, map(itemgetter("content"), messages))
    have_calls = map(contains, messages, repeat("tool_calls"))
    return zip(roles, have_content, have_calls, strict=True)


def spelled(letters: str, text: str = "?", arguments: Message | None = None) -> list[Message]:
    """A conversation in which each message says this text, and each call has these arguments."""
    messages = []
    waiting: list[str] = []
    for index, letter in enumerate(letters):
        message: Message = {"content": text} | _LETTERS[letter]
        if letter == "p":
            message["content"] = [{"type": "text", "text": text} for _ in range(2)]
        elif letter in _CALL_COUNTS:
            ids = [f"{index}-{number}" for number in range(_CALL_COUNTS[letter])]
            function = {"name": "f", "arguments": arguments}
            message["tool_calls"] = [{"id": id_, "function": dict(function)} for id_ in ids]
            waiting += ids
        elif letter == "t":
            message["tool_call_id"] = waiting.pop(0)
        messages.append(message)
    return messages
