"""A file to batches of records. Text and JSON are read here, and tables in `tables.py`."""

import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from tokenlane.datasets import inputs, tables
from tokenlane.datasets.formats import (
    FileFormat,
    data_library,
    format_of,
    refuse_binary,
    through_compression,
)
from tokenlane.datasets.inputs import MAX_RECORD_CHARS, InputFile, RecordBatch, in_batches
from tokenlane.errors import InvalidInput

# So much of the first line is read to tell the format.
_HEAD_CHARS = 2**20
_MAX_JSON_DEPTH = 256
_JSON_START = re.compile(r'\s*(\[\s*\{|\{\s*"|\[\s*$)')
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*(?=\{)")


def read_batches(
    file: InputFile,
    path: Path | None,
    form: FileFormat | None,
    wanted: tables.Wanted,
    warn: Callable[[str], None],
) -> Iterator[RecordBatch]:
    """`form` and `wanted` are the user's choices. Without them the suffix or first line decides."""
    stream = cast(BinaryIO, io.BufferedReader(file))
    try:
        stream = through_compression(stream, path, "rb")
        by_suffix = format_of(path)
        if (form or by_suffix) == "parquet":
            yield from tables.parquet_batches(stream, wanted, warn)
        elif (table := form or by_suffix) in ("csv", "tsv"):
            yield from tables.csv_batches(_as_text(stream, newline=""), table, wanted, warn)
        else:
            yield from _text_batches(_as_text(stream, newline="\n"), form, by_suffix, wanted)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeDecodeError) as error:
        raise InvalidInput(f"It cannot be read: {error}.", param="input") from error


def _as_text(stream: BinaryIO, newline: str) -> TextIO:
    """Bytes that are not UTF-8 come through as surrogates, so that their record can be named."""
    buffered = stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(stream)  # type: ignore[type-var]
    start = buffered.peek(512)
    refuse_binary(start)
    return io.TextIOWrapper(buffered, json.detect_encoding(start), "surrogateescape", newline)


def _text_batches(
    file: TextIO, form: FileFormat | None, by_suffix: FileFormat | None, wanted: tables.Wanted
) -> Iterator[RecordBatch]:
    number = 1
    while (head := file.readline(_HEAD_CHARS)).isspace() and head.endswith("\n"):
        number += 1
    if form is None:
        is_json = by_suffix in ("json", "jsonl") or bool(wanted.names)
        is_json = is_json or (by_suffix is None and bool(_JSON_START.match(head)))
        form = _json_format(head) if is_json else "text"
    if form == "json":
        return in_batches("json", _json_records(head, file))
    if not head.endswith("\n"):
        head += file.readline(MAX_RECORD_CHARS)
    return _line_batches(form, number, head, file)


def _json_format(first_line: str) -> FileFormat:
    """People give either suffix to either format, so the first line decides."""
    if first_line.strip() == "{":
        return "json"
    if not first_line.lstrip().startswith("["):
        return "jsonl"
    # A list of messages is one chat, and so a line of JSON Lines.
    if opening := _LIST_OF_OBJECTS.match(first_line):
        is_cut = len(first_line) == _HEAD_CHARS
        try:
            first_item, _ = json.JSONDecoder().raw_decode(first_line, opening.end())
        except (ValueError, RecursionError):
            is_message = is_cut and re.match(r'[\s\[{]*"(role|content)"', first_line)
            return "jsonl" if is_message else "json"
        if "role" in first_item and (is_cut or first_line.rstrip().endswith("]")):
            return "jsonl"
    return "json"


def _line_batches(form: FileFormat, number: int, line: str, file: TextIO) -> Iterator[RecordBatch]:
    """`line` has been read already, and `number` is its number."""
    while line:
        lines: list[str] = []
        chars = 0
        while line and chars < inputs.BATCH_CHARS:
            lines.append(line)
            chars += len(line)
            line = file.readline(MAX_RECORD_CHARS + 1)
        end = number + len(lines)
        if len(lines[-1]) > MAX_RECORD_CHARS:
            raise InvalidInput(f"Line {end - 1} is over {MAX_RECORD_CHARS} characters.")
        yield RecordBatch(form, lines, range(number, end), chars)
        number = end


class _Reread:
    """A text file as bytes again, from the start of a part that has been read already."""

    def __init__(self, head: str, file: TextIO) -> None:
        self._held = head
        self._file = file
        self.chars_read = 0

    def read(self, size: int) -> bytes:
        """ijson frees its buffer only after a read that ends between two values, so reads do."""
        if not size:
            return b""
        text = self._held + self._file.read(size)
        last_gap = max(map(text.rfind, ('",', "},", "}\n")))
        end = len(text) if last_gap < 0 else last_gap + 2
        self._held = text[end:]
        self.chars_read += end
        return text[:end].encode(errors="surrogateescape")


def _json_records(head: str, file: TextIO) -> Iterator[tuple[int, object, int]]:
    """The items of an array, or else objects that are spread over several lines."""
    # ijson's C parser is faster, but it turns half of a surrogate pair into "?" without a word.
    ijson = data_library("ijson", "A JSON array").get_backend("python")
    source = _Reread(head, file)
    events = _not_too_deep(ijson.basic_parse(source, use_float=True, multiple_values=True))
    values = ijson.items(ijson.parse(events), "item" if head.lstrip().startswith("[") else "")
    number = 0
    counted = 0
    try:
        for number, value in enumerate(values, 1):
            if number == 1 and isinstance(value, dict) and value.keys() >= {"role", "content"}:
                # These are the messages of one chat.
                yield 1, [value, *values], source.chars_read
                return
            yield number, value, source.chars_read - counted
            counted = source.chars_read
    except (ijson.common.JSONError, ValueError) as error:
        raise InvalidInput(f"Record {number + 1} is not valid JSON: {error}.") from error


def _not_too_deep(events: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """ijson's memory grows with the square of the depth."""
    depth = 0
    for event in events:
        depth += event[0].startswith("start") - event[0].startswith("end")
        if depth > _MAX_JSON_DEPTH:
            raise ValueError(f"it is nested over {_MAX_JSON_DEPTH} deep")
        yield event
