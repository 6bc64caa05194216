"""The literal parts of a format's patterns, as a grammar spells them."""

import re
from collections.abc import Mapping

from tokenlane.constraints.calls.parts import SPACES, Part, Text, optional, sequence
from tokenlane.formats.patterns import AT_START, SLOT

_WHITESPACE = re.compile(r"(\s+)")
_NEWLINE = Text("\n")
_SPACE = Text(" ")


def spelled(pattern: str, slots: Mapping[str, Part] = {}) -> Part:
    """Any whitespace that the parser takes is allowed, except that a tag stays on one line."""
    parts: list[Part] = []
    before = ""
    for at, run in enumerate(SLOT.split(pattern.removeprefix(AT_START))):
        if at % 2:
            parts.append(slots[run])
            continue
        for word in filter(None, _WHITESPACE.split(run)):
            if not word.isspace():
                parts.append(Text(word, True))
            elif " " not in word:
                parts += [optional(_NEWLINE)] * len(word)
            elif before.count("<") > before.count(">"):
                # A word that follows another inside a tag needs its space.
                parts.append(
                    _SPACE if before[-1].isalnum() or before[-1] == '"' else optional(_SPACE)
                )
            else:
                parts.append(SPACES)
            before += word
    return sequence(*parts)
