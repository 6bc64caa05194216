"""A shortcut: a large body whose history begins as an earlier one did is not read again.

The known messages are compared with the body, and cut out of it. A placeholder goes in their stead,
and if that turns up as the history's first item, they were indeed its start. They are then the same
objects as before, which the caches further down find without reading them.
"""

import re
import secrets
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Raw

# A body is known by this much of its start. A smaller one is read sooner than it is looked up.
KEY_BYTES = 64 * 1024
# Clients edit the last few messages, as Claude Code does to move its cache marks.
_UNSETTLED = 4
# The protocols' names for a history.
_FIELDS = ("messages", "input")
_separator_at = re.compile(rb"[ \t\r\n]*,[ \t\r\n]*").match


class _History(NamedTuple):
    field: str
    # Where the first message lies in the body, and what stands between two messages.
    start: int
    separator: bytes
    messages: list[bytes]
    size: int


class Histories:
    """Only the event loop's thread touches it."""

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._known: OrderedDict[int, _History] = OrderedDict()
        self._placeholder = b'"%b"' % secrets.token_hex().encode()

    def read(self, body: bytes, decode: Callable[[bytes], Any]) -> Any:
        """As `decode(body)`, except that the items of a history may be bytes in place of `Raw`."""
        if len(body) <= KEY_BYTES:
            return decode(body)
        key = hash(body[:KEY_BYTES])
        request = None
        if history := self._known.pop(key, None):
            self._room += history.size
            request = self._read_around(history, body, decode)
        if request is None:
            request = decode(body)
        # The time that a request takes must not tell anyone what was sent with a salt.
        if not getattr(request, "cache_salt", None) and (history := _history_of(request, body)):
            self._keep(key, history)
        return request

    def _read_around(self, history: _History, body: bytes, decode: Callable[[bytes], Any]) -> Any:
        """None if the body does not have that history."""
        known = history.separator.join(history.messages)
        if not body.startswith(known, history.start):
            return None
        before = body[: history.start]
        after = body[history.start + len(known) :]
        # An error is left for the whole body to raise, so that it names the right place.
        with suppress(ValueError):
            request = decode(before + self._placeholder + after)
            items: Any = getattr(request, history.field, None)
            if _is_history(items) and bytes(items[0]) == self._placeholder:
                items[:1] = history.messages
                return request
        return None

    def _keep(self, key: int, history: _History) -> None:
        self._known[key] = history
        self._room -= history.size
        while self._room < 0:
            _, oldest = self._known.popitem(last=False)
            self._room += oldest.size


def _is_history(items: Any) -> bool:
    return type(items) is list and bool(items) and type(items[-1]) is Raw


def _history_of(request: object, body: bytes) -> _History | None:
    """Its place and its separator are guesses, which are checked when it is used."""
    for field in _FIELDS:
        items: Any = getattr(request, field, None)
        if not _is_history(items) or len(items) <= _UNSETTLED:
            continue
        items[:] = map(bytes, items)
        start = body.find(items[0])
        if separator := _separator_at(body, start + len(items[0])):
            # Each message also takes a header and a slot.
            size = len(body) + 64 * len(items)
            return _History(field, start, separator[0], items[:-_UNSETTLED], size)
    return None
