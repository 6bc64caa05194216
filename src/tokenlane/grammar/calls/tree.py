"""The nodes that a grammar is built from. A node may stand in several places of a tree."""

import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from tokenlane.tokenizer.literals import any_of

# The first and the last code point of a run of characters.
Range = tuple[int, int]
MAX_SPACES = 32


class Inexpressible(Exception):
    """A tool has a name or a schema that this format's grammar cannot hold a reply to."""


@dataclass(frozen=True, eq=False)
class Fixed:
    """An added token in a marker must be sampled as that token, since the parser reads it by id."""

    text: str
    is_marker: bool = False


@dataclass(frozen=True, eq=False)
class Chars:
    """One character."""

    ranges: tuple[Range, ...]

    def without(self, chars: "str | Chars") -> "Chars":
        ranges = self.ranges
        for low, high in (one_of(chars) if isinstance(chars, str) else chars).ranges:
            halves = [
                half
                for first, last in ranges
                for half in ((first, min(last, low - 1)), (max(first, high + 1), last))
            ]
            ranges = tuple((first, last) for first, last in halves if first <= last)
        return Chars(ranges)


@dataclass(frozen=True, eq=False)
class Sequence:
    nodes: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Alternatives:
    nodes: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    node: "Node"
    least: int = 0
    most: int | None = None


@dataclass(frozen=True, eq=False)
class Lexeme:
    """Plain text and characters that are matched as one regular expression, which is quicker."""

    node: "Node"


@dataclass(frozen=True, eq=False)
class Json:
    schema: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Free:
    """Any text that holds none of the `excluded` strings, and then the marker `closer`."""

    excluded: tuple[str, ...]
    closer: str = ""
    # The text must also match this, and have so many characters.
    shape: "Node | None" = None
    shortest: int = 0
    longest: int | None = None
    # Whether it may hold added tokens, besides those in `excluded`.
    has_tokens: bool = False


@dataclass(frozen=True, eq=False)
class OtherToken:
    """An added token that is no part of `excluded`, for a library to which tokens are not text."""

    excluded: tuple[str, ...]


@dataclass(eq=False)
class Recursive:
    """A node that may hold itself, so its `node` can be set after it is made."""

    node: "Node"


Node = (
    Fixed | Chars | Sequence | Alternatives | Repeat | Lexeme | Json | Free | OtherToken | Recursive
)


def one_of(chars: str) -> Chars:
    return Chars(tuple((ord(char), ord(char)) for char in sorted(set(chars))))


def sequence(*nodes: Node) -> Node:
    kept = tuple(node for node in nodes if node is not EMPTY)
    return Sequence(kept) if len(kept) > 1 else next(iter(kept), EMPTY)


def choice(nodes: Iterable[Node]) -> Node:
    listed = tuple(dict.fromkeys(nodes))
    if not listed:
        raise Inexpressible("no value fits it")
    return Alternatives(listed) if len(listed) > 1 else listed[0]


def optional(node: Node) -> Node:
    return Repeat(node, 0, 1)


def separated(item: Node, separator: Node, least: int = 1, most: int | None = None) -> Node:
    if most == 0:
        return EMPTY
    if most == 1:
        return item if least else optional(item)
    more = Repeat(sequence(separator, item), max(least - 1, 0), most and most - 1)
    return sequence(item, more) if least else optional(sequence(item, more))


def other_start(words: Iterable[str], alphabet: Chars) -> Node:
    """Text up to its first character that shows it to begin with none of the words."""
    ways: list[Node] = []
    listed = sorted(set(words))
    for char, group in groupby(listed, key=lambda word: word[0]):
        rests = [word[1:] for word in group]
        if all(rests):
            ways.append(sequence(Fixed(char), other_start(rests, alphabet)))
    return choice([*ways, alphabet.without("".join(word[0] for word in listed))])


def tokens_in(marker: str, added_ids: Mapping[str, int]) -> list[str]:
    return [token for token in added_ids if token in marker and token.split() == [token]]


def pieces(marker: str, added_ids: Mapping[str, int]) -> list[str | int]:
    """A marker as runs of plain text and the ids of added tokens."""
    tokens = any_of(tokens_in(marker, added_ids))
    return [
        added_ids[node] if at % 2 else node
        for at, node in enumerate(re.split(f"({tokens})", marker))
        if node
    ]


EMPTY = Fixed("")
ANY_CHAR = Chars(((0, 0xD7FF), (0xE000, sys.maxunicode)))
CONTROLS = Chars(((0, 0x1F), (0x7F, 0x7F)))
# With unbounded whitespace, a model can write blank lines until it runs out of tokens.
SPACES = Repeat(one_of(" \n"), 0, MAX_SPACES)
