"""A prompt's ids, kept as the runs that the segment cache shares."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import msgspec


class Run(NamedTuple):
    """Consecutive ids, and the same as JSON with a comma after each, ready to be joined."""

    ids: Sequence[int]
    json: bytes

    @classmethod
    def of(cls, ids: Sequence[int]) -> "Run":
        return cls(ids, msgspec.json.encode(ids)[1:-1] + b"," if ids else b"")


class FrozenIds(list[int]):
    """A real list, so that every library takes it, which refuses to change."""

    __slots__ = ()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A prompt's ids cannot be changed. Change a copy: list(prompt.ids).")

    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __imul__ = _refuse

    def __iadd__(self, other: Any) -> list[int]:  # type: ignore[override, misc]
        return [*self, *other]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def join_ids(runs: Sequence[Run]) -> FrozenIds:
    ids = FrozenIds()
    for run in runs:
        list.extend(ids, run.ids)
    return ids


def join_json(runs: Sequence[Run]) -> bytes:
    """The JSON array of all the ids, without touching one of them."""
    return b"".join([b"[", memoryview(b"".join([run.json for run in runs]))[:-1], b"]"])
