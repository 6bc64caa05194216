"""A prompt's ids, kept as the runs that the segment cache shares."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NoReturn

import msgspec

_encode = msgspec.json.Encoder().encode


class Run(msgspec.Struct, frozen=True, gc=False):
    """Consecutive ids, and the same as JSON with a comma before each, ready to be joined."""

    ids: Sequence[int]
    json: bytes
    count: int

    @classmethod
    def of(cls, ids: Sequence[int], compact: Sequence[int] = ()) -> "Run":
        """`compact` is a smaller copy of the ids, to keep in their place."""
        return cls(compact or ids, b"," + _encode(ids)[1:-1] if ids else b"", len(ids))

    def __sizeof__(self) -> int:
        return 8 * self.count + len(self.json)


_json_of = attrgetter("json")
_count_of = attrgetter("count")


class FrozenIds(list[int]):
    """A real list, so that every library takes it, which refuses to change."""

    __slots__ = ()

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("A prompt's ids cannot be changed. Change a copy: list(prompt.ids).")

    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __imul__ = _refuse

    def __iadd__(self, other: Iterable[int]) -> list[int]:  # type: ignore[override, misc]
        return [*self, *other]

    def __reduce__(self) -> tuple[object, ...]:
        return list, (list(self),)


def join_ids(runs: Sequence[Run]) -> FrozenIds:
    ids = FrozenIds()
    for run in runs:
        list.extend(ids, run.ids)
    return ids


def join_json(runs: Sequence[Run]) -> bytes:
    """The JSON array of all the ids, without touching one of them."""
    parts = [b"[", *filter(None, map(_json_of, runs)), b"]"]
    parts[1] = parts[1].removeprefix(b",")
    return b"".join(parts)


def total(runs: Sequence[Run]) -> int:
    count: int = sum(map(_count_of, runs))
    return count
