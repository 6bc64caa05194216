"""A cache bounded in bytes, with no lock, so it is safe under threads and across a fork.

Entries go into the young generation. When that holds half the bytes it becomes the old one, and
what was old is forgotten. Reading an old entry makes it young again. A race can lose an entry or
a count, never give a wrong value.
"""

from collections.abc import Hashable, Sequence
from typing import Any

# A dict slot, the tuples around a value and the headers of its parts.
_ENTRY_BYTES = 320


class Cache:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._young: dict[Hashable, tuple[Any, int]] = {}
        self._old: dict[Hashable, tuple[Any, int]] = {}
        self._young_bytes = self._old_bytes = 0

    @property
    def bytes(self) -> int:
        return self._young_bytes + self._old_bytes

    def get(self, key: Hashable) -> Any:
        if entry := self._young.get(key):
            return entry[0]
        if entry := self._old.pop(key, None):
            self._old_bytes -= entry[1] + _ENTRY_BYTES
            self.put(key, *entry)
            return entry[0]
        return None

    def get_all(self, keys: Sequence[Hashable]) -> list[Any]:
        """What `get` gives for each key."""
        entries = zip(keys, map(self._young.get, keys), strict=True)
        return [entry[0] if entry else self.get(key) for key, entry in entries]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        cost = size + _ENTRY_BYTES
        if cost > self.max_bytes // 2:
            return
        if self._young_bytes + cost > self.max_bytes // 2:
            self._old, self._old_bytes = self._young, self._young_bytes
            self._young, self._young_bytes = {}, 0
        self._young[key] = (value, size)
        self._young_bytes += cost
