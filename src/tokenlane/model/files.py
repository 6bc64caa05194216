"""Reading the small files in a model's folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenlane.errors import LoadError

MAX_FILE_BYTES = 256 * 2**20
_BOM = b"\xef\xbb\xbf"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def read_bytes(path: Path) -> bytes:
    """A whole file, without its byte order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(min(path.stat().st_size or MAX_FILE_BYTES, MAX_FILE_BYTES) + 1)
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > MAX_FILE_BYTES:
        raise LoadError(
            f"{path} is over {MAX_FILE_BYTES >> 20} MiB, too large for a tokenizer file. "
            "Pass the model's folder or its tokenizer.json."
        )
    if data.startswith(_LFS_POINTER):
        raise LoadError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )
    return data.removeprefix(_BOM)


def read_text(path: Path) -> str:
    """A whole UTF-8 file, with Unix line ends."""
    try:
        return read_bytes(path).decode().replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from error


@dataclass(frozen=True)
class Folder:
    """A model's folder, in which any file may be missing."""

    path: Path

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def json(self, name: str) -> dict[str, Any]:
        """The JSON object in a file, or an empty one if there is no such file."""
        if not self.has(name):
            return {}
        path = self.path / name
        try:
            # Not msgspec: configs that Python wrote can hold Infinity and NaN.
            value = json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise LoadError(f"{path} is not valid JSON ({error}). Download it again.") from error
        if not isinstance(value, dict):
            raise LoadError(f"{path} must hold a JSON object. Download it again.")
        return value
