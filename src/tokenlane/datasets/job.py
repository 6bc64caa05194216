"""One run over a data set: read blocks, give them to the pool, and write what comes back."""

import asyncio
import json
import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from tokenlane.datasets.blocks import Block
from tokenlane.datasets.formats import format_of
from tokenlane.datasets.inputs import open_input
from tokenlane.datasets.lengths import Totals
from tokenlane.datasets.outputs import open_output
from tokenlane.datasets.readers import read_blocks
from tokenlane.datasets.rows import BadRecord, Outcome, Recipe, encode_block
from tokenlane.errors import InvalidInput, PoolError
from tokenlane.pool.pool import TokenizerPool, run, status_of

_COLUMNS = {"prompts": ("count", "tokens"), "labels": ("input_ids", "labels")}


class Files(NamedTuple):
    """An input or the output is the standard stream if it is None."""

    inputs: Sequence[Path | None]
    output: Path | None = None
    # Without this file, the first bad record ends the run.
    bad_records: Path | None = None


class _Running(NamedTuple):
    path: Path | None
    block: Block
    bytes_read: int
    task: asyncio.Task[Outcome]


class BulkJob:
    """It runs once. `report` is called after each block, and `warn` once for each warning."""

    def __init__(
        self,
        files: Files,
        recipe: Recipe,
        report: Callable[[Totals], None],
        warn: Callable[[str], None],
    ) -> None:
        self._files = files
        self._recipe = recipe._replace(keeps_going=files.bad_records is not None)
        self._report = report
        self._warn = warn
        self._warned: set[str] = set()
        self._totals = Totals()
        self._running: deque[_Running] = deque()
        self._bytes_of_earlier_files = 0
        self._write_rows: Callable[[bytes], None] | None = None
        self._write_bad: Callable[[bytes], None] | None = None

    async def run(self, pool: TokenizerPool) -> Totals:
        """The pool is opened here, once the outputs are."""
        with ExitStack() as outputs:
            self._open_outputs(outputs)
            async with pool:
                try:
                    for path in self._files.inputs:
                        await self._read(path, pool)
                    while self._running:
                        await self._finish_oldest()
                finally:
                    tasks = [running.task for running in self._running]
                    for task in tasks:
                        task.cancel()
                    await asyncio.gather(*tasks, return_exceptions=True)
        return self._totals

    def _open_outputs(self, outputs: ExitStack) -> None:
        inputs, output, bad_records = self._files
        if bad_records:
            if output and os.path.realpath(output) == os.path.realpath(bad_records):
                raise InvalidInput("--bad-records and --output name the same file.")
            if format_of(bad_records) == "parquet":
                raise InvalidInput("--bad-records writes JSON Lines. End its name in .jsonl.")
            self._write_bad = outputs.enter_context(open_output(bad_records, inputs))
        if columns := _COLUMNS.get(self._recipe.makes):
            if format_of(output) in ("csv", "tsv"):
                self._warn(f"{output} gets JSON Lines. The only other format is .parquet.")
            self._write_rows = outputs.enter_context(open_output(output, inputs, columns))

    async def _read(self, path: Path | None, pool: TokenizerPool) -> None:
        # Each worker has one block to encode and one waiting, which bounds the memory.
        ahead = 2 * status_of(pool).size
        recipe = self._recipe
        with open_input(path) as file:
            blocks = read_blocks(file, path, recipe.format, recipe.field, self._warn_once)
            while True:
                try:
                    block = await asyncio.to_thread(next, blocks, None)
                except InvalidInput as error:
                    raise InvalidInput(
                        f"{path or 'Standard input'}: {error}", param="input"
                    ) from None
                if block is None:
                    break
                task = asyncio.create_task(
                    run(pool, encode_block, block, recipe, chars=block.chars)
                )
                bytes_read = self._bytes_of_earlier_files + file.bytes_read
                self._running.append(_Running(path, block, bytes_read, task))
                if len(self._running) > ahead:
                    await self._finish_oldest()
            self._bytes_of_earlier_files += file.bytes_read

    async def _finish_oldest(self) -> None:
        path, block, bytes_read, task = self._running.popleft()
        try:
            outcome = await task
        except PoolError as error:
            first = self._place(path, block, block.numbers[0])
            raise PoolError(f"{first} to {block.numbers[-1]}: {error}") from error
        if outcome.bad:
            if self._write_bad is None:
                number, reason, _ = outcome.bad[0]
                raise InvalidInput(f"{self._place(path, block, number)}: {reason}", param="input")
            lines = [_bad_line(path, block, bad) for bad in outcome.bad]
            await asyncio.to_thread(self._write_bad, b"".join(lines))
        for warning, number in outcome.warnings.items():
            self._warn_once(warning, f"{self._place(path, block, number)}: ")
        if self._write_rows:
            await asyncio.to_thread(self._write_rows, outcome.data)
        totals = self._totals
        totals.lengths.update(outcome.lengths)
        totals.tokens += outcome.tokens
        totals.bad_records += len(outcome.bad)
        totals.bytes_read = bytes_read
        self._report(totals)

    def _place(self, path: Path | None, block: Block, number: int) -> str:
        if len(self._files.inputs) == 1:
            return f"{block.unit.title()} {number}"
        return f"{path or 'Standard input'}, {block.unit} {number}"

    def _warn_once(self, warning: str, place: str = "") -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            self._warn(place + warning)


def _bad_line(path: Path | None, block: Block, bad: BadRecord) -> bytes:
    entry = {"file": str(path or "-"), block.unit: bad.number, "reason": bad.reason}
    # The standard library's JSON can hold what is not UTF-8, as escapes.
    return json.dumps(entry | {"content": bad.record}, default=repr).encode() + b"\n"
