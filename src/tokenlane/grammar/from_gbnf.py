"""llama.cpp's GBNF, rewritten as Lark.

llguidance's own converter garbles `\\u00e9`, and its `.` takes no newline. It also splits a grammar
without recursion into greedy lexemes, so that `word "s"` matches nothing.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import NoReturn

from tokenlane.errors import InvalidInput
from tokenlane.grammar.refusals import Unsupported

_BLANK = r"(?:\s|#[^\r\n]*+)*+"
_NAME = re.compile(r"[\w-]+")
_FIRST_RULE = re.compile(rf"{_BLANK}[\w-]+\s*::=")
_TOKEN = re.compile(
    _BLANK + r'(::=|[\w-]+|"(?:[^"\\]|\\.)*+"|\[(?:[^]\\]|\\.)*+]|\{[\d\s,]+}|.|\Z)', re.DOTALL
)
_CHAR = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|\\.|."
_RANGE = re.compile(f"({_CHAR})(?:-({_CHAR}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{char: char for char in '\\"[]-'}}


def is_gbnf(grammar: object) -> bool:
    """Lark has no `::=`."""
    return isinstance(grammar, str) and _FIRST_RULE.match(grammar) is not None


def as_lark(grammar: str) -> str:
    rules = _rules(grammar)
    regular = _without_recursion(rules)
    # A name in capitals is a lexeme, which llguidance matches as one quick regular expression.
    names = {name: f"R{at}" if name in regular else f"r{at}" for at, name in enumerate(rules)}
    lines = [f"{names[name]}: {' '.join(_body(body, names))}" for name, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _rules(grammar: str) -> dict[str, list[str]]:
    if not is_gbnf(grammar):
        _refuse("it must begin with a rule, such as root ::= ...")
    rules: dict[str, list[str]] = {}
    body: list[str] = []
    for token in filter(None, (found[1] for found in _TOKEN.finditer(grammar))):
        if token in ('"', "["):
            _refuse(f"it has an unclosed {token}")
        if token != "::=":
            body.append(token)
        elif body and _NAME.fullmatch(body[-1]):
            name = body.pop()
            body = rules[name] = []
        else:
            _refuse("a name must stand before ::=")
    for name in ["root", *(name for body in rules.values() for name in _references(body))]:
        if name not in rules:
            _refuse(f"it has no rule {name!r:.60}")
    return rules


def _references(body: list[str]) -> list[str]:
    if "<" in body:
        raise Unsupported("This gbnf cannot be used: it names a token in <>.", param="gbnf")
    return list(filter(_NAME.fullmatch, body))


def _without_recursion(rules: dict[str, list[str]]) -> set[str]:
    """The rules from which no circle of references can be reached."""
    order = TopologicalSorter({name: _references(body) for name, body in rules.items()})
    with suppress(CycleError):  # It still gives all that comes before a circle.
        order.prepare()
    found: set[str] = set()
    while ready := order.get_ready():
        found.update(ready)
        order.done(*ready)
    return found


def _body(tokens: list[str], names: dict[str, str]) -> Iterator[str]:
    for last, token in pairwise(["|", *tokens, ""]):
        if last in ("|", "(") and token in ("|", ")", ""):
            yield '""'
        yield names.get(token) or _translated(token)


def _translated(token: str) -> str:
    if token in ("", *"()|*+?"):
        return token
    if token == ".":
        return "/(?s:.)/"
    if len(token) == 1:
        _refuse(f"it has a stray {token!r}")
    inside = token[1:-1]
    if token.startswith('"'):
        text = "".join(map(_char, re.findall(_CHAR, inside, re.DOTALL)))
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
    if token.startswith("["):
        ranges = _RANGE.findall(inside.removeprefix("^"))
        spelled = (
            "-".join(rf"\x{{{ord(_char(end)):x}}}" for end in ends if end) for ends in ranges
        )
        return f"/[{'^' if inside.startswith('^') else ''}{''.join(spelled)}]/"
    return "".join(token.split())


def _char(written: str) -> str:
    if len(written) == 1:
        return written
    char = chr(int(written[2:], 16)) if len(written) > 2 else _ESCAPES.get(written[1])
    if char is None or "\ud800" <= char <= "\udfff":
        _refuse(f"it has the bad escape {written}")
    return char


def _refuse(fault: str) -> NoReturn:
    raise InvalidInput(f"This gbnf cannot be used: {fault}. Change it.", param="gbnf")
