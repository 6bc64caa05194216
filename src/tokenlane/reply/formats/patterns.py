"""The notation of formats: what a model writes, with slots for what varies.

A pattern is a head, one body slot and a tail, as in `<function={name}>{arguments}</function>`.
Whitespace is always optional: a space stands for any run of it, and a newline for one newline.
"""

import re
from typing import NamedTuple

# Short slots, which are part of a marker.
SLOT = re.compile(r"\{(name|id|key|skip)\}")
_BODY = re.compile(
    r"\{(text|calls|call|arguments|pairs|elements|keywords|object|value|string|json)\}"
)
# A pattern that begins with this counts only before any content.
AT_START = "^"
# The name of each element of a list, inside `{elements}`.
LIST_ITEM = "item"


class Pattern(NamedTuple):
    head: str
    body: str
    tail: str


def split(pattern: str) -> Pattern:
    return Pattern(*_BODY.split(pattern))


def tag_prefix(call: str) -> str:
    """What stands before each tag of `{elements}`: the same as before the call's closing tag."""
    return split(call).tail.rpartition("</")[0].strip()


def bodies(pattern: str) -> list[str]:
    return _BODY.findall(pattern)


def words(pattern: str) -> list[str]:
    """The literal runs of a pattern."""
    return _BODY.sub(" ", SLOT.sub(" ", pattern.removeprefix(AT_START))).split()
