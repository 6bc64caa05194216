"""Writing rows in the format that a file's name asks for, and naming the file only when whole."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tokenlane.datasets.formats import format_of, is_compressed, through_compression
from tokenlane.datasets.parquet_output import ParquetOutput
from tokenlane.errors import InvalidInput

# These name a descriptor that is already open, even where a plain file is behind it.
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")


@contextmanager
def open_output(
    path: Path | None, inputs: Sequence[Path | None], columns: tuple[str, ...] = ()
) -> Iterator[Callable[[bytes], None]]:
    """A function that writes JSON Lines. A path of None is standard output.

    A file gets its name only when the block ends without an error. `columns` is for Parquet.
    """
    if path and format_of(path) == "parquet" and is_compressed(path):
        raise InvalidInput(
            f"Parquet compresses itself. Name the output {path.stem}.", param="output"
        )
    with ExitStack() as cleanup:
        with _writing(path):
            final = _file_to_replace(path, inputs) if path else None
            draft = _draft_of(final) if final else None
            file = open(draft or path or sys.stdout.fileno(), "ab", closefd=bool(path))  # noqa: SIM115
        if draft:
            cleanup.callback(draft.unlink, missing_ok=True)
        cleanup.callback(_close, file.close)
        stream: BinaryIO | ParquetOutput
        if format_of(path) == "parquet":
            stream = ParquetOutput(file, columns)
        else:
            stream = through_compression(file, path, "wb")
        cleanup.callback(_close, stream.close)

        def write(data: bytes) -> None:
            with _writing(path):
                stream.write(data)
                file.flush()

        yield write
        with _writing(path):
            if isinstance(stream, ParquetOutput):
                stream.finish()
            stream.close()
            file.close()
            if draft and final:
                _put_in_place(draft, final)


def _put_in_place(draft: Path, final: Path) -> None:
    with open(draft, "ab") as file:
        os.fsync(file.fileno())
    with suppress(FileNotFoundError):
        shutil.copymode(final, draft)
    draft.replace(final)


def _file_to_replace(path: Path, inputs: Sequence[Path | None]) -> Path | None:
    """None for a device or a pipe, which is written to as it is."""
    if os.path.abspath(path).startswith(_DESCRIPTORS) or (path.exists() and not path.is_file()):
        return None
    if path.exists() and any(
        os.path.exists(each) and path.samefile(each) for each in inputs if each
    ):
        raise InvalidInput(f"{path} is the input too. Write to another place.", param="output")
    return Path(os.path.realpath(path))


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name:.50}.{os.urandom(4).hex()}.partial")


def _close(close: Callable[[], None]) -> None:
    with suppress(OSError):  # It would only repeat the error of the last write.
        close()


@contextmanager
def _writing(path: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = path or "standard output"
        cause = error.strerror or error
        raise InvalidInput(f"Cannot write {name}: {cause}.", param="output") from error
