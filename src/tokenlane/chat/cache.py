"""A cache bounded in bytes, which threads share and which stays usable after a fork.

Each turn of a conversation repeats the earlier ones. Three kinds of entry spare that work: what a
message's JSON reads as, what `tojson` writes for a value, and the ids of a segment of text.

It forgets what was used longest ago, with one exception. When more chats take turns than fit, that
rule alone would forget each just before its next turn, and every look-up would miss. So a key that
was forgotten does not get back in at once. It gets in the next time, and only if some entry has not
been used in between. The chats that fit then stay, and only the others cost more. This is the idea
of the LIRS policy.

Writers take turns, so the bound always holds. Readers take no lock, and only note the time of use.
"""

import os
import secrets
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import compress, count, repeat
from operator import attrgetter, not_
from typing import Any, TypeVar

from msgspec import Struct

# An entry with its slot in the dict, and the headers that `__sizeof__` leaves out.
_ENTRY_BYTES = 300
# For each so many bytes of the cache, the hash of one forgotten key is remembered.
_BYTES_A_HASH = 2048

Key = tuple[Hashable, ...]
T = TypeVar("T")


class _Entry(Struct, gc=False):
    key: Key
    value: Any
    # It cannot be measured again, because a string's size grows when a library reads it as UTF-8.
    cost: int
    last_use: int


class Cache:
    """A key is a tuple. A value is true, and tells its size by `__sizeof__`."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.bytes = 0
        self._entries: dict[Key, _Entry] = {}
        # Time is counted in calls.
        self._now = count(1).__next__
        # The entries as they were when they were last sorted, with the oldest at the end. To keep
        # them in order all the time would cost a reader more than its look-up does.
        self._by_age: list[_Entry] = []
        self._sorted_at = 0
        # Each process has its own lock, since a fork can come while another thread writes.
        self._locks: dict[int, threading.Lock] = {}
        # When each forgotten key was last wanted, by its hash. There are two generations.
        self._forgotten: dict[int, int] = {}
        self._long_forgotten: dict[int, int] = {}

    def get(self, key: Key) -> Any:
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.last_use = self._now()
        return entry.value

    def get_many(self, keys: Iterable[Key]) -> list[Any]:
        now = self._now()
        values: list[Any] = []
        for entry in map(self._entries.get, keys):
            if entry is None:
                values.append(None)
            else:
                entry.last_use = now
                values.append(entry.value)
        return values

    def put(self, key: Key, value: object) -> None:
        self.put_many({key: value})

    def put_many(self, values: Mapping[Key, object]) -> None:
        if not self.max_bytes:
            return
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            now = self._now()
            for key, value in values.items():
                cost = _deep_size(key) + value.__sizeof__() + _ENTRY_BYTES
                if cost > self.max_bytes // 2 or key in self._entries:
                    continue
                if self.bytes + cost <= self.max_bytes or self._make_room(hash(key), cost, now):
                    self._entries[key] = _Entry(key, value, cost, now)
                    self.bytes += cost

    def _make_room(self, trace: int, cost: int, now: int) -> bool:
        """Drop old entries for a key of this hash, unless it has to wait."""
        last_wanted = self._forgotten.get(trace) or self._long_forgotten.get(trace)
        if last_wanted and self._entries and last_wanted <= self._oldest().last_use:
            self._remember(trace, now)
            return False
        while self._entries and self.bytes + cost > self.max_bytes:
            entry = self._oldest()
            self._by_age.pop()
            del self._entries[entry.key]
            self.bytes -= entry.cost
            self._remember(hash(entry.key), entry.last_use)
        return True

    def _oldest(self) -> _Entry:
        """The entry that was used longest ago. It is left at the end of `_by_age`."""
        # Whatever has been used since the sort is newer than all that has not.
        while self._by_age and self._by_age[-1].last_use > self._sorted_at:
            self._by_age.pop()
        if not self._by_age:
            self._sorted_at = self._now()
            self._by_age = sorted(self._entries.values(), key=attrgetter("last_use"))
            self._by_age.reverse()
        return self._by_age[-1]

    def _remember(self, trace: int, last_wanted: int) -> None:
        if len(self._forgotten) > self.max_bytes // _BYTES_A_HASH:
            self._long_forgotten = self._forgotten
            self._forgotten = {}
        self._forgotten[trace] = last_wanted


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
        kind += self._suffix
        values = self._cache.get_many(zip(repeat(kind), keys))
        made: dict[Key, T] = {}
        # In a long chat few are missing, so this loops only over those.
        for index in list(compress(count(), map(not_, values))):
            salted = (kind, keys[index])
            values[index] = made[salted] = made.get(salted) or make(index)
        if made:
            self._cache.put_many(made)
        return values


def new_kind() -> str:
    """A kind of entry that only its owner knows, and that does not keep the owner alive."""
    return secrets.token_hex(8)


def _deep_size(key: Key) -> int:
    size = key.__sizeof__()
    for part in key:
        size += _deep_size(part) if type(part) is tuple else part.__sizeof__()
    return size


NO_CACHE = SaltedCache(Cache(0))
