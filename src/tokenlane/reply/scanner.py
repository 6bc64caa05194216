"""Finds markers in raw text, and the text that could still become one.

Every slot and every run of whitespace in a marker is bounded, so what is held back is too.

One text scanner also matches by id. Decoded text never holds a surrogate, so a surrogate can be
the sentinel of a sampled marker token, and no spelled-out copy of that token can pass for it. Text
that may hold sentinels is "raw", and is spelled out before a caller sees it.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Literal, NamedTuple

from tokenlane.model.pipeline import AddedToken
from tokenlane.reply.formats.patterns import SLOT
from tokenlane.tokenizer.literals import any_of

# Only low surrogates are used. Two in a row never make a pair, so raw text survives JSON.
CODES = range(0xDC00, 0xDFFF)
# The same, for use inside a character class.
SENTINELS = "\udc00-\udffe"
# This is the sentinel of a special token that is left out. It has no text, but it ends a name.
GAP = "\udfff"
# A model can also write a surrogate as a JSON escape. It must not reach a caller.
_STRAYS = dict.fromkeys(range(0xD800, 0xE000), "\ufffd") | {ord(GAP): ""}
SPACES = " \t\r\n"
_OPTIONAL = {" ": f"[{SPACES}]{{0,32}}+", "\n": "\n?", "quote": "[\"']?"}
_FENCE = re.compile(r"```\w*")
_NAME = r"\w./:\-"
# For each slot: its characters, and how many it takes.
_SLOTS = {
    "name": (f"[{_NAME}]", "{1,128}"),
    "id": (r"[\w\-]", "{1,64}"),
    "key": (f'[^<>"\n{SENTINELS}]', "{1,128}"),
    "skip": (f"[^\n{SENTINELS}]", "{0,64}?"),
}
Action = Literal[
    "think",
    "answer",
    "drop",
    "mention",
    "draft",
    "call",
    "close",
    "leave",
    "pair",
    "end_value",
    "maybe_close",
    "doubt",
]
# What only the parser can tell, from the tools and from what it has read: see `parser_state.py`.
Condition = Literal[
    "plausible_name",
    "declared_name",
    "garbled_name",
    "new_key",
    "same_key",
    "whole_value",
    "not_text",
    "has_reasoned",
    "has_not_reasoned",
    "mentions_opener",
]


class Sentinels:
    """The sentinels of the added tokens that a format's markers are made of."""

    def __init__(self, added_tokens: Iterable[AddedToken], markers: Iterable[str]) -> None:
        listed = " ".join(markers)
        tokens = [token for token in added_tokens if is_part_of(token, listed)]
        codes = list(zip(CODES, tokens, strict=False))
        self.by_id = {token.id: chr(code) for code, token in codes}
        self._by_content = {token.content: chr(code) for code, token in codes}
        self._contents = re.compile(any_of(self._by_content))
        self._spellings = _STRAYS | {code: token.content for code, token in codes}
        skipped = {code: "" for code, token in codes if token.special}
        self._plain_spellings = self._spellings | skipped

    def as_sampled(self, marker: str) -> str:
        """A format's marker as it looks when its tokens are sampled."""
        return self._contents.sub(lambda found: self._by_content[found[0]], marker)

    def spell(self, raw: str, skip_special_tokens: bool = False) -> str:
        if raw.isascii():
            return raw
        return raw.translate(self._plain_spellings if skip_special_tokens else self._spellings)


def is_part_of(token: AddedToken, markers: str) -> bool:
    """A token with whitespace in it is never a marker, since whitespace in one is optional."""
    return token.content in markers and token.content.split() == [token.content]


class Rule(NamedTuple):
    """A marker, and what the parser does on it."""

    action: Action
    pattern: str
    body: str = ""
    # It matches only where one of these follows, which is left unread.
    before: tuple[str, ...] = ()
    # Whether it also matches where the reply ends too early to tell.
    or_end: bool = False
    when: Condition | None = None
    # For the head of a call: names that make it no call, and the word that precedes a name.
    not_named: tuple[str, ...] = ()
    namespace: str = ""


class Marker:
    """A rule, compiled for one tokenizer."""

    def __init__(self, rule: Rule, sentinels: Sentinels) -> None:
        self.rule = rule
        self.action = rule.action
        pattern = rule.pattern.rstrip(" \n")
        # Whitespace after a marker is dropped as it comes, so that the marker acts at once.
        self.padding = rule.pattern[len(pattern) :]
        # With no word in it, as Llama's "{", a marker could as well begin an ordinary answer.
        self.is_weak = not any(map(str.isalpha, _FENCE.sub("", SLOT.sub("", pattern))))
        atoms = _atoms(pattern, sentinels)
        followers = [_atoms(f" {text.strip()}", sentinels) for text in rule.before]
        lookahead = _lookahead(atoms, followers, rule.or_end)
        self.whole = "".join(map(_whole, atoms)) + lookahead
        self._with_groups = _with_groups(atoms) + lookahead
        # Most markers are misspellings that never come, so each is compiled when it is first tried.
        self.regex: re.Pattern[str] | None = None
        self.partial = partial(_partial, atoms, followers)
        first = next(at for at, atom in enumerate(atoms) if atom not in _OPTIONAL)
        self.first_chars = "".join(atoms[: first + 1]).replace(" ", SPACES)

    def compile(self) -> re.Pattern[str]:
        self.regex = re.compile(self._with_groups)
        return self.regex


