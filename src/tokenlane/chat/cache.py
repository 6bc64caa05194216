"""A cache bounded in bytes, with no lock, so it is safe under threads and across a fork.

It forgets what was used longest ago, with one exception. When more chats take turns than fit, that
rule alone would forget each just before its next turn, and every look-up would miss. So a key that
was forgotten does not get back in at once. It leaves a placeholder in the order of use, and gets in
the next time only if some entry is still older than that. The chats that fit then stay, and only
the others cost more. This is the idea of the LIRS policy.

A race can lose an entry or a count, and never gives a wrong value.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import compress
from operator import methodcaller
from typing import Any

# A slot of the ordered dict, and the headers that `__sizeof__` leaves out.
_ENTRY_BYTES = 250
# For each so many bytes of the cache, the hash of one forgotten key is remembered.
_BYTES_A_HASH = 2048
_size_of = methodcaller("__sizeof__")


class Cache:
    """Keys are strings, bytes or tuples. A value is true, and tells its size by `__sizeof__`."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.bytes = 0
        # The oldest comes first. A placeholder has a key's hash for its key, and None for a value.
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()
        # The hashes of forgotten keys, in two generations.
        self._forgotten: set[int] = set()
        self._long_forgotten: set[int] = set()

    def get(self, key: Hashable) -> Any:
        value = self._entries.get(key)
        if value is not None:
            try:  # noqa: SIM105 - `suppress` would cost more than the look-up
                self._entries.move_to_end(key)
            except KeyError:
                pass  # Another thread has just dropped it.
        return value

    def get_many(self, keys: Sequence[Hashable]) -> list[Any]:
        """As `get` for each key, with no loop in Python."""
        values = list(map(self._entries.get, keys))
        try:  # noqa: SIM105 - as above
            deque(map(self._entries.move_to_end, compress(keys, values)), maxlen=0)
        except KeyError:
            pass
        return values

    def put(self, key: Hashable, value: object) -> None:
        cost = _cost(key, value)
        if cost > self.max_bytes // 2:
            return
        if self.bytes + cost <= self.max_bytes or self._make_room(hash(key), cost):
            self._add(key, value, cost)

    def _make_room(self, trace: int, cost: int) -> bool:
        """Drop old entries for a key of this hash, unless it has to wait."""
        if trace in self._forgotten or trace in self._long_forgotten:
            self._drop_oldest_placeholders()
            if trace not in self._entries:
                self._remember(trace)
                self._shrink_by(_cost(trace, None))
                self._add(trace, None, _cost(trace, None))
                return False
        self._shrink_by(cost)
        return True

    def _add(self, key: Hashable, value: object, cost: int) -> None:
        if self._entries.setdefault(key, value) is value:
            self.bytes += cost

    def _shrink_by(self, cost: int) -> None:
        try:
            while self.bytes + cost > self.max_bytes:
                key, value = self._entries.popitem(last=False)
                self.bytes -= _cost(key, value)
                if value is not None:
                    self._remember(hash(key))
        except KeyError:
            self.bytes = 0  # It is empty, so a race has spoiled the count.

    def _drop_oldest_placeholders(self) -> None:
        # Another thread can change the entries meanwhile, which raises one of these.
        with suppress(KeyError, RuntimeError):
            while type(oldest := next(iter(self._entries), None)) is int:
                del self._entries[oldest]
                self.bytes -= _cost(oldest, None)

    def _remember(self, trace: int) -> None:
        if len(self._forgotten) > self.max_bytes // _BYTES_A_HASH:
            self._long_forgotten = self._forgotten
            self._forgotten = set()
        self._forgotten.add(trace)


def _cost(key: Hashable, value: object) -> int:
    key_bytes = sum(map(_size_of, key)) if type(key) is tuple else key.__sizeof__()
    return key_bytes + value.__sizeof__() + _ENTRY_BYTES
