"""A worker's part: a batch of records to rows of output."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec

from tokenlane.chat.masks.example import truth_of
from tokenlane.chat.renderer import Renderer
from tokenlane.datasets.formats import FileFormat
from tokenlane.datasets.inputs import RecordBatch, Unreadable
from tokenlane.datasets.records import (
    Columns,
    Record,
    check_all_is_read,
    ends_with_a_reply,
    parse_nested_json,
    read_record,
)
from tokenlane.datasets.requests import render_request, tidied, whole_chat_of
from tokenlane.datasets.training import IGNORED, Labelled, Labelling, Sequences, dpo_columns, label
from tokenlane.datasets.turns import is_caller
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
    # The ids of each prompt, each whole record with its labels or for DPO, or no rows at all.
    makes: Literal["prompts", "labels", "dpo", "counts"] = "prompts"
    columns: Columns = Columns()
    labelling: Labelling = Labelling()
    # How many records to keep for a look at their labels.
    shown: int = 0
    # Whether to go on after a bad record.
    keeps_going: bool = False


class BadRecord(NamedTuple):
    number: int
    reason: str
    record: object


@dataclass
class Training:
    """What is known of the records that were labelled."""

    trained_tokens: int = 0
    # The records that became several rows, those rows, and the records for each cause.
    split_records: int = 0
    split_rows: int = 0
    causes: Counter[str] = field(default_factory=Counter)
    # The records that a limit has taken messages from.
    shortened_records: int = 0

    def note(self, sequences: Sequences) -> None:
        for sequence in sequences.each:
            self.trained_tokens += len(sequence.labels) - sequence.labels.count(IGNORED)
        self.shortened_records += any(sequence.dropped for sequence in sequences.each)
        if sequences.causes:
            self.split_records += 1
            self.split_rows += len(sequences.each)
            self.causes.update(sequences.causes)

    def add(self, other: "Training") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


@dataclass
class EncodedBatch:
    # The rows, as JSON Lines.
    data: bytes = b""
    # Each good record's length. That of one with several sequences is the longest one's.
    lengths: list[int] = field(default_factory=list)
    tokens: int = 0
    training: Training = field(default_factory=Training)
    # The first labelled records, by their numbers.
    shown: dict[int, list[Labelled]] = field(default_factory=dict)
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
            value = _value(given, batch.format)
            record = _with_tools(read_record(value, batch.field or options.field, options.columns))
            if options.field is None and batch.field is not None:
                # A column that was only guessed does not excuse what is left out.
                record = msgspec.structs.replace(record, is_named=False, source=batch.field)
            sequences = _sequences(renderer, record, options)
            if sequences:
                made = _training_rows(renderer, sequences, options)
                lengths = [len(sequence.ids) for sequence in sequences.each]
            else:
                made = [_prompt_row(renderer, record, options)]
                lengths = [made[0]["count"]]
            if options.makes != "counts":
                rows += [_written(row, record) for row in made]
        except InvalidInput as error:
            shown = given.text if isinstance(given, Unreadable) else given
            encoded.bad.append(BadRecord(number, str(error), shown))
            if options.keeps_going:
                continue
            break
        encoded.lengths.append(max(lengths))
        encoded.tokens += sum(lengths)
        if sequences:
            encoded.training.note(sequences)
            if len(encoded.shown) < options.shown:
                encoded.shown[number] = sequences.each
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


def _with_tools(record: Record) -> Record:
    is_text = isinstance(record.content, str) and not record.answers
    # OpenAI's older files have "functions".
    name = next(filter(record.fields.get, ("tools", "functions")), "tools")
    if is_text or name not in record.fields:
        return record
    tools = parse_nested_json(record.fields[name], f'"{name}"')
    if isinstance(tools, list):
        tools = [parse_nested_json(tool, f'"{name}"') for tool in tools]
        if name == "functions":
            tools = [{"type": "function", "function": tool} for tool in tools]
    return msgspec.structs.replace(record, fields=record.fields | {"tools": tools})


def _prompt_row(renderer: Renderer, record: Record, options: BulkOptions) -> OutputRow:
    if record.content is None:
        raise InvalidInput(f"It has two answers and no prompt. {_FOR_TRAINING}")
    if isinstance(record.content, str):
        special = options.add_special_tokens
        ids = renderer.tokenizer.encode(record.content, add_special_tokens=special)
        return {"count": len(ids), "tokens": ids}
    messages = record.content
    request = record.fields | {"messages": messages}
    # Any other chat is a request, which gets the ids that a server would give it.
    if "conversations" in record.fields or any(map(is_caller, messages)):
        messages = whole_chat_of(tidied(renderer, messages, record.fields), record.fields)
        request |= {"messages": messages, "system": None}
    prompt = render_request(renderer, request, options.add_generation_prompt)
    return {"count": count_ids(prompt), "tokens": msgspec.Raw(ids_json(prompt))}


def _sequences(renderer: Renderer, record: Record, options: BulkOptions) -> Sequences | None:
    """None for a record that is taken as a prompt."""
    is_for_training = options.makes in ("labels", "dpo") or options.shown > 0
    if not (is_for_training or (options.makes == "counts" and _is_answered(record))):
        return None
    is_text = isinstance(record.content, str) and not record.answers
    if is_text and options.field is None and record.fields.get("prompt") is not None:
        raise InvalidInput('It has nothing to train on: its "prompt" has no "completion".')
    if is_for_training:
        check_all_is_read(record)
        # Beside a plain text or a pair, a label is a class or a choice.
        for mark in () if is_text or len(record.answers) == 2 else ("label", "kto_tag"):
            if truth_of(record.fields.get(mark)) is False:
                raise InvalidInput(
                    f'Its "{mark}" is false, so its answer is one to avoid. Leave it out.'
                )
    return label(renderer, record, options.add_special_tokens, options.labelling)


def _training_rows(
    renderer: Renderer, sequences: Sequences, options: BulkOptions
) -> list[OutputRow]:
    if options.makes == "dpo":
        if not sequences.is_pair:
            raise InvalidInput('--dpo needs a "chosen" and a "rejected" answer.')
        return [dpo_columns(renderer.tokenizer, sequences.each)]
    rows = [{"input_ids": each.ids, "labels": each.labels} for each in sequences.each]
    if not sequences.is_pair:
        return rows
    chosen, rejected = sequences.each
    both = {"chosen_ids": chosen.ids, "rejected_ids": rejected.ids}
    return [rows[0] | both | {"rejected_labels": rejected.labels}]


def _written(row: OutputRow, record: Record) -> bytes:
    if "id" in record.fields:
        row = {"id": record.fields["id"]} | row
    try:
        return msgspec.json.encode(row)
    except UnicodeEncodeError:
        raise InvalidInput("Its id has half of a surrogate pair. Fix it.") from None


def _is_answered(record: Record) -> bool:
    return bool(record.answers) or ends_with_a_reply(record)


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
    if opens_a_turn and ends_with_a_reply(record):
        return f"The chat ends with the assistant, and an empty turn is opened. {_FOR_TRAINING}"
    return None
