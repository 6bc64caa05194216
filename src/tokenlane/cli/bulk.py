"""`encode --input` and `count --input`: their flags, their progress bar and what they print."""

import asyncio
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Annotated, Literal

from rich.bar import Bar
from rich.console import Console
from rich.progress import Progress, TextColumn
from rich.table import Column, Table
from rich.text import Text
from typer import Option

from tokenlane.chat.renderer import Renderer
from tokenlane.cli.terminal import print_json, printable, warn
from tokenlane.datasets import formats
from tokenlane.datasets.inputs import find_files
from tokenlane.datasets.job import BulkJob, Files, Totals
from tokenlane.datasets.records import Columns
from tokenlane.datasets.rows import BulkOptions, Training
from tokenlane.datasets.training import IGNORED, Labelling
from tokenlane.errors import InvalidInput
from tokenlane.generation.pool_flags import PoolFlags
from tokenlane.generation.settings import flag, template_source
from tokenlane.pool.pool import TokenizerPool
from tokenlane.reply.detokenizer import TextDecoder
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of

# Records share little but system prompts and tools, so a small cache serves as well as a large one.
_CACHE_BYTES = 4 * 2**20
_flag = partial(Option, rich_help_panel="A data set")
_training = partial(Option, rich_help_panel="Training")
_training_flag = partial(flag, panel="Training")
_ONLY_FOR_LABELS = ("last_turn_only", "one_row", "max_length")
_TRAINED = "black on #c4ebb4"

Inputs = Annotated[
    list[Path] | None,
    _flag(
        "--input",
        help="A text, JSON Lines, JSON, CSV, TSV or Parquet file, a folder or a quoted pattern. "
        "It can be repeated, and - is standard input.",
    ),
]
OutputFlag = Annotated[
    Path | None,
    _flag("--output", help="Write here, not to standard output: JSON Lines, or a .parquet file."),
]
FormatFlag = Annotated[
    formats.FileFormat | None,
    _flag("--format", help="By default the input's suffix, or else its first line, decides."),
]
Field = Annotated[
    str | None, _flag(help="The field or column that holds the text or the messages.")
]
GenerationPrompt = Annotated[bool, _flag(help="Open the assistant's turn after each chat.")]
Labels = Annotated[
    bool, _training("--labels", help="Write whole records, as input_ids and labels.")
]
Dpo = Annotated[
    bool, _training("--dpo", help="Write pairs of answers as TRL's DPOTrainer takes them.")
]
Show = Annotated[
    int, _training(min=0, help="Print this many records, with the trained tokens marked.")
]
BadRecords = Annotated[
    Path | None, _flag(help="Go on after a bad record, and write it here with the reason.")
]
MaxModelLen = Annotated[
    int | None, _flag(min=1, help="The context length, in place of the model's own.")
]


@dataclass(frozen=True, kw_only=True)
class TrainingFlags:
    system_column: str | None = _training_flag(None, help="The column of the system prompt.")
    prompt_column: str | None = _training_flag(None, help="The column of the user's message.")
    answer_column: str | None = _training_flag(None, help="The column of the reply.")
    chosen_column: str | None = _training_flag(None, help="The column of the better reply.")
    rejected_column: str | None = _training_flag(None, help="The column of the worse reply.")
    last_turn_only: bool = _training_flag(
        False, "--last-turn-only", help="Train on each chat's last reply alone."
    )
    one_row: bool = _training_flag(
        False, "--one-row", help="Never split a chat. One that would lose reasoning is then bad."
    )
    max_length: int | None = _training_flag(None, min=1, help="The most tokens of a row.")
    overflow: Literal["error", "drop_oldest"] = _training_flag(
        "error", help="Whether a longer chat is a bad record, or loses its oldest turns."
    )
    reply_format: str | None = _training_flag(
        None, help='The format for reasoning that the template cannot write, such as "think".'
    )

    @property
    def columns(self) -> Columns:
        return Columns(*(getattr(self, f"{name}_column") for name in Columns._fields))

    @property
    def labelling(self) -> Labelling:
        return Labelling(self.last_turn_only, self.one_row, self.max_length, self.overflow)


def check_flags(options: BulkOptions, has_one_text: bool) -> None:
    if has_one_text:
        raise InvalidInput(
            "Give --input, or else a text or --file, not both. For several files, repeat --input "
            "or put their pattern in quotes.",
            param="input",
        )
    if options.format == "text" and options.field is not None:
        raise InvalidInput("A text file has no --field. Leave out --format text.", param="field")
    columns, labelling = options.columns, options.labelling
    if any(columns) and options.field is not None:
        raise InvalidInput("--field is one column alone. Name no other.", param="field")
    if bool(columns.chosen) != bool(columns.rejected) or (columns.chosen and columns.answer):
        raise InvalidInput("Give --answer-column, or both --chosen-column and --rejected-column.")
    if labelling.overflow != "error" and labelling.max_length is None:
        raise InvalidInput("--overflow needs --max-length.", param="overflow")
    given = [name for name in _ONLY_FOR_LABELS if getattr(labelling, name)]
    if given and options.makes == "prompts":
        raise InvalidInput(f"--{given[0].replace('_', '-')} needs --labels.", param=given[0])


