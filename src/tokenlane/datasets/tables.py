"""CSV, TSV and Parquet files to batches of records, and the choice of their column."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple, TextIO

from tokenlane.datasets.formats import FileFormat, data_library
from tokenlane.datasets.inputs import MAX_RECORD_CHARS, RecordBatch, Unreadable, in_batches
from tokenlane.datasets.records import CONTENT_FIELDS, KNOWN_FIELDS
from tokenlane.errors import InvalidInput

# The header is looked for in so many lines, and so many rows show which columns hold text.
_SAMPLE_SIZE = 20
_NOT_TEXT = re.compile(r"[\d\W]*(\de[+-]?\d+)?|true|false|nan|n/?a|null|-?inf", re.IGNORECASE)
_NAME = re.compile(r"[^\W\d][\w.-]{0,39}(?<!\.)")
# A cell cannot hold a list, so these columns hold JSON text.
_JSON_COLUMNS = ("messages", "conversations", "conversation", "chat_template_kwargs")
_PARQUET_ROWS = 64


class Wanted(NamedTuple):
    """The one field to encode, or else the columns of a chat, as a user has named them."""

    field: str | None
    columns: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return self.columns if self.field is None else (self.field,)


class _CsvRow(NamedTuple):
    line: int
    cells: list[str]
    # The row as the file has it.
    text: str
    fault: str | None = None


def csv_batches(
    file: TextIO, form: FileFormat, wanted: Wanted, warn: Callable[[str], None]
) -> Iterator[RecordBatch]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    head = list(islice(file, _SAMPLE_SIZE))
    delimiter = _delimiter(head, form, wanted)
    rows = _rows(chain(head, file), delimiter, _is_spaced(head, delimiter))
    sample = list(islice(rows, _SAMPLE_SIZE))
    if not sample:
        return
    at = _header_index(sample, wanted)
    header = sample[at]
    if header.fault:
        raise InvalidInput(f"Line {header.line}: {header.fault}")
    if at:
        warn(f"The header is on line {header.line}. What stands above it is left out.")
    names = _column_names(header.cells, wanted)
    sample = sample[at + 1 :]
    text_columns = [
        name
        for index, name in enumerate(names)
        if not all(_NOT_TEXT.fullmatch("".join(row.cells[index : index + 1])) for row in sample)
    ]
    is_guess = not (wanted.names or _names_content(names, wanted))
    if is_guess and len(text_columns) < 2 and not _is_header(names, sample):
        raise InvalidInput(
            f"Line {header.line} may be a record and not a header: {header.text.strip()!r:.80}. "
            "Add a header, name the column with --field, or pass --format text.",
            param="field",
        )
    field = _choose_column(names, text_columns, wanted, warn)
    records = ((row.line, _csv_record(row, names), len(row.text)) for row in chain(sample, rows))
    yield from in_batches(form, records, field)


def _rows(lines: Iterable[str], delimiter: str, is_spaced: bool = False) -> Iterator[_CsvRow]:
    """The rows that are not blank."""
    taken: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = csv.reader(noted(), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        taken.clear()
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            fault = f"Its quotes do not pair up ({error}). Quote a cell whole, and double its own."
            yield _CsvRow(line, [], "".join(taken), fault)
            continue
        if any(map(str.strip, cells)):
            yield _CsvRow(line, cells, "".join(taken))


def _delimiter(head: list[str], form: FileFormat, wanted: Wanted) -> str:
    """Spreadsheets write semicolons in many countries. The one that splits the header wins."""

    def fitness(delimiter: str) -> tuple[bool, int]:
        sample = list(_rows(head, delimiter))
        cells = sample[_header_index(sample, wanted)].cells if sample else []
        return _names_content(cells, wanted), len(cells)

    return max("\t,;" if form == "tsv" else ",;\t|", key=fitness)


def _is_spaced(head: list[str], delimiter: str) -> bool:
    """People who type a table put a space after every delimiter, and that is not part of a text."""
    header_and_row = islice(filter(str.strip, head), 2)
    return all(line.partition(delimiter)[2].startswith(" ") for line in header_and_row)


def _header_index(sample: list[_CsvRow], wanted: Wanted) -> int:
    """The first row, unless a fuller one below it is the first to name a column that we want."""
    widest_title = 0
    for index, row in enumerate(sample):
        width = sum(bool(cell.strip()) for cell in row.cells)
        if _names_content(row.cells, wanted):
            return index if width > widest_title else 0
        widest_title = max(widest_title, width)
    return 0


def _names_content(cells: list[str], wanted: Wanted) -> bool:
    names = [name.strip().lower() for name in wanted.names] or CONTENT_FIELDS
    return any(cell.strip().lower() in names for cell in cells)


def _is_header(names: list[str], rows: list[_CsvRow]) -> bool:
    """Whether a first row with no known name is plainly unlike the rows below it."""
    for name, *cells in zip(names, *(row.cells for row in rows), strict=False):
        # A column of numbers tells best, since its name is no number.
        if name and any(cells) and all(map(_NOT_TEXT.fullmatch, cells)):
            return not _NOT_TEXT.fullmatch(name)
    cells = [cell.strip() for row in rows for cell in row.cells]
    return all(map(_NAME.fullmatch, filter(None, names))) and not all(map(_NAME.fullmatch, cells))


def _column_names(cells: Sequence[str], wanted: Wanted) -> list[str]:
    """Case and outer spaces do not matter in a name that we look for, unless it is there too."""
    known = {name.strip().lower(): name for name in (*KNOWN_FIELDS, *wanted.names)}
    names = []
    for cell in cells:
        name = known.get(cell.strip().lower(), cell)
        names.append(cell if name in cells else name)
    for name in known.values():
        if names.count(name) > 1:
            raise InvalidInput(f"It has several columns named {name!r}. Rename all but one.")
    return names


def _choose_column(
    names: list[str], text_columns: list[str], wanted: Wanted, warn: Callable[[str], None]
) -> str | None:
    """None if the columns have the names of a known kind of record."""
    if missing := [name for name in wanted.columns if name not in names]:
        raise InvalidInput(
            f"It has no column {missing[0]!r}. It has {names!r:.300}.", param="field"
        )
    field = wanted.field
    if wanted.columns or field in names:
        return field
    if field is None:
        if any(name in (*CONTENT_FIELDS, "preferred_output") for name in names):
            return None
        candidates = names if len(names) == 1 else [n for n in text_columns if n != "id"]
        if len(candidates) == 1:
            warn(f"The text is taken from the column {candidates[0]!r:.80}.")
            return candidates[0]
    lacks = "no single column of text" if field is None else f"no column {field!r}"
    raise InvalidInput(
        f"It has {lacks}. Name one of {names!r:.300} with --field, or with --prompt-column and "
        "--answer-column.",
        param="field",
    )


def _csv_record(row: _CsvRow, names: list[str]) -> dict[str, Any] | Unreadable:
    if row.fault:
        return Unreadable(row.fault, row.text)
    has_extra_cells = any(map(str.strip, row.cells[len(names) :]))
    if has_extra_cells:
        return Unreadable(
            f"It has {len(row.cells)} cells, but the header has {len(names)}. Put quotes around "
            "a cell that holds the delimiter, or pass --format text.",
            row.text,
        )
    return _with_json_parsed(dict(zip(names, row.cells, strict=False)))


def _with_json_parsed(record: dict[str, Any]) -> dict[str, Any] | Unreadable:
    for name in _JSON_COLUMNS:
        cell = record.get(name)
        if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
            try:
                record[name] = json.loads(cell)
            except (ValueError, RecursionError) as error:
                return Unreadable(f"Its {name!r} is not valid JSON ({error}).", cell)
    return record


def parquet_batches(
    file: BinaryIO, wanted: Wanted, warn: Callable[[str], None]
) -> Iterator[RecordBatch]:
    arrow = data_library("pyarrow", "Parquet")
    if not file.seekable():
        raise InvalidInput("Parquet cannot be read from a pipe. Name the file.", param="input")
    try:
        # With a buffer, even a file of one huge row group is read a page at a time.
        table = data_library("pyarrow.parquet", "Parquet").ParquetFile(
            file, buffer_size=2**20, pre_buffer=False
        )
        schema = table.schema_arrow
        names = _column_names(schema.names, wanted)
        text_columns = [
            name
            for name, kind in zip(names, schema.types, strict=True)
            if str(kind) in ("string", "large_string", "string_view")
        ]
        field = _choose_column(names, text_columns, wanted, warn)
        read = {
            stored: name
            for stored, name in zip(schema.names, names, strict=True)
            if name == field or name in (*KNOWN_FIELDS, *wanted.columns)
        }
        yield from in_batches("parquet", _parquet_records(table, read), field)
    except (arrow.ArrowException, json.JSONDecodeError) as error:
        raise InvalidInput(f"It is not a valid Parquet file: {error}", param="input") from error


def _parquet_records(table: Any, wanted: dict[str, str]) -> Iterator[tuple[int, object, int]]:
    """`wanted` has the columns to read, each with the name that it gets."""
    number = 0
    for rows in table.iter_batches(_PARQUET_ROWS, columns=list(wanted), use_threads=False):
        columns = [
            [_as_json(value, column.type) for value in column.to_pylist()]
            for column in rows.columns
        ]
        names = [wanted[name] for name in rows.schema.names]
        length = rows.nbytes // max(len(rows), 1)
        for values in zip(*columns, strict=True):
            number += 1
            yield number, _with_json_parsed(dict(zip(names, values, strict=True))), length


def _as_json(value: Any, kind: Any) -> object:
    """A value as it was in JSON. Arrow gives each object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {
            key: _as_json(item, kind.field(key).type)
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        if hasattr(kind, "item_type"):  # A map comes as a list of pairs.
            return {key: _as_json(item, kind.item_type) for key, item in value}
        return [_as_json(item, kind.value_type) for item in value]
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    return value