Found = tuple[Marker, re.Match[str]]


class Scanner:
    """The earliest marker wins, and of two that start together, the first listed."""

    def __init__(self, rules: Iterable[Rule], sentinels: Sentinels, anchored: bool) -> None:
        self._markers = [Marker(rule, sentinels) for rule in dict.fromkeys(rules)]
        self.first_chars = frozenset("".join(marker.first_chars for marker in self._markers))
        whole = re.compile("|".join(marker.whole for marker in self._markers) or "(?!)")
        self._find_whole = whole.match if anchored else whole.search
        self._is_anchored = anchored

    @cached_property
    def _find_partial(self) -> Callable[[str], re.Match[str] | None]:
        """This is the slowest to compile, and a text that comes whole does not need it."""
        starts = re.compile("|".join(marker.partial() for marker in self._markers) or "(?!)")
        return starts.match if self._is_anchored else starts.search

    def find(self, text: str, final: bool) -> tuple[int, bool]:
        """How much of the text is surely no marker, and whether a whole one follows that."""
        start = None if final else self._find_partial(text)
        hold = start.start() if start else len(text)
        whole = self._find_whole(text) if hold else None
        if whole and whole.start() < hold:
            return whole.start(), True
        return hold, False

    def match(
        self, text: str, at: int, holds: Callable[[Rule, re.Match[str]], bool]
    ) -> Found | None:
        """The first marker at this place whose condition holds."""
        for marker in self._markers:
            match = (marker.regex or marker.compile()).match(text, at)
            if match and (marker.rule.when is None or holds(marker.rule, match)):
                return marker, match
        return None


def _atoms(pattern: str, sentinels: Sentinels) -> list[str]:
    """Single characters, and the names of slots."""
    atoms: list[str] = []
    for at, part in enumerate(SLOT.split(pattern)):
        atoms += [part] if at % 2 else sentinels.as_sampled(part)
    atoms = list(_with_lax_tags(atoms))
    while atoms[-1] in _OPTIONAL:
        atoms.pop()
    return atoms


def _with_lax_tags(atoms: list[str]) -> Iterator[str]:
    """Quotes and spaces inside a tag do not matter. A marker such as `<|end|>` is no tag."""
    in_tag = False
    for last, atom, following in zip(["", *atoms], atoms, [*atoms[1:], ""], strict=False):
        if atom == "<":
            in_tag = following != "|"
        if in_tag and atom == "=":
            yield from (" ", "=", " ") if following == '"' else (" ", "=", " ", "quote")
        elif in_tag and atom == '"':
            yield "quote"
        elif atom == ">" and in_tag and last in _SLOTS:
            yield from ("quote", " ", ">")
        elif atom == ">" and (in_tag or "<" not in atoms) and (last.isalpha() or last == '"'):
            yield from (" ", ">")
        elif in_tag and (atom == "<" or (last, atom) == ("<", "/")):
            yield from (atom, " ")
        else:
            yield atom
        if atom == ">":
            in_tag = False


def _whole(atom: str) -> str:
    return "".join(_SLOTS[atom]) if atom in _SLOTS else _OPTIONAL.get(atom) or re.escape(atom)


def _with_groups(atoms: list[str]) -> str:
    """A name that a head repeats is read where it first stands."""
    parts = list(map(_whole, atoms))
    for slot in ("name", "id", "key"):
        if slot in atoms:
            at = atoms.index(slot)
            parts[at] = f"(?P<{slot}>{parts[at]})"
    return "".join(parts)


def _lookahead(atoms: list[str], followers: list[list[str]], or_end: bool) -> str:
    # A name at the end is whole once something follows it, other than more words.
    name_end = f"(?= ?[^ {_NAME}])" if atoms[-1] == "name" else ""
    choices = ["".join(map(_whole, follower)) for follower in followers]
    if or_end:
        choices += [_partial(follower, []) for follower in followers]
    return f"{name_end}(?={'|'.join(choices)})" if choices else name_end


def _partial(atoms: list[str], followers: list[list[str]]) -> str:
    """Matches the beginning of a marker at the end of a text: each atom may meet the end."""
    end = r"\Z"
    if followers:
        end = f"(?:{'|'.join(_partial(follower, []) for follower in followers)})"
    elif atoms[-1] == "name":
        atoms = [*atoms, " "]
    elif atoms[-1] not in _SLOTS:
        atoms = atoms[:-1]
    steps = [_OPTIONAL.get(atom) or f"(?:{_whole(atom)}|\\Z)" for atom in atoms]
    return "".join(steps) + end
