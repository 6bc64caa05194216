"""File formats and compressions, by their suffixes, and the libraries that read them."""

import bz2
import gzip
import importlib
import io
import lzma
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, Literal, cast

from tokenlane.errors import InvalidInput

FileFormat = Literal["text", "jsonl", "json", "csv", "tsv", "parquet"]
_FORMATS: dict[str, FileFormat] = {
    ".txt": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
}
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_Decompressor = bz2.BZ2Decompressor | lzma.LZMADecompressor
_READ_BYTES = 2**16
# How files begin that are no text, and what to say of each.
_SIGNATURES = {
    rb"\x1f\x8b": "It is compressed with gzip. Unpack it, or end its name in .gz.",
    rb"BZh\d1AY&SY": "It is compressed with bzip2. Unpack it, or end its name in .bz2.",
    rb"\xfd7zXZ": "It is compressed with xz. Unpack it, or end its name in .xz.",
    rb"\x28\xb5\x2f\xfd": "It is compressed with Zstandard. Unpack it, or end its name in .zst.",
    rb"PAR1\x15": "It is a Parquet file. Pass --format parquet.",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "It is an archive or a workbook. Unpack it, or export CSV.",
    rb"(?s).{257}ustar[\0 ][0 ][0\0]": "It is a tar archive. Unpack it.",
    rb"ARROW1\0|\xff\xff\xff\xff": "It is an Arrow file. Save it as Parquet.",
    rb"version https://git-lfs": "It is a Git LFS pointer. Fetch the data with git lfs pull.",
}


def format_of(path: Path | None) -> FileFormat | None:
    """By the last suffix that is not a compression's."""
    if path is None:
        return None
    if is_compressed(path):
        path = path.with_suffix("")
    return _FORMATS.get(path.suffix.lower())


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _COMPRESSIONS


def refuse_binary(start: bytes) -> None:
    """Some of these files are valid text too, and would be encoded as if they were the data."""
    for signature, cause in _SIGNATURES.items():
        if re.match(signature, start):
            raise InvalidInput(cause, param="input")


def through_compression(file: BinaryIO, path: Path | None, mode: Literal["rb", "wb"]) -> BinaryIO:
    """The file itself, unless its suffix names a compression."""
    stream: object
    if mode == "rb" and path and is_compressed(path) and not cast(io.BufferedReader, file).peek(1):
        raise EOFError("it is empty, and so no archive")
    match path.suffix.lower() if path else "":
        case ".gz":
            # The header gets no name and no time, so the same ids give the same file.
            stream = gzip.GzipFile("", mode, compresslevel=6, fileobj=file, mtime=0)
        case ".bz2" if mode == "rb":
            stream = io.BufferedReader(_Streams(file, bz2.BZ2Decompressor))
        case ".xz" if mode == "rb":
            stream = io.BufferedReader(_Streams(file, lzma.LZMADecompressor))
        case ".bz2":
            stream = bz2.BZ2File(file, mode)
        case ".xz":
            stream = lzma.LZMAFile(file, mode)  # noqa: SIM115
        case ".zst" | ".zstd" if mode == "rb":
            stream = data_library("pyarrow", "Zstandard").CompressedInputStream(file, "zstd")
        case ".zst" | ".zstd":
            stream = data_library("pyarrow", "Zstandard").CompressedOutputStream(file, "zstd")
        case _:
            stream = file
    return cast(BinaryIO, stream)


class _Streams(io.RawIOBase):
    """Every stream of a bzip2 or xz file.

    The standard library's readers take padding, or a later stream that is damaged, for the end.
    """

    def __init__(self, file: BinaryIO, start: Callable[[], _Decompressor]) -> None:
        self._file = file
        self._start = start
        self._stream = start()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data:
            packed = b""
            if self._stream.eof:
                packed = self._stream.unused_data
                while not (packed := packed.lstrip(b"\0")):
                    if not (packed := self._file.read(_READ_BYTES)):
                        return 0
                self._stream = self._start()
            elif self._stream.needs_input and not (packed := self._file.read(_READ_BYTES)):
                raise EOFError("it ends in the middle of a stream")
            data = self._stream.decompress(packed, len(buffer))
        buffer[: len(data)] = data
        return len(data)


def data_library(module: str, purpose: str) -> Any:
    """A module of the `data` extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise InvalidInput(
            f"{purpose} needs {package}. Install tokenlane's extra named data, or run: "
            f"pip install {package}"
        ) from error
