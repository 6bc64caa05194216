"""The unit of bulk work: some neighbouring records of one file."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tokenlane.datasets.formats import Format

BLOCK_CHARS = 2**19
MAX_RECORD_CHARS = 2**28
# Every record counts as at least this long, so that tiny ones do not make a huge block.
_LEAST_CHARS = 32


class Unreadable(NamedTuple):
    """Stands in for a record that its reader could not make sense of."""

    reason: str
    text: str


class Block(NamedTuple):
    format: Format
    # Lines for text and JSON Lines, which the workers parse. Other formats come parsed.
    records: list[Any]
    # Each record's line, or its place in a JSON or Parquet file. The first is 1.
    numbers: Sequence[int]
    chars: int
    # The column that holds the content, if the reader of a table has chosen one.
    field: str | None = None

    @property
    def unit(self) -> str:
        return "record" if self.format in ("json", "parquet") else "line"


def in_blocks(
    form: Format, records: Iterable[tuple[int, object, int]], field: str | None = None
) -> Iterator[Block]:
    """Each record comes between its number and its length in characters."""
    numbers: list[int] = []
    held: list[object] = []
    chars = 0
    for number, record, length in records:
        numbers.append(number)
        held.append(record)
        chars += max(length, _LEAST_CHARS)
        if chars >= BLOCK_CHARS:
            yield Block(form, held, numbers, chars, field)
            numbers = []
            held = []
            chars = 0
    if held:
        yield Block(form, held, numbers, chars, field)
