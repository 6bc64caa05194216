"""`encode --input` and `count --input`: their flags, their progress bar and what they print."""

import asyncio
import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from rich.bar import Bar
from rich.console import Console
from rich.progress import Progress, TextColumn
from rich.table import Column, Table
from typer import Option

from tokenlane.chat.renderer import Renderer
from tokenlane.cli.terminal import print_json, warn
from tokenlane.datasets import formats
from tokenlane.datasets.inputs import find_files
from tokenlane.datasets.job import BulkJob, Files, Totals
from tokenlane.datasets.rows import BulkOptions
from tokenlane.errors import InvalidInput
from tokenlane.generation.pool_flags import PoolFlags
from tokenlane.generation.settings import template_source
from tokenlane.pool.pool import TokenizerPool
from tokenlane.tokenizer.tokenizer import Tokenizer

# Records share little but system prompts and tools, so a small cache serves as well as a large one.
_CACHE_BYTES = 4 * 2**20
_flag = partial(Option, rich_help_panel="A data set")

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
    bool, _flag("--labels", help="For training: write whole records, as input_ids and labels.")
]
LastTurnOnly = Annotated[
    bool, _flag("--last-turn-only", help="With --labels, train on each chat's last reply alone.")
]
BadRecords = Annotated[
    Path | None, _flag(help="Go on after a bad record, and write it here with the reason.")
]
MaxModelLen = Annotated[
    int | None, _flag(min=1, help="The context length, in place of the model's own.")
]


def check_flags(options: BulkOptions, has_one_text: bool) -> None:
    if has_one_text:
        raise InvalidInput(
            "Give --input, or else a text or --file, not both. For several files, repeat --input "
            "or put their pattern in quotes.",
            param="input",
        )
    if options.format == "text" and options.field is not None:
        raise InvalidInput("A text file has no --field. Leave out --format text.", param="field")
    if options.last_turn_only and options.makes != "labels":
        raise InvalidInput("--last-turn-only needs --labels.", param="last_turn_only")


def name_files(inputs: list[Path], output: Path | None, bad_records: Path | None) -> Files:
    if bad_records == Path("-"):
        raise InvalidInput("--bad-records needs a file's name.", param="bad_records")
    return Files(find_files(inputs, warn), None if output == Path("-") else output, bad_records)


def new_pool(
    tokenizer: Tokenizer, chat_template: str | None, pool_flags: PoolFlags
) -> TokenizerPool:
    source = template_source(chat_template)
    renderer = Renderer(tokenizer, chat_template=source, cache_bytes=_CACHE_BYTES)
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
    if totals.bad_records and not totals.records:
        raise InvalidInput(f"No record is good. The reasons are in {files.bad_records}.")
    if totals.bad_records:
        warn(f"Bad records are left out: {totals.bad_records:,}. See {files.bad_records}.")
    return totals


def print_encoded(totals: Totals, context_length: int | None) -> None:
    if context_length and (too_long := totals.longer_than(context_length)):
        warn(f"Records longer than the model's context of {context_length:,}: {too_long:,}.")
    print(f"Encoded {totals.records:,} lines to {totals.tokens:,} tokens.", file=sys.stderr)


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
