"""The two files of a bulk job."""

import io
import os
import select
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from tokenlane.errors import InvalidInput

# These name a descriptor that is already open, even where a plain file is behind it.
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")


class _Source(io.FileIO):
    """A file whose reads can be called off. Otherwise Ctrl-C would wait for a silent pipe."""

    called_off = False

    def readinto(self, buffer: Any) -> int | None:
        while os.name == "posix" and not select.select([self], [], [], 0.1)[0]:
            if self.called_off:
                return 0
        return super().readinto(buffer)


@contextmanager
def open_input(path: Path | None) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 come through as surrogates, so that their line can be named."""
    try:
        source = _Source(path or standard_input().fileno(), closefd=path is not None)
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.", param="input") from error
    with io.TextIOWrapper(io.BufferedReader(source), "utf-8-sig", "surrogateescape", "\n") as file:
        try:
            yield file
        finally:
            source.called_off = True


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise InvalidInput("Standard input is closed. Name a file.", param="input")
    return sys.stdin.buffer


def position(file: TextIO) -> int:
    return file.buffer.tell() if file.seekable() else 0


@contextmanager
def open_output(path: Path | None, source: Path | None) -> Iterator[Callable[[bytes], None]]:
    """A function that writes. A file gets its name only when the block ends without an error."""
    with ExitStack() as cleanup:
        with _writing(path):
            final = _file_to_replace(path, source) if path else None
            draft = _draft_of(final) if final else None
            file = open(draft or path or sys.stdout.fileno(), "ab", closefd=bool(path))  # noqa: SIM115
        if draft:
            cleanup.callback(draft.unlink, missing_ok=True)
        cleanup.callback(_close, file.close)

        def write(data: bytes) -> None:
            with _writing(path):
                file.write(data)
                file.flush()

        yield write
        if draft and final:
            with _writing(path):
                os.fsync(file.fileno())
                file.close()
                with suppress(FileNotFoundError):
                    shutil.copymode(final, draft)
                draft.replace(final)


def _file_to_replace(path: Path, source: Path | None) -> Path | None:
    """None for a device or a pipe, which is written to as it is."""
    if os.path.abspath(path).startswith(_DESCRIPTORS) or (path.exists() and not path.is_file()):
        return None
    if source and path.exists() and path.samefile(source):
        raise InvalidInput(f"{path} is the input too. Choose another --output.", param="output")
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
        raise InvalidInput(f"Cannot write {name}: {error.strerror}.", param="output") from error
