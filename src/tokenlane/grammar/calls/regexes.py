"""A schema's `pattern`, its `format` and the bounds of an integer, as nodes."""

import re
from collections import deque
from collections.abc import Callable

from tokenlane.grammar.calls.tree import (
    ANY_CHAR,
    EMPTY,
    Alternatives,
    Chars,
    Inexpressible,
    Node,
    Repeat,
    Sequence,
    choice,
    one_of,
    sequence,
)

_CHAR = r"\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\.|."
_TOKEN = re.compile(
    rf"\[(?:[^]\\]|\\.)*]|\(\?(?::|P?<\w+>)|(?:[*+?]|\{{\d+(?:,\d*)?}})\??|{_CHAR}", re.DOTALL
)
_RANGE = re.compile(rf"({_CHAR})(?:-(?!\\[dwsDWS])({_CHAR}))?", re.DOTALL)
_COUNT = re.compile(r"\{(\d+)(,?)(\d*)}\??")
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v"}
_CLASSES = {
    "d": Chars(((0x30, 0x39),)),
    "w": Chars(((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A))),
    "s": one_of(" \t\n\r\f\v"),
}

_DATE = (
    r"[1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|[1-9]\d(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_URI_CHAR = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
# Each takes the everyday spellings of its format, and nothing that is invalid.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": r"P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D|)"
    r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)|\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)",
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": rf"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}"
    rf"|({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,2}})?::({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,3}})?",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//[\w.-]*(:\d{{1,5}})?([/?]{_URI_CHAR}*)?|\w{_URI_CHAR}*)"
    rf"(#{_URI_CHAR}*)?",
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}


def regex(source: str) -> Node:
    """The texts that match as a whole."""
    tokens = deque(_TOKEN.findall(source))
    node = _alternatives(tokens)
    if tokens:
        raise Inexpressible(f"its pattern {source!r:.60} has a stray bracket")
    return node


def pattern(source: str) -> Node:
    """A schema's pattern may match anywhere in a string, unless it is anchored."""
    if "|" in source and ("^" in source or "$" in source):
        return regex(source)  # An anchor may hold for one branch only, so all are anchored.
    before = EMPTY if "^" in _TOKEN.findall(source) else Repeat(ANY_CHAR)
    after = EMPTY if "$" in _TOKEN.findall(source) else Repeat(ANY_CHAR)
    return sequence(before, regex(source), after)


def with_chars(node: Node, change: Callable[[Chars], Node]) -> Node:
    """A regular expression in which each set of characters is changed."""
    match node:
        case Chars():
            return change(node)
        case Sequence(nodes) | Alternatives(nodes):
            return type(node)(tuple(with_chars(inner, change) for inner in nodes))
        case Repeat(inner, least, most):
            return Repeat(with_chars(inner, change), least, most)
    return node


def integers(low: int, high: int) -> str:
    """A regular expression for the integers from `low` to `high`."""
    return "|".join(decimals(low, high, 0))


def decimals(low: int, high: int, places: int) -> list[str]:
    """Regular expressions for the integers in a range, with a point before their last `places`."""
    negative = [f"-{way}" for way in _naturals(max(-high, 1), -low, places)]
    return negative + _naturals(max(low, 0), high, places)


def _naturals(low: int, high: int, places: int) -> list[str]:
    """Each step takes the largest run of numbers that differ only in their last digits."""
    ways = []
    while low <= high:
        free = 0
        while low % 10 ** (free + 1) == 0 and low + 10 ** (free + 1) - 1 <= high:
            if not low and free == places:  # No zero leads the whole part.
                break
            free += 1
        lead, first = divmod(low // 10**free, 10)
        last = min(9, first + (high - low + 1) // 10**free - 1)
        digits = [*str(lead or ""), f"[{first}-{last}]", *[r"\d"] * free]
        digits[:0] = "0" * (places + 1 - len(digits))
        if places:
            digits.insert(-places, r"\.")
        ways.append("".join(digits))
        low += (last - first + 1) * 10**free
    return ways


def _alternatives(tokens: deque[str]) -> Node:
    branches: list[list[Node]] = [[]]
    while tokens and tokens[0] != ")":
        token = tokens.popleft()
        branch = branches[-1]
        if token == "|":
            branches.append([])
        elif count := _count(token):
            if not branch:
                raise Inexpressible("its pattern has flags or a lookaround")
            branch[-1] = Repeat(branch[-1], *count)
        elif token.startswith("("):
            branch.append(_alternatives(tokens))
            if not tokens:
                raise Inexpressible("its pattern has an unclosed bracket")
            tokens.popleft()
        elif token not in ("^", "$"):
            branch.append(_atom(token))
    return choice(sequence(*branch) for branch in branches)


def _count(token: str) -> tuple[int, int | None] | None:
    if found := _COUNT.fullmatch(token):
        least, comma, most = found.groups()
        return int(least), (int(most) if most else None) if comma else int(least)
    return _COUNTS.get(token[0])


def _atom(token: str) -> Chars:
    if token == ".":
        return ANY_CHAR.without("\n\r")
    if len(token) == 1 or not token.startswith("["):
        return _single(token)
    inside = token[1:-1]
    outside = ANY_CHAR
    for first, last in _RANGE.findall(inside.removeprefix("^")):
        chars = _single(first)
        if last:
            chars = Chars(((chars.ranges[0][0], _single(last).ranges[0][1]),))
        outside = outside.without(chars)
    return outside if inside.startswith("^") else ANY_CHAR.without(outside)


def _single(token: str) -> Chars:
    if len(token) > 2:
        return one_of(chr(int(token[2:], 16)))
    letter = token[-1]
    if len(token) == 1 or not letter.isalnum():
        return one_of(letter)
    if letter in _ESCAPES:
        return one_of(_ESCAPES[letter])
    if letter.lower() not in _CLASSES:
        raise Inexpressible(f"its pattern has {token}")
    return _CLASSES.get(letter) or ANY_CHAR.without(_CLASSES[letter.lower()])
