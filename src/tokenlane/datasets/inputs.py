"""Finding the files of a data set, opening them, and the batches in which they are read."""

import glob
import io
import os
import select
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tokenlane.datasets.formats import FileFormat, format_of
from tokenlane.errors import InvalidInput

BATCH_CHARS = 2**19
MAX_RECORD_CHARS = 2**28
# Every record counts as at least this long, so that tiny ones do not make a huge batch.
_LEAST_CHARS = 32
# Files that describe a data set, and hold none of its records.
_NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict")


def find_files(paths: Sequence[Path], warn: Callable[[str], None]) -> list[Path | None]:
    """A path is a file, a folder, a pattern, or `-` for standard input, which becomes None."""
    files: list[Path | None] = []
    for path in paths:
        if path == Path("-"):
            files.append(None)
        elif os.path.isdir(path):
            files += _files_in(path, warn)
        elif os.path.exists(path):
            files.append(path)
        elif matches := sorted(glob.glob(str(path), recursive=True)):
            files += [Path(match) for match in matches if not os.path.isdir(match)]
        else:
            raise InvalidInput(f"Cannot read {path}: No such file or directory.", param="input")
    if not files:
        raise InvalidInput(f"{paths[0]} matches only folders. Name one of them.", param="input")
    return files


def _files_in(folder: Path, warn: Callable[[str], None]) -> list[Path]:
    files = []
    others = []
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if is_hidden or path.is_dir() or path.stem.lower() in _NOT_DATA:
            continue
        if format_of(path):
            files.append(path)
        else:
            others.append(path)
    if not files:
        raise InvalidInput(
            f"{folder} has no file that ends in .txt, .jsonl, .json, .csv, .tsv or .parquet. "
            "Name the files themselves.",
            param="input",
        )
    if others:
        warn(f"Files with an unknown suffix are left out: {len(others):,}, such as {others[0]}.")
    return files


class InputFile(io.FileIO):
    """A file whose reads can be called off. Otherwise Ctrl-C would wait for a silent pipe."""

    called_off = False
    bytes_read = 0

    def readinto(self, buffer: Any) -> int | None:
        while os.name == "posix" and not select.select([self], [], [], 0.1)[0]:
            if self.called_off:
                return 0
        count = super().readinto(buffer)
        self.bytes_read += count or 0
        return count


@contextmanager
def open_input(path: Path | None) -> Iterator[InputFile]:
    try:
        file = InputFile(path or standard_input().fileno(), closefd=path is not None)
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.", param="input") from error
    with file:
        try:
            yield file
        finally:
            file.called_off = True


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise InvalidInput("Standard input is closed. Name a file.", param="input")
    return sys.stdin.buffer


class Unreadable(NamedTuple):
    """Takes the place of a record that its reader could not make sense of."""

    reason: str
    text: str


class RecordBatch(NamedTuple):
    """The unit of work: some neighbouring records of one file."""

    format: FileFormat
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


def in_batches(
    form: FileFormat, records: Iterable[tuple[int, object, int]], field: str | None = None
) -> Iterator[RecordBatch]:
    """Each record comes between its number and its length in characters."""
    numbers: list[int] = []
    held: list[object] = []
    chars = 0
    for number, record, length in records:
        numbers.append(number)
        held.append(record)
        chars += max(length, _LEAST_CHARS)
        if chars >= BATCH_CHARS:
            yield RecordBatch(form, held, numbers, chars, field)
            numbers = []
            held = []
            chars = 0
    if held:
        yield RecordBatch(form, held, numbers, chars, field)
