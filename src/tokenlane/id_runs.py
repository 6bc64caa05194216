"""A prompt's ids, kept as the runs that the segment cache shares."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NoReturn

import msgspec

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(list[int]).decode


class Run(msgspec.Struct, frozen=True, gc=False):
    """Consecutive ids as JSON, with a comma before each, ready to be joined."""

    json: bytes
    count: int
    # The same ids as numbers. A server passes only the JSON on, so its cache does without these.
    numbers: Sequence[int] | None = None

    @classmethod
    def of(cls, ids: Sequence[int]) -> "Run":
        return cls(json_of(ids), len(ids), ids)

    @property
    def ids(self) -> Sequence[int]:
        return _decode(b"[%b]" % self.json[1:]) if self.numbers is None else self.numbers

    def __sizeof__(self) -> int:
        return len(self.json) + (0 if self.numbers is None else 8 * self.count)


def json_of(ids: Sequence[int]) -> bytes:
    return b"," + _encode(ids)[1:-1] if ids else b""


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
    # Two added tokens in a row have an empty run between them.
    for run in filter(_count_of, runs):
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


def merged(runs: Sequence[Run]) -> Run:
    """One run for several. It has numbers if they all do."""
    json = b"".join(map(_json_of, runs))
    if any(run.numbers is None for run in runs):
        return Run(json, total(runs))
    return Run(json, total(runs), tuple(join_ids(runs)))
