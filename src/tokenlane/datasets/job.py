"""One run over a data set: read batches, give them to the pool, and write what comes back."""

import asyncio
import json
import math
import os
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tokenlane.datasets.formats import format_of
from tokenlane.datasets.inputs import RecordBatch, open_input
from tokenlane.datasets.outputs import Write, open_output
from tokenlane.datasets.readers import read_batches
from tokenlane.datasets.rows import BadRecord, BulkOptions, EncodedBatch, Training, encode_batch
from tokenlane.datasets.tables import Wanted
from tokenlane.datasets.training import Labelled
from tokenlane.errors import InvalidInput, PoolError
from tokenlane.pool.pool import TokenizerPool, run, status_of

_PERCENTILES = (50, 90, 95, 99)
_COLUMNS = {
    "prompts": ("count", "tokens"),
    "labels": ("input_ids", "labels"),
    "dpo": ("prompt", "chosen", "rejected", "prompt_ids", "chosen_ids", "rejected_ids"),
}


class Files(NamedTuple):
    """An input or the output is the standard stream if it is None."""

    inputs: Sequence[Path | None]
    output: Path | None = None
    # Without this file, the first bad record ends the run.
    bad_records: Path | None = None


@dataclass
class Totals:
    """How many records a run has read, and how long they are."""

    tokens: int = 0
    bad_records: int = 0
    bytes_read: int = 0
    # How many records have each length. It grows with the longest record, not with their number.
    lengths: Counter[int] = field(default_factory=Counter)
    training: Training = field(default_factory=Training)
    # The first labelled records, each with its place.
    shown: list[tuple[str, list[Labelled]]] = field(default_factory=list)

    @property
    def records(self) -> int:
        return self.lengths.total()

    def longer_than(self, limit: int) -> int:
        return sum(count for length, count in self.lengths.items() if length > limit)

    def percentile(self, percent: int) -> int | None:
        """The least length that so many percent of the records do not exceed."""
        wanted = math.ceil(self.records * percent / 100)
        seen = 0
        for length in sorted(self.lengths):
            seen += self.lengths[length]
            if seen >= wanted:
                return length
        return None

    def histogram(self) -> list[tuple[range, int]]:
        """Ranges of lengths that double, so that a long tail shows, with the records in each."""
        # All lengths of one number of bits lie between two powers of two.
        by_bits: Counter[int] = Counter()
        for length, count in self.lengths.items():
            by_bits[length.bit_length()] += count
        return [
            (range(2**bits // 2, 2**bits), by_bits[bits])
            for bits in range(min(by_bits, default=1), max(by_bits, default=0) + 1)
        ]

    def to_dict(self, context_length: int | None) -> dict[str, Any]:
        counts = {
            "records": self.records,
            "count": self.tokens,
            "min": self.percentile(0),
            **{f"p{percent}": self.percentile(percent) for percent in _PERCENTILES},
            "max": self.percentile(100),
            "max_model_len": context_length,
            "too_long": None if context_length is None else self.longer_than(context_length),
            "bad_records": self.bad_records,
        }
        return counts | vars(self.training) if self.training.trained_tokens else counts


class _NoGoodRecord(Exception):
    """It keeps an empty output from taking a file's place."""


class _Running(NamedTuple):
    path: Path | None
    batch: RecordBatch
    bytes_read: int
    task: asyncio.Task[EncodedBatch]


class BulkJob:
    """It runs once. `report` is called after each batch, and `warn` once for each warning."""

    def __init__(
        self,
        files: Files,
        options: BulkOptions,
        report: Callable[[Totals], None],
        warn: Callable[[str], None],
    ) -> None:
        self._files = files
        self._options = options._replace(keeps_going=files.bad_records is not None)
        self._report = report
        self._warn = warn
        self._warned: set[str] = set()
        self._totals = Totals()
        self._running: deque[_Running] = deque()
        self._bytes_of_earlier_files = 0
        self._write_rows: Write | None = None
        self._write_bad: Write | None = None
        self._first_fault = ""

    async def run(self, pool: TokenizerPool) -> Totals:
        """The pool is opened here, once the outputs are. A run that fails replaces no file."""
        bad_records = self._files.bad_records
        with self._bad_records_output() as self._write_bad:
            keeps_reasons = bad_records is not None and not bad_records.is_file()
            try:
                with self._rows_output() as self._write_rows:
                    await self._encode_all(pool)
                    if self._totals.bad_records and not self._totals.records:
                        raise _NoGoodRecord
                return self._totals
            except _NoGoodRecord:
                if not keeps_reasons:
                    raise InvalidInput(f"No record is good. {self._first_fault}") from None
        raise InvalidInput(f"No record is good. The reasons are in {bad_records}.")

    def _bad_records_output(self) -> AbstractContextManager[Write | None]:
        inputs, output, bad_records = self._files
        if bad_records is None:
            return nullcontext()
        if output and os.path.realpath(output) == os.path.realpath(bad_records):
            raise InvalidInput("--bad-records and --output name the same file.")
        if format_of(bad_records) == "parquet":
            raise InvalidInput("--bad-records writes JSON Lines. End its name in .jsonl.")
        return open_output(bad_records, inputs)

    def _rows_output(self) -> AbstractContextManager[Write | None]:
        inputs, output, _ = self._files
        if self._options.makes == "counts":
            return nullcontext()
        if format_of(output) in ("csv", "tsv"):
            self._warn(f"{output} gets JSON Lines. The only other format is .parquet.")
        return open_output(output, inputs, _COLUMNS[self._options.makes])

    async def _encode_all(self, pool: TokenizerPool) -> None:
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

    async def _read(self, path: Path | None, pool: TokenizerPool) -> None:
        # Each worker has one batch to encode and one waiting, which bounds the memory.
        ahead = 2 * status_of(pool).size
        options = self._options
        with open_input(path) as file:
            wanted = Wanted(options.field, tuple(filter(None, options.columns)))
            batches = read_batches(file, path, options.format, wanted, self._warn_once)
            while True:
                try:
                    batch = await asyncio.to_thread(next, batches, None)
                except InvalidInput as error:
                    raise InvalidInput(
                        f"{path or 'Standard input'}: {error}", param="input"
                    ) from None
                if batch is None:
                    break
                task = asyncio.create_task(
                    run(pool, encode_batch, batch, options, chars=batch.chars)
                )
                bytes_read = self._bytes_of_earlier_files + file.bytes_read
                self._running.append(_Running(path, batch, bytes_read, task))
                if len(self._running) > ahead:
                    await self._finish_oldest()
            self._bytes_of_earlier_files += file.bytes_read

    async def _finish_oldest(self) -> None:
        path, batch, bytes_read, task = self._running.popleft()
        try:
            encoded = await task
        except PoolError as error:
            first = self._place(path, batch, batch.numbers[0])
            raise PoolError(f"{first} to {batch.numbers[-1]}: {error}") from error
        if encoded.bad:
            number, reason, _ = encoded.bad[0]
            self._first_fault = self._first_fault or f"{self._place(path, batch, number)}: {reason}"
            if self._write_bad is None:
                raise InvalidInput(self._first_fault, param="input")
            lines = [_bad_line(path, batch, bad) for bad in encoded.bad]
            await asyncio.to_thread(self._write_bad, b"".join(lines))
        for warning, number in encoded.warnings.items():
            self._warn_once(warning, f"{self._place(path, batch, number)}: ")
        if self._write_rows:
            await asyncio.to_thread(self._write_rows, encoded.data)
        totals = self._totals
        totals.lengths.update(encoded.lengths)
        totals.tokens += encoded.tokens
        totals.training.add(encoded.training)
        totals.shown += [(self._place(path, batch, n), each) for n, each in encoded.shown.items()]
        del totals.shown[self._options.shown :]
        totals.bad_records += len(encoded.bad)
        totals.bytes_read = bytes_read
        self._report(totals)

    def _place(self, path: Path | None, batch: RecordBatch, number: int) -> str:
        if len(self._files.inputs) == 1:
            return f"{batch.unit.title()} {number}"
        return f"{path or 'Standard input'}, {batch.unit} {number}"

    def _warn_once(self, warning: str, place: str = "") -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            self._warn(place + warning)


def _bad_line(path: Path | None, batch: RecordBatch, bad: BadRecord) -> bytes:
    entry = {"file": str(path or "-"), batch.unit: bad.number, "reason": bad.reason}
    # The standard library's JSON can hold what is not UTF-8, as escapes.
    return json.dumps(entry | {"content": bad.record}, default=repr).encode() + b"\n"
