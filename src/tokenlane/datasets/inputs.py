"""Finding the files of a data set, and opening them."""

import glob
import io
import os
import select
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tokenlane.datasets.formats import format_of
from tokenlane.errors import InvalidInput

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
