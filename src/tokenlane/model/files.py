"""Reading the small files in a model's folder."""

import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenlane.errors import LoadError
from tokenlane.model.layout import HEADER

# The JSON object in one of a model's config files. Each family has keys of its own.
Config = dict[str, Any]
# Given an offset and a count, it reads that many bytes of a file, or fewer at the end.
ReadAt = Callable[[int, int], bytes]

MAX_FILE_BYTES = 256 * 2**20
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


@contextmanager
def open_ranges(path: Path) -> Iterator[ReadAt]:
    try:
        if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
            raise LoadError(f"{path} is not a regular file. Pass a model's folder or file.")
        with path.open("rb") as file:

            def read(start: int, count: int) -> bytes:
                size = file.seek(0, os.SEEK_END)
                file.seek(start)
                return file.read(max(min(count, size - start), 0))

            yield read
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from error


def is_lfs_pointer(data: bytes) -> bool:
    return data.startswith(_LFS_POINTER)


def refuse_lfs_pointer(data: bytes, origin: str) -> None:
    if is_lfs_pointer(data):
        raise LoadError(
            f"{origin} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )


def read_bytes(path: Path) -> bytes:
    with open_ranges(path) as read:
        if read(MAX_FILE_BYTES, 1):
            raise LoadError(
                f"{path} is over {MAX_FILE_BYTES >> 20} MiB, too large for a tokenizer file. "
                "Pass the model's folder or its tokenizer.json."
            )
        data = read(0, MAX_FILE_BYTES)
    refuse_lfs_pointer(data, str(path))
    return data


def read_text(path: Path) -> str:
    """A whole text file, with Unix line ends. PowerShell saves such files as UTF-16."""
    data = read_bytes(path)
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise LoadError(
            f"{path} is not {error.encoding.upper()} (byte {error.start}). Save it as UTF-8."
        ) from error


@dataclass(frozen=True)
class Folder:
    """A model's folder, in which any file may be missing."""

    path: Path

    def has(self, name: str) -> bool:
        return os.path.isfile(self.path / name)

    def names(self) -> set[str]:
        """Its files, and the GGUF files one level down, where repositories keep split ones."""
        try:
            paths = [*self.path.glob("*"), *self.path.glob("*/*.gguf*")]
        except OSError:
            return set()
        return set(filter(self.has, (path.relative_to(self.path).as_posix() for path in paths)))

    def header_of(self, name: str) -> Path | None:
        """The file itself, or else the start of it that was fetched from the hub."""
        for file in (name, name + HEADER):
            if self.has(file):
                return self.path / file
        return None

    def config_name(self) -> str:
        """Mistral's and Meta's own folders have a params.json in place of a config.json."""
        is_original = self.has("params.json") and not self.has("config.json")
        return "params.json" if is_original else "config.json"

    def json(self, name: str) -> Config:
        """The JSON object in a file, or an empty one if there is no such file."""
        if not self.has(name):
            return {}
        path = self.path / name
        try:
            # Configs that Python wrote can hold Infinity and NaN, which msgspec would refuse.
            value = json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise LoadError(f"{path} is not valid JSON ({error}). Download it again.") from error
        if not isinstance(value, dict):
            raise LoadError(f"{path} must hold a JSON object. Download it again.")
        return value
