"""Text in and out: reading what a command names, and printing for a pipe or a terminal."""

import json
import os
import sys
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from rich.console import Console
from rich.text import Text

from tokenlane.chat.renderer import Renderer, control_ids
from tokenlane.datasets.inputs import standard_input
from tokenlane.errors import InvalidInput
from tokenlane.reply.detokenizer import TextDecoder
from tokenlane.tokenizer.tokenizer import core_of

_COLOURS = [f"black on {colour}" for colour in ("#b5d8f7", "#c4ebb4", "#fbe3a1", "#f6c1d4")]
_CONTROL = "bold white on #6b3fa0"
# A caller's text must not drive the terminal, so control characters show as their escapes.
_ESCAPES = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code not in (9, 10)
}


def read_input(given: str | None, file: Path | None) -> str:
    """An argument, or else a file, or else standard input. Line ends are kept as they are."""
    if given is not None and file is not None:
        raise InvalidInput("Give the input as an argument or with --file, not both.", param="file")
    if given is not None and given != "-":
        if os.path.isfile(given):
            warn(f"{given} is taken as text. To read the file of that name, pass it with --file.")
        return given
    try:
        data = file.read_bytes() if file else standard_input().read()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InvalidInput(f"Cannot read {file}: {error.strerror}.", param="file") from error
    except UnicodeDecodeError as error:
        raise InvalidInput(
            f"{file or 'Standard input'} is not {error.encoding.upper()} (byte {error.start}). "
            "Convert it to UTF-8.",
            param="file",
        ) from error


def print_json(value: object) -> None:
    print(json.dumps(value))


def warn(message: str) -> None:
    print(f"tokenlane: warning: {message}", file=sys.stderr)


def printable(text: str) -> str:
    return text.translate(_ESCAPES)


def print_exactly(text: str) -> None:
    sys.stdout.buffer.write(text.encode())


def print_coloured(renderer: Renderer, ids: Sequence[int]) -> None:
    core = core_of(renderer.tokenizer)
    control = control_ids(renderer)
    coloured = Text()
    decoder = TextDecoder(core, (), False)
    for token_id, colour in zip(ids, cycle(_COLOURS), strict=False):
        text = printable(decoder.push(token_id)).replace("\n", "↵\n")
        coloured.append(text, _CONTROL if token_id in control else colour)
    Console(soft_wrap=True).print(coloured.append(decoder.flush()))
