"""A cache bounded in bytes, which threads share and which stays usable after a fork.

Each turn of a conversation repeats the earlier ones. Three kinds of entry spare that work: what a
message's JSON reads as, what `tojson` writes for a value, and the ids of a segment of text.

It forgets what was used longest ago, with one exception. When more chats take turns than fit, that
rule alone would forget each just before its next turn, and every look-up would miss. So a key that
was forgotten does not get back in at once. It leaves a placeholder in the order of use, and gets in
the next time only if some entry is still older than that. The chats that fit then stay, and only
the others cost more. This is the idea of the LIRS policy.

Writers take turns, so the bound always holds. Readers take no lock, and only change the order.
"""

import os
import secrets
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress, count, repeat
from operator import not_
from typing import Any, TypeVar

# An entry's slots in the two dicts, and the headers that `__sizeof__` leaves out.
_ENTRY_BYTES = 300
_PLACEHOLDER_BYTES = 200
# For each so many bytes of the cache, the hash of one forgotten key is remembered.
_BYTES_A_HASH = 2048

Key = tuple[Hashable, ...]
T = TypeVar("T")


class Cache:
    """A key is a tuple. A value is true, and tells its size by `__sizeof__`."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.bytes = 0
        # The oldest comes first. A placeholder has a key's hash for its key, and None for a value.
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()
        # What each entry was charged. It cannot be measured again, because a string's size grows
        # when a library reads it as UTF-8.
        self._costs: dict[Hashable, int] = {}
        # Each process has its own lock, since a fork can come while another thread writes.
        self._locks: dict[int, threading.Lock] = {}
        # The hashes of forgotten keys, in two generations.
        self._forgotten: set[int] = set()
        self._long_forgotten: set[int] = set()

    def get(self, key: Key) -> Any:
        value = self._entries.get(key)
        if value is not None:
            try:  # noqa: SIM105 - `suppress` would cost more than the look-up
                self._entries.move_to_end(key)
            except KeyError:
                pass  # Another thread has just dropped it.
        return value

    def get_many(self, keys: Sequence[Key]) -> list[Any]:
        """As `get` for each key, with no loop in Python."""
        values = list(map(self._entries.get, keys))
        try:  # noqa: SIM105 - as above
            deque(map(self._entries.move_to_end, compress(keys, values)), maxlen=0)
        except KeyError:
            pass
        return values

    def put(self, key: Key, value: object) -> None:
        cost = _cost(key, value)
        if cost > self.max_bytes // 2:
            return
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if key in self._costs:
                return
            if self.bytes + cost <= self.max_bytes or self._make_room(hash(key), cost):
                self._add(key, value, cost)

    def _make_room(self, trace: int, cost: int) -> bool:
        """Drop old entries for a key of this hash, unless it has to wait."""
        if trace in self._forgotten or trace in self._long_forgotten:
            self._drop_oldest_placeholders()
            if trace not in self._entries:
                self._remember(trace)
                self._shrink_by(_PLACEHOLDER_BYTES)
                self._add(trace, None, _PLACEHOLDER_BYTES)
                return False
        self._shrink_by(cost)
        return True

    def _add(self, key: Hashable, value: object, cost: int) -> None:
        self._costs[key] = cost
        self.bytes += cost
        self._entries[key] = value

    def _shrink_by(self, cost: int) -> None:
        while self._entries and self.bytes + cost > self.max_bytes:
            key, value = self._entries.popitem(last=False)
            self.bytes -= self._costs.pop(key)
            if value is not None:
                self._remember(hash(key))

    def _drop_oldest_placeholders(self) -> None:
        # A reader can change the order between `iter` and `next`, which raises this.
        with suppress(RuntimeError):
            while type(oldest := next(iter(self._entries), None)) is int:
                del self._entries[oldest]
                self.bytes -= self._costs.pop(oldest)

    def _remember(self, trace: int) -> None:
        if len(self._forgotten) > self.max_bytes // _BYTES_A_HASH:
            self._long_forgotten = self._forgotten
            self._forgotten = set()
        self._forgotten.add(trace)


class SaltedCache:
    """One caller's view of a cache. Views with different salts share no entry."""

    __slots__ = ("_cache", "_suffix")

    def __init__(self, cache: Cache, salt: str | None = None) -> None:
        self._cache = cache
        # No kind has a colon in it.
        self._suffix = "" if salt is None else f":{salt}"

    def one(self, kind: str, key: Hashable, make: Callable[[], T]) -> T:
        """The entry of this kind for a key. If there is none, it is made and kept."""
        salted = (kind + self._suffix, key)
        value: T | None = self._cache.get(salted)
        if value is None:
            value = make()
            self._cache.put(salted, value)
        return value

    def each(self, kind: str, keys: Sequence[Hashable], make: Callable[[int], T]) -> list[T]:
        """As `one` for each key. `make` is given the index of a key that has no entry."""
        values = self._cache.get_many(list(zip(repeat(kind + self._suffix), keys)))
        # In a long chat few are missing, so this loops only over those.
        for index in list(compress(count(), map(not_, values))):
            values[index] = self.one(kind, keys[index], partial(make, index))
        return values


def new_kind() -> str:
    """A kind of entry that only its owner knows, and that does not keep the owner alive."""
    return secrets.token_hex(8)


def _cost(key: Key, value: object) -> int:
    return _deep_size(key) + value.__sizeof__() + _ENTRY_BYTES


def _deep_size(key: Hashable) -> int:
    return key.__sizeof__() + (sum(map(_deep_size, key)) if type(key) is tuple else 0)


NO_CACHE = SaltedCache(Cache(0))
