"""A worker's part: a batch of records to rows of output."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec

from tokenlane.chat.renderer import Renderer
from tokenlane.datasets.formats import FileFormat
from tokenlane.datasets.inputs import RecordBatch, Unreadable
from tokenlane.datasets.records import (
    Record,
    parse_nested_json,
    read_record,
    render_request,
    role_of,
)
from tokenlane.datasets.training import label
from tokenlane.errors import InvalidInput
from tokenlane.prompt import count_ids, ids_json

_FOR_TRAINING = "To train on such records, pass --labels."
_NOT_UTF_8 = "It is not UTF-8. Convert the file to UTF-8."
OutputRow = dict[str, Any]


class BulkOptions(NamedTuple):
    """With no `format`, a file's suffix or else its first line decides."""

    format: FileFormat | None = None
    field: str | None = None
    add_special_tokens: bool = True
    add_generation_prompt: bool = True
    # The ids of each prompt, each whole record with its labels, or no rows at all.
    makes: Literal["prompts", "labels", "counts"] = "prompts"
    last_turn_only: bool = False
    # Whether to go on after a bad record.
    keeps_going: bool = False


class BadRecord(NamedTuple):
    number: int
    reason: str
    record: object


@dataclass
class EncodedBatch:
    # The rows, as JSON Lines.
    data: bytes = b""
    # Each good record's length. That of a preference is its longer side's.
    lengths: list[int] = field(default_factory=list)
    tokens: int = 0
    bad: list[BadRecord] = field(default_factory=list)
    # Each warning, with the number of the first record that it is about.
    warnings: dict[str, int] = field(default_factory=dict)


def encode_batch(renderer: Renderer, batch: RecordBatch, options: BulkOptions) -> EncodedBatch:
    encoded = EncodedBatch()
    rows = []
    has_lines = batch.format in ("text", "jsonl")
    for number, given in zip(batch.numbers, batch.records, strict=True):
        if has_lines:
            if given.isspace():
                continue
            given = given.removesuffix("\n").removesuffix("\r")
        try:
            record = read_record(_value(given, batch.format), batch.field or options.field)
            row, lengths = _row(renderer, record, options)
            if options.makes != "counts":
                rows.append(_written(row, record))
        except InvalidInput as error:
            shown = given.text if isinstance(given, Unreadable) else given
            encoded.bad.append(BadRecord(number, str(error), shown))
            if options.keeps_going:
                continue
            break
        encoded.lengths.append(max(lengths))
        encoded.tokens += sum(lengths)
        if warning := _warning_about(record, batch.format, options):
            encoded.warnings.setdefault(warning, number)
    encoded.data = b"\n".join([*rows, b""]) if rows else b""
    return encoded


def _value(given: Any, form: FileFormat) -> object:
    if isinstance(given, Unreadable):
        raise InvalidInput(given.reason)
    try:
        if form in ("text", "jsonl"):
            given.encode()
        elif form in ("csv", "tsv"):
            msgspec.json.encode(given)
    except UnicodeEncodeError:
        raise InvalidInput(_NOT_UTF_8) from None
    return _parse_line(given) if form == "jsonl" else given


def _parse_line(line: str) -> object:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg}: column {error.colno}"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise InvalidInput(
        f"It is not valid JSON ({cause}). Put one whole JSON value on each line, or pass "
        "--format json or --format text."
    )


def _row(renderer: Renderer, record: Record, options: BulkOptions) -> tuple[OutputRow, list[int]]:
    """The row without its id, and the length of each sequence in it."""
    if "tools" in record.fields and not isinstance(record.content, str):
        tools = parse_nested_json(record.fields["tools"], '"tools"')
        record = msgspec.structs.replace(record, fields=record.fields | {"tools": tools})
    if options.makes == "labels" or (options.makes == "counts" and _is_answered(record)):
        return _training_row(renderer, record, options)
    if record.content is None:
        raise InvalidInput(f"It has two answers and no prompt. {_FOR_TRAINING}")
    if isinstance(record.content, str):
        special = options.add_special_tokens
        ids = renderer.tokenizer.encode(record.content, add_special_tokens=special)
        return {"count": len(ids), "tokens": ids}, [len(ids)]
    request = record.fields | {"messages": record.content}
    prompt = render_request(renderer, request, options.add_generation_prompt)
    count = count_ids(prompt)
    return {"count": count, "tokens": msgspec.Raw(ids_json(prompt))}, [count]


def _training_row(
    renderer: Renderer, record: Record, options: BulkOptions
) -> tuple[OutputRow, list[int]]:
    is_bare_prompt = isinstance(record.content, str) and not record.answers
    if is_bare_prompt and options.field is None and record.fields.get("prompt") is not None:
        raise InvalidInput('It has nothing to train on: its "prompt" has no "completion".')
    # A table has the word where JSON has the value.
    is_unwanted = record.answers and str(record.fields.get("label")).lower() == "false"
    if is_unwanted and options.makes == "labels":
        raise InvalidInput('Its "label" is false, so its answer is one to avoid. Leave it out.')
    sequences = label(renderer, record, options.add_special_tokens, options.last_turn_only)
    row = {"input_ids": sequences[0].ids, "labels": sequences[0].labels}
    if len(sequences) == 2:
        chosen, rejected = sequences
        row["chosen_ids"] = chosen.ids
        row["rejected_ids"] = rejected.ids
        row["rejected_labels"] = rejected.labels
    return row, [len(sequence.ids) for sequence in sequences]


def _written(row: OutputRow, record: Record) -> bytes:
    if "id" in record.fields:
        row = {"id": record.fields["id"]} | row
    try:
        return msgspec.json.encode(row)
    except UnicodeEncodeError:
        raise InvalidInput("Its id has half of a surrogate pair. Fix it.") from None


def _is_answered(record: Record) -> bool:
    return bool(record.answers) or _ends_with_a_reply(record)


def _ends_with_a_reply(record: Record) -> bool:
    if isinstance(record.content, str):
        return False
    if not record.content or record.fields.get("continue_final_message"):
        return False
    return role_of(record.content[-1]) == "assistant"


def _warning_about(record: Record, form: FileFormat, options: BulkOptions) -> str | None:
    """What the user may not expect, though the record is good."""
    if record.content == "":
        return "Its text is empty."
    if form == "text" and "\r" in str(record.content):
        return "It holds a carriage return, which is kept. Only a line feed ends a line."
    if options.makes != "prompts":
        return None
    if record.answers:
        return f"Only the prompt is encoded, and its answer is left out. {_FOR_TRAINING}"
    opens_a_turn = (
        options.add_generation_prompt and record.fields.get("add_generation_prompt") is None
    )
    if opens_a_turn and _ends_with_a_reply(record):
        return f"The chat ends with the assistant, and an empty turn is opened. {_FOR_TRAINING}"
    return None
