"""A custom tool's grammar as a schema's `pattern`.

A model writes such a tool's input as a string among its arguments, and a pattern is the one thing
that holds a string in every format and on every engine. So a grammar in Lark must not be recursive.
"""

import json
import re
from collections import deque

from tokenlane.grammar.calls.tree import Inexpressible

MAX_CHARS = 64 * 1024
_TOKEN = re.compile(
    r"""(?P<skipped>[ \t\r]+|(?://|\#)[^\n]*|\\\n|\n\s*(?=\|))
    |"(?:[^"\\\n]|\\.)*"i?
    |/(?:[^/\\\n]|\\.)+/[a-z]*
    |%?\w+(?:\.\w+)*|->|\.\.|\{\d*,?\d*\}|.""",
    re.VERBOSE | re.DOTALL,
)
# A class of characters is one piece, since a dot inside it is plain.
_REGEX_PIECE = re.compile(r"\[(?:[^]\\]|\\.)*]|\\.|.", re.DOTALL)
_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t"} | {c: f"\\{c}" for c in "\\.^$|?*+()[]{}"}
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"(?:[0-9]+[eE][+-]?[0-9]+|{_DECIMAL}(?:[eE][+-]?[0-9]+)?)"
# What `%import common` offers.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}


def as_pattern(syntax: str, definition: str) -> str:
    """It matches a whole text. `Inexpressible` gives the reason if there is no such pattern."""
    if len(definition) > MAX_CHARS:
        raise Inexpressible(f"it is over {MAX_CHARS} characters")
    if syntax == "regex":
        return f"^(?:{definition})$"
    if syntax != "lark":
        raise Inexpressible('its syntax is not "lark" or "regex"')
    try:
        return f"^{_Lark(definition).whole()}$"
    except RecursionError:
        raise Inexpressible("it is nested too deeply") from None


class _Lark:
    def __init__(self, source: str) -> None:
        self._bodies: dict[str, list[str]] = {}
        # None marks a name whose pattern is being written.
        self._patterns: dict[str, str | None] = {}
        self._ignored: list[list[str]] = []
        self._written_chars = 0
        lines: list[list[str]] = [[]]
        for match in _TOKEN.finditer(source):
            if match[0] == "\n":
                lines.append([])
            elif not match["skipped"]:
                lines[-1].append(match[0])
        for line in filter(None, lines):
            self._declare(line)
        # What may stand before each terminal of a rule.
        self._gap = ""
        if self._ignored:
            ways = [self._body(body, is_rule=False) for body in self._ignored]
            self._gap = f"(?:{'|'.join(ways)})*"

    def whole(self) -> str:
        return self._named("start") + self._gap

    def _declare(self, line: list[str]) -> None:
        match line:
            case ["%ignore", *body]:
                self._ignored.append(body)
            case ["%import", "common", "(", *names, ")"]:
                for name in names[::2]:
                    self._import(f"common.{name}", name)
            case ["%import", path]:
                self._import(path, path.rpartition(".")[2])
            case ["%import", path, "->", name]:
                self._import(path, name)
            case [name, ":", *body] | ["?" | "!", name, ":", *body]:
                self._bodies[name.partition(".")[0]] = body  # A priority may follow the dot.
            case _:
                raise Inexpressible(f"it has the line {' '.join(line)!r:.60}")

    def _import(self, path: str, name: str) -> None:
        if path.removeprefix("common.") not in _COMMON:
            raise Inexpressible(f"it imports {path!r:.60}")
        self._patterns[name] = f"(?:{_COMMON[path.removeprefix('common.')]})"

    def _named(self, name: str) -> str:
        if name not in self._patterns:
            if name not in self._bodies:
                raise Inexpressible(f"it does not define {name!r:.60}")
            self._patterns[name] = None
            self._patterns[name] = self._body(self._bodies[name], is_rule=not name.isupper())
        pattern = self._patterns[name]
        if pattern is None:
            raise Inexpressible(f"its rule {name!r:.60} is recursive")
        return pattern

    def _body(self, body: list[str], *, is_rule: bool) -> str:
        tokens = deque(body)
        pattern = self._alternatives(tokens, is_rule)
        if tokens:
            raise Inexpressible(f"it has a stray {tokens[0]!r}")
        return pattern

    def _alternatives(self, tokens: deque[str], is_rule: bool) -> str:
        """One group, which a count may follow."""
        pattern = ""
        while tokens and tokens[0] not in (")", "]"):
            token = tokens.popleft()
            if token == "->":  # An alias only names a branch.
                _take(tokens)
            elif token in ("|", "?", "*", "+"):
                pattern += token
            elif token.startswith("{"):
                pattern += token.replace("{,", "{0,")
            elif token == "~":
                count = _take(tokens)
                if tokens and tokens[0] == "..":
                    tokens.popleft()
                    count += f",{_take(tokens)}"
                pattern += f"{{{count}}}"
            else:
                pattern += self._atom(token, tokens, is_rule)
            if len(pattern) > MAX_CHARS:
                raise Inexpressible(f"written out, it is over {MAX_CHARS} characters")
        self._written_chars += len(pattern)
        if self._written_chars > 64 * MAX_CHARS:
            raise Inexpressible("it refers too much")
        return f"(?:{pattern})"

    def _atom(self, token: str, tokens: deque[str], is_rule: bool) -> str:
        if token in ("(", "["):
            inner = self._alternatives(tokens, is_rule)
            _take(tokens)
            return inner if token == "(" else f"(?:{inner}?)"
        if token[0] == '"' and tokens and tokens[0] == "..":
            tokens.popleft()
            terminal = f"[{_literal(token)}-{_literal(_take(tokens))}]"
        elif token[0] == '"':
            terminal = f"(?:{_literal(token)})"
        elif token[0] == "/" and len(token) > 1:
            terminal = f"(?:{_regex(token)})"
        elif token.isupper():
            terminal = self._named(token)
        else:
            return self._named(token)
        return f"(?:{self._gap}{terminal})" if is_rule and self._gap else terminal


def _take(tokens: deque[str]) -> str:
    if not tokens:
        raise Inexpressible("one of its lines ends too early")
    return tokens.popleft()


def _literal(token: str) -> str:
    # JSON has each of Lark's escapes but that of a byte.
    as_json = re.sub(r"\\.", lambda m: r"\u00" if m[0] == r"\x" else m[0], token.removesuffix("i"))
    try:
        text = str(json.loads(as_json, strict=False))
    except ValueError:
        raise Inexpressible(f"it has the string {token:.60}") from None
    pieces = []
    for char in text:
        if token.endswith("i") and char.isascii() and char.isalpha():
            pieces.append(f"[{char.lower()}{char.upper()}]")
        else:
            pieces.append(_ESCAPES.get(char, char))
    return "".join(pieces)


def _regex(token: str) -> str:
    source, _, flags = token[1:].rpartition("/")
    if flags.strip("su"):
        raise Inexpressible(f"a regular expression has the flags {flags!r:.20}")
    changes = {r"\/": "/", ".": r"[\s\S]" if "s" in flags else "."}
    return "".join(changes.get(piece, piece) for piece in _REGEX_PIECE.findall(source))
