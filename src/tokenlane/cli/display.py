"""Printing: plain for a pipe, and in colour for a terminal."""

import json
import sys
from collections.abc import Sequence
from itertools import cycle

from rich.console import Console
from rich.text import Text

from tokenlane.chat.renderer import Renderer, control_ids
from tokenlane.reply.detokenizer import TextDecoder
from tokenlane.tokenizer.tokenizer import core_of

_COLOURS = [f"black on {colour}" for colour in ("#b5d8f7", "#c4ebb4", "#fbe3a1", "#f6c1d4")]
_CONTROL = "bold white on #6b3fa0"
# A caller's text must not drive the terminal, so control characters show as their escapes.
_ESCAPES = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code not in (9, 10)
}


def print_json(value: object) -> None:
    print(json.dumps(value))


def warn(message: str) -> None:
    print(f"tokenlane: warning: {message}", file=sys.stderr)


def print_exactly(text: str) -> None:
    sys.stdout.buffer.write(text.encode())


def print_coloured(renderer: Renderer, ids: Sequence[int]) -> None:
    core = core_of(renderer.tokenizer)
    control = control_ids(renderer)
    coloured = Text()
    decoder = TextDecoder(core, (), False)
    for token_id, colour in zip(ids, cycle(_COLOURS), strict=False):
        text = decoder.push(token_id).translate(_ESCAPES).replace("\n", "↵\n")
        coloured.append(text, _CONTROL if token_id in control else colour)
    Console(soft_wrap=True).print(coloured.append(decoder.flush()))