def name_files(inputs: list[Path], output: Path | None, bad_records: Path | None) -> Files:
    if bad_records == Path("-"):
        raise InvalidInput("--bad-records needs a file's name.", param="bad_records")
    return Files(find_files(inputs, warn), None if output == Path("-") else output, bad_records)


def new_pool(
    tokenizer: Tokenizer, chat_template: str | None, reply_format: str | None, pool_flags: PoolFlags
) -> TokenizerPool:
    source = template_source(chat_template)
    renderer = Renderer(
        tokenizer, chat_template=source, reply_format=reply_format, cache_bytes=_CACHE_BYTES
    )
    return TokenizerPool(renderer, **pool_flags.keywords())


def run_job(pool: TokenizerPool, files: Files, options: BulkOptions) -> Totals:
    plain_files = [path for path in files.inputs if path and os.path.isfile(path)]
    has_size = len(plain_files) == len(files.inputs)
    size = sum(map(os.path.getsize, plain_files)) if has_size else None
    rows_show = options.makes != "counts" and files.output is None and sys.stdout.isatty()
    with Progress(
        *Progress.get_default_columns(),
        TextColumn("{task.fields[tokens]:,} tokens"),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=rows_show or not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task("Encoding", total=size, tokens=0)

        def report(done: Totals) -> None:
            bar.update(task, completed=done.bytes_read, tokens=done.tokens)

        totals = asyncio.run(BulkJob(files, options, report, warn).run(pool))
    if totals.bad_records:
        warn(f"Bad records are left out: {totals.bad_records:,}. See {files.bad_records}.")
    return totals


def print_encoded(totals: Totals, context_length: int | None) -> None:
    if context_length and (too_long := totals.longer_than(context_length)):
        warn(f"Records longer than the model's context of {context_length:,}: {too_long:,}.")
    print(f"Encoded {totals.records:,} lines to {totals.tokens:,} tokens.", file=sys.stderr)
    for line in _about_splits(totals.training):
        print(line, file=sys.stderr)


def _about_splits(training: Training) -> Iterator[str]:
    if training.split_records:
        rows = training.split_rows
        yield f"Records that were split: {training.split_records:,}, into {rows:,} rows."
    for cause, count in training.causes.most_common():
        yield f"  {count:,} because {cause}."
    if training.shortened_records:
        yield f"Records with a row that lacks their oldest turns: {training.shortened_records:,}."


def print_shown(tokenizer: Tokenizer, totals: Totals, as_json: bool) -> None:
    """Brackets mark what is trained on, so that it also shows where there is no colour."""
    console = Console(stderr=as_json, soft_wrap=True)
    for place, sequences in totals.shown:
        for number, sequence in enumerate(sequences, 1):
            of_several = f", sequence {number} of {len(sequences)}" if len(sequences) > 1 else ""
            console.print(Text(printable(place) + of_several, "bold"))
            text = Text()
            decoder = TextDecoder(core_of(tokenizer), (), False)
            pairs = zip(sequence.ids, sequence.labels, strict=True)
            for is_trained, run in groupby(pairs, lambda pair: pair[1] != IGNORED):
                words = printable("".join(decoder.push(token_id) for token_id, _ in run))
                text.append(*((f"⟦{words}⟧", _TRAINED) if is_trained else (words, "")))
            console.print(text, end="\n\n")


def print_counts(totals: Totals, context_length: int | None, as_json: bool) -> None:
    counts = totals.to_dict(context_length)
    if as_json:
        print_json(counts)
        return
    rows = {"Records": totals.records, "Tokens": totals.tokens}
    if totals.records:
        rows["Shortest"] = counts["min"]
        rows["Median"] = counts["p50"]
        rows |= {f"{percent}th percentile": counts[f"p{percent}"] for percent in (90, 95, 99)}
        rows["Longest"] = counts["max"]
    if context_length:
        rows["Context length"] = context_length
        rows["Over the context"] = counts["too_long"]
    for name, value in rows.items():
        print(f"{name:<18}{value:,}")
    if trained := totals.training.trained_tokens:
        print(f"{'Trained tokens':<18}{trained:,} ({trained / totals.tokens:.1%})")
    for line in _about_splits(totals.training):
        print(line)
    if totals.records and sys.stdout.isatty():
        _print_histogram(totals.histogram())


def _print_histogram(histogram: list[tuple[range, int]]) -> None:
    table = Table(Column("Tokens", justify="right"), Column("Records", justify="right"), box=None)
    tallest = max(count for _, count in histogram)
    for lengths, count in histogram:
        bar = Bar(tallest, 0, count, width=40, color="blue")
        table.add_row(f"{lengths[0]:,} to {lengths[-1]:,}", f"{count:,}", bar)
    print()
    Console().print(table)
