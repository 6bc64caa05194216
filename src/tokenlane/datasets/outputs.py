"""Writing rows in the format that a file's name asks for, and naming the file only when whole."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from tokenlane.datasets.formats import data_library, format_of, is_compressed, through_compression
from tokenlane.datasets.inputs import standard_input
from tokenlane.errors import InvalidInput

# These name a descriptor that is already open, even where a plain file is behind it.
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")
# So many bytes of JSON make one row group.
_GROUP_BYTES = 2**22
_TEXT_COLUMNS = ("prompt", "chosen", "rejected")
Write = Callable[[bytes], None]


@contextmanager
def open_output(
    path: Path | None, inputs: Sequence[Path | None], columns: tuple[str, ...] = ()
) -> Iterator[Write]:
    """A function that writes JSON Lines. A path of None is standard output.

    A file gets its name only when the block ends without an error. `columns` is for Parquet.
    """
    if path and format_of(path) == "parquet" and is_compressed(path):
        raise InvalidInput(
            f"Parquet compresses itself. Name the output {path.stem}.", param="output"
        )
    with ExitStack() as cleanup:
        with _writing(path):
            final = _file_to_replace(path, inputs) if path else None
            draft = _draft_of(final) if final else None
            file = open(draft or path or sys.stdout.fileno(), "ab", closefd=bool(path))  # noqa: SIM115
        if draft:
            cleanup.callback(draft.unlink, missing_ok=True)
        cleanup.callback(_close, file.close)
        stream: BinaryIO | ParquetOutput
        if format_of(path) == "parquet":
            stream = ParquetOutput(file, columns)
        else:
            stream = through_compression(file, path, "wb")
        cleanup.callback(_close, stream.close)

        def write(data: bytes) -> None:
            with _writing(path):
                stream.write(data)
                file.flush()

        yield write
        with _writing(path):
            if isinstance(stream, ParquetOutput):
                stream.finish()
            stream.close()
            file.close()
            if draft and final:
                _put_in_place(draft, final)


def _put_in_place(draft: Path, final: Path) -> None:
    with open(draft, "ab") as file:
        os.fsync(file.fileno())
    with suppress(FileNotFoundError):
        shutil.copymode(final, draft)
    draft.replace(final)


def _file_to_replace(path: Path, inputs: Sequence[Path | None]) -> Path | None:
    """None for a device or a pipe, which is written to as it is."""
    if os.path.abspath(path).startswith(_DESCRIPTORS) or (path.exists() and not path.is_file()):
        return None
    # Standard input may come from a file too.
    sources = [each or standard_input().fileno() for each in inputs]
    if path.exists() and any(os.path.exists(s) and os.path.samefile(s, path) for s in sources):
        raise InvalidInput(f"{path} is the input too. Write to another place.", param="output")
    return Path(os.path.realpath(path))


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name:.50}.{os.urandom(4).hex()}.partial")


def _close(close: Callable[[], None]) -> None:
    with suppress(OSError):  # It would only repeat the error of the last write.
        close()


@contextmanager
def _writing(path: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = path or "standard output"
        cause = error.strerror or error
        raise InvalidInput(f"Cannot write {name}: {cause}.", param="output") from error


class ParquetOutput:
    """JSON Lines to Parquet. A file has one set of columns, which its first row group decides."""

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
        types |= dict.fromkeys(_TEXT_COLUMNS, arrow.string())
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
