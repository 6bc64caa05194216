"""Finds markers in raw text, and the text that could still become one.

Every slot and every run of whitespace in a marker is bounded, so what is held back is too.
"""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from tokenlane.formats.patterns import SLOT
from tokenlane.reply.stand_ins import STAND_INS, StandIns

SPACES = " \t\r\n"
_OPTIONAL = {" ": f"[{SPACES}]{{0,32}}+", "\n": "\n?"}
_NAME = r"\w./:\-"
# For each slot: its characters, and how many it takes.
_SLOTS = {
    "name": (f"[{_NAME}]", "{1,128}"),
    "id": (r"[\w\-]", "{1,64}"),
    "key": (f'[^<>"\n{STAND_INS}]', "{1,128}"),
    "skip": (f"[^\n{STAND_INS}]", "{0,64}?"),
}

Action = Literal[
    "think", "answer", "drop", "call", "json_list", "close", "leave", "pair", "end_value"
]


class Rule(NamedTuple):
    """A marker, and what the parser does on it."""

    action: Action
    pattern: str
    body: str = ""
    # Matches only where this follows, which is left unread.
    before: str = ""


class Marker:
    """A rule, compiled for one tokenizer."""

    def __init__(self, rule: Rule, stand_ins: StandIns) -> None:
        self.action, self.body = rule.action, rule.body
        pattern = rule.pattern.rstrip(" \n")
        # Whitespace after a marker is dropped as it comes, so that the marker acts at once.
        self.padding = rule.pattern[len(pattern) :]
        # With no word in it, as Llama's "{", a marker could as well begin an ordinary answer.
        self.is_weak = not any(map(str.isalpha, SLOT.sub("", pattern)))
        atoms, ahead = _atoms(pattern, stand_ins), _atoms(rule.before.rstrip(" \n"), stand_ins)
        self.regex = re.compile("".join(map(_capturing, atoms)) + _lookahead(atoms, ahead))
        self.partial = _partial(atoms + ahead)
        first = next(at for at, atom in enumerate(atoms) if atom not in _OPTIONAL)
        self.first_chars = "".join(atoms[: first + 1]).replace(" ", SPACES)


class Scanner:
    """The earliest marker wins, and of two that start together, the first listed."""

    def __init__(self, rules: Iterable[Rule], stand_ins: StandIns, anchored: bool) -> None:
        self._markers = [Marker(rule, stand_ins) for rule in dict.fromkeys(rules)]
        self.first_chars = frozenset("".join(marker.first_chars for marker in self._markers))
        wholes = [re.sub(r"\(\?P<\w+>", "(?:", marker.regex.pattern) for marker in self._markers]
        whole = re.compile("|".join(wholes) or "(?!)")
        partial = re.compile("|".join(marker.partial for marker in self._markers) or "(?!)")
        self._find_whole = whole.match if anchored else whole.search
        self._find_partial = partial.match if anchored else partial.search

    def find(self, text: str, final: bool) -> tuple[int, tuple[Marker, re.Match[str]] | None]:
        """How much of the text is surely no marker, and the marker that follows it, if whole."""
        partial = None if final else self._find_partial(text)
        hold = partial.start() if partial else len(text)
        whole = self._find_whole(text)
        if whole and (start := whole.start()) < hold:
            for marker in self._markers:
                if match := marker.regex.match(text, start):
                    return start, (marker, match)
        return hold, None


def _atoms(pattern: str, stand_ins: StandIns) -> list[str]:
    """Single characters, and the names of slots."""
    parts = enumerate(SLOT.split(pattern))
    return [
        atom for at, part in parts for atom in ([part] if at % 2 else stand_ins.as_sampled(part))
    ]


def _whole(atom: str) -> str:
    return "".join(_SLOTS[atom]) if atom in _SLOTS else _OPTIONAL.get(atom) or re.escape(atom)


def _capturing(atom: str) -> str:
    return f"(?P<{atom}>{_whole(atom)})" if atom in ("name", "id", "key") else _whole(atom)


def _lookahead(atoms: list[str], ahead: list[str]) -> str:
    if ahead:
        return f"(?={''.join(map(_whole, ahead))})"
    # A name at the end is whole once something follows it, other than more words.
    return f"(?= ?[^ {_NAME}])" if atoms[-1] == "name" else ""


def _partial(atoms: list[str]) -> str:
    """Matches the beginning of a marker at the end of a text: each atom may meet the end."""
    if atoms[-1] == "name":
        atoms = [*atoms, " "]
    elif atoms[-1] not in _SLOTS:
        atoms = atoms[:-1]
    return "".join(f"(?:{_whole(atom)}|\\Z)" for atom in atoms) + r"\Z"
