"""The keys and values at the start of a GGUF file.

No length in the file is trusted: memory grows only with bytes that were really read.
"""

import struct
import sys
from array import array
from pathlib import Path
from typing import Any, TypeVar

from tokenlane.errors import LoadError
from tokenlane.model.files import ReadAt, open_ranges, refuse_lfs_pointer

T = TypeVar("T")

MAGIC = b"GGUF"
# The largest real vocabularies reach about a sixth of these two limits.
MAX_HEADER_BYTES = 96 * 2**20
MAX_STRINGS = 2**22
_MAX_KEYS = 2**16
_MAX_INNER_ARRAYS = 2**19
_MAX_DEPTH = 16
_FIRST_READ = 2**20

# The format's value types, by their numbers, as `struct` codes. "s" is a string, "a" an array.
_TYPES = dict(enumerate("BbHhIif?saQqd"))


class Metadata:
    """A file's values, each checked for its type when it is asked for."""

    def __init__(self, values: dict[str, Any], origin: str) -> None:
        self.values = values
        self.origin = origin

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.values.get(key)
        if value is not None and type(value) is not kind:
            raise corrupt(self.origin, f"{key} has the wrong type")
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, bool)
        return default if value is None else value

    def numbers(self, key: str, count: int, default: int) -> list[Any]:
        """One number for each of `count` tokens."""
        values = self.get(key, array)
        if values is None:
            return [default] * count
        if len(values) < count:
            raise corrupt(self.origin, f"{key} has {len(values)} values for {count} tokens")
        return values[:count].tolist()


def read_metadata(path: Path) -> Metadata:
    with open_ranges(path) as read:
        return Metadata(_Reader(read, str(path)).values(), str(path))


def header_bytes(read: ReadAt, origin: str) -> bytes:
    """The part of a file that `read_metadata` reads."""
    reader = _Reader(read, origin)
    reader.values()
    return reader.data[: reader.position]


def corrupt(origin: str, cause: str) -> LoadError:
    return LoadError(f"{origin} is not a valid GGUF file: {cause}. Download it again.")


class _Reader:
    def __init__(self, read: ReadAt, origin: str) -> None:
        self._read = read
        self._origin = origin
        self._order = "<"
        self._strings_left = MAX_STRINGS
        self._inner_arrays_left = _MAX_INNER_ARRAYS
        self.data = read(0, _FIRST_READ)
        self.position = 0

    def values(self) -> dict[str, Any]:
        refuse_lfs_pointer(self.data, self._origin)
        if self._take(4) != MAGIC:
            raise corrupt(self._origin, 'it does not start with "GGUF"')
        if self.data[4:6] == b"\0\0":
            self._order = ">"
        if (version := self._number("I")) not in (2, 3):
            raise LoadError(
                f"{self._origin} has GGUF version {version}, and tokenlane reads 2 and 3. "
                "Convert the model again."
            )
        self._number("Q")  # The number of tensors.
        if (count := self._number("Q")) > _MAX_KEYS:
            raise corrupt(self._origin, f"it claims {count} keys")
        return dict(self._entry() for _ in range(count))

    def _entry(self) -> tuple[str, Any]:
        key = self._take(self._number("Q")).decode(errors="replace")
        # Invalid UTF-8 does not matter in a description, but would change a token or a template.
        errors = "strict" if key.startswith("tokenizer.") else "replace"
        try:
            code = self._type()
            if code == "a":
                return key, self._array(errors)
            if code == "s":
                return key, self._strings(1, errors)[0]
            return key, self._number(code)
        except UnicodeDecodeError as error:
            raise corrupt(self._origin, f"{key:.80} is not UTF-8") from error

    def _type(self) -> str:
        if (number := self._number("I")) not in _TYPES:
            raise corrupt(self._origin, f"a value has the unknown type {number}")
        return _TYPES[number]

    def _array(self, errors: str, depth: int = 0) -> "list[str] | array[Any] | tuple[object, ...]":
        code = self._type()
        count = self._number("Q")
        if code == "a":
            self._inner_arrays_left -= count
            if self._inner_arrays_left < 0 or depth == _MAX_DEPTH:
                raise corrupt(self._origin, "it nests too many arrays")
            return tuple(self._array(errors, depth + 1) for _ in range(count))
        if code == "s":
            return self._strings(count, errors)
        numbers = array(code.replace("?", "B"), self._take(count * struct.calcsize(code)))
        if (self._order == "<") != (sys.byteorder == "little"):
            numbers.byteswap()
        return numbers

    def _strings(self, count: int, errors: str) -> list[str]:
        self._strings_left -= count
        if self._strings_left < 0:
            raise corrupt(self._origin, f"it claims more than {MAX_STRINGS} strings")
        # Nearly all of the reading time is spent in this loop, so it calls no method per string.
        length_at = struct.Struct(self._order + "Q").unpack_from
        data = self.data
        end = self.position
        strings = []
        for _ in range(count):
            start = end + 8
            if start > len(data):
                data = self._reach(start)
            end = start + length_at(data, end)[0]
            if end > len(data):
                data = self._reach(end)
            strings.append(data[start:end].decode("utf-8", errors))
        self.position = end
        return strings

    def _number(self, code: str) -> Any:
        return struct.unpack(self._order + code, self._take(struct.calcsize(code)))[0]

    def _take(self, count: int) -> bytes:
        start = self.position
        self.position += count
        return self._reach(self.position)[start : self.position]

    def _reach(self, end: int) -> bytes:
        """The file's first bytes, at least `end` of them."""
        if end > MAX_HEADER_BYTES:
            raise corrupt(self._origin, f"it claims over {MAX_HEADER_BYTES >> 20} MiB of metadata")
        while (size := len(self.data)) < end:
            if not (more := self._read(size, max(size, _FIRST_READ))):
                raise corrupt(self._origin, f"it is cut off after {size} bytes")
            self.data += more
        return self.data
