"""`encode --input`: its flags and its progress bar."""

import asyncio
import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.progress import Progress, TextColumn
from typer import Option

from tokenlane.pool.pool import TokenizerPool
from tokenlane.tools import bulk

_flag = partial(Option, rich_help_panel="A whole file")

Input = Annotated[
    Path | None,
    _flag("--input", help="Encode each line of this text or JSON Lines file; - is standard input."),
]
Output = Annotated[
    Path | None, _flag("--output", help="Write JSON Lines here, not to standard output.")
]
Format = Annotated[
    bulk.Format | None,
    _flag("--format", help="By default the input's suffix, or else its first line, decides."),
]
Field = Annotated[str | None, _flag(help="The JSON field that holds the text or the messages.")]
GenerationPrompt = Annotated[bool, _flag(help="Open the assistant's turn after each chat.")]


def encode_file(pool: TokenizerPool, given: Path, output: Path | None, recipe: bulk.Recipe) -> None:
    source, target = (None if path == Path("-") else path for path in (given, output))
    size = source.stat().st_size if source and os.path.isfile(source) else None
    with Progress(
        *Progress.get_default_columns(),
        TextColumn("{task.fields[tokens]:,} tokens"),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty() or (target is None and sys.stdout.isatty()),
    ) as bar:
        task = bar.add_task("Encoding", total=size, tokens=0)

        def report(done: bulk.Progress) -> None:
            bar.update(task, completed=done.bytes_read, tokens=done.tokens)

        total = asyncio.run(bulk.encode_file(pool, source, target, recipe, report))
    print(f"Encoded {total.records:,} lines to {total.tokens:,} tokens.", file=sys.stderr)
