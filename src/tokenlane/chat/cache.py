"""A cache bounded in bytes, with no lock, so it is safe under threads and across a fork.

Entries go into the young generation. When that holds half the bytes it becomes the old one, and
what was old is forgotten. Reading an old entry makes it young again. A race can lose an entry or
a count, never give a wrong value.
"""

from collections.abc import Hashable, Iterable
from operator import methodcaller
from typing import Any

# What an entry costs besides its key and value: a dict's slot, and the objects' headers.
_ENTRY_BYTES = 200
_size_of = methodcaller("__sizeof__")


class Cache:
    """Keys are strings, bytes or tuples of those. A value tells its size by `__sizeof__`."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._young: dict[Hashable, Any] = {}
        self._old: dict[Hashable, Any] = {}
        self._young_bytes = self._old_bytes = 0

    @property
    def bytes(self) -> int:
        return self._young_bytes + self._old_bytes

    def get(self, key: Hashable) -> Any:
        value = self._young.get(key)
        if value is None and (value := self._old.pop(key, None)) is not None:
            self._old_bytes -= _cost(key, value)
            self.put(key, value)
        return value

    def get_young(self, keys: Iterable[Hashable]) -> list[Any]:
        """Many look-ups at C speed. Where one gives None, `get` may still find the key."""
        return list(map(self._young.get, keys))

    def put(self, key: Hashable, value: object) -> None:
        cost = _cost(key, value)
        half = self.max_bytes // 2
        if cost > half:
            return
        if self._young_bytes + cost > half:
            self._old = self._young
            self._old_bytes = self._young_bytes
            self._young = {}
            self._young_bytes = 0
        self._young[key] = value
        self._young_bytes += cost


def _cost(key: Hashable, value: object) -> int:
    key_bytes = sum(map(_size_of, key)) if type(key) is tuple else key.__sizeof__()
    return key_bytes + value.__sizeof__() + _ENTRY_BYTES
