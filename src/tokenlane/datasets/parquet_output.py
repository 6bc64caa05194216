"""Rows of JSON Lines to a Parquet file, a row group at a time."""

from typing import Any, BinaryIO

import msgspec

from tokenlane.datasets.formats import data_library
from tokenlane.errors import InvalidInput

# So many bytes of JSON make one row group.
_GROUP_BYTES = 2**22


class ParquetOutput:
    """A Parquet file has one set of columns, so its first row group decides them."""

    def __init__(self, file: BinaryIO, columns: tuple[str, ...]) -> None:
        """`columns` are those that every row has, and that even an empty file gets."""
        self._arrow = data_library("pyarrow", "Parquet")
        self._file = file
        self._columns = columns
        self._writer: Any = None
        self._held = bytearray()

    def write(self, data: bytes) -> None:
        self._held += data
        if len(self._held) >= _GROUP_BYTES:
            self._write_group()

    def finish(self) -> None:
        if self._held or self._writer is None:
            self._write_group()
        self._writer.close()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _write_group(self) -> None:
        rows = msgspec.json.Decoder().decode_lines(self._held)
        self._held.clear()
        if self._writer is None:
            parquet = data_library("pyarrow.parquet", "Parquet")
            self._writer = parquet.ParquetWriter(self._file, self._schema_of(rows))
        schema = self._writer.schema
        ids_are_text = "id" in schema.names and schema.field("id").type == self._arrow.string()
        for row in rows:
            if new := row.keys() - schema.names:
                raise _unlike_the_first(f"has {min(new)!r}")
            given = row.get("id")
            if ids_are_text and not isinstance(given, str | None):
                row["id"] = msgspec.json.encode(given).decode()
            elif not ids_are_text and not _is_int64_or_none(given):
                raise _unlike_the_first(f"has the id {given!r:.40}, which is no whole number")
        self._writer.write_table(self._arrow.Table.from_pylist(rows, schema))

    def _schema_of(self, rows: list[dict[str, Any]]) -> Any:
        arrow = self._arrow
        ids_are_numbers = all(_is_int64_or_none(row.get("id")) for row in rows)
        types = {"id": arrow.int64() if ids_are_numbers else arrow.string(), "count": arrow.int64()}
        names = dict.fromkeys([*(name for row in rows for name in row), *self._columns])
        return arrow.schema([(name, types.get(name, arrow.list_(arrow.int32()))) for name in names])


def _is_int64_or_none(value: object) -> bool:
    return value is None or (type(value) is int and -(2**63) <= value < 2**63)


def _unlike_the_first(difference: str) -> InvalidInput:
    return InvalidInput(
        f"A later record {difference}, unlike the first ones, which decided the Parquet file's "
        "columns. Make the records alike, or write JSON Lines.",
        param="output",
    )
