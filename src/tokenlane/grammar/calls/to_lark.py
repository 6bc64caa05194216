"""A grammar in llguidance's Lark, which is what a `Matcher` runs.

Its lexer takes the longest lexeme and never goes back. So a literal is written one character at a
time, and free text is one lexeme together with the marker that ends it.
"""

import json
import re
from collections.abc import Collection, Mapping
from functools import cache
from importlib.metadata import version
from itertools import groupby

from tokenlane.grammar.calls.tree import (
    MAX_SPACES,
    Alternatives,
    Chars,
    Fixed,
    Free,
    Json,
    Lexeme,
    Node,
    OtherToken,
    Recursive,
    Repeat,
    Sequence,
    pieces,
)
from tokenlane.grammar.sources import quoted

_ANY_TEXT = "/(?s:.*)/"
# llguidance sees at once that nothing is outside this. For any text it would have to search, and
# beside a bound on the length it gives up.
_ANY_BYTES = r"(~/[^\s\S]/)"


def as_lark(node: Node, added_ids: Mapping[str, int], end_ids: Collection[int]) -> str:
    writer = _Writer(added_ids, end_ids)
    start = writer.name(node)
    return "\n".join([f"start: {start}", *writer.lines])


class _Writer:
    def __init__(self, added_ids: Mapping[str, int], end_ids: Collection[int]) -> None:
        self._added_ids = added_ids
        self._end_ids = end_ids
        self._by_node: dict[Node, str] = {}
        self._by_body: dict[tuple[str, str], str] = {}
        self.lines: list[str] = []

    def name(self, node: Node) -> str:
        if node in self._by_node:
            return self._by_node[node]
        if isinstance(node, Recursive):
            name = self._by_node[node] = f"rule{len(self._by_node)}"
            self.lines.append(f"{name}: {self.name(node.node)}")
        else:
            name = self._by_node[node] = self._define("r", self._body(node))
        return name

    def _define(self, prefix: str, body: str) -> str:
        """A name in capitals is a lexeme."""
        if (prefix, body) not in self._by_body:
            name = self._by_body[prefix, body] = f"{prefix}{len(self._by_body)}"
            self.lines.append(f"{name}: {body}")
        return self._by_body[prefix, body]

    def _body(self, node: Node) -> str:
        match node:
            case Fixed(text, is_marker):
                return self._literal(pieces(text, self._added_ids) if is_marker else [text]) or '""'
            case Sequence(nodes):
                return " ".join(map(self.name, nodes))
            case Alternatives(nodes):
                kept = [p for p in nodes if type(p) is not OtherToken or self._tokens(p.excluded)]
                return " | ".join(map(self.name, kept))
            case Repeat(inner, least, most):
                return _repeated(self.name(inner), least, most)
            case Json(schema):
                return "%json " + json.dumps(schema | {"x-guidance": _json_options()})
            case Free():
                return self._free(node)
            case OtherToken(excluded):
                return self._tokens(excluded)
        return self._define("T", _regex(node))

    def _literal(self, runs: list[str | int]) -> str:
        """A grammar may have only 65,000 symbols, and each use of an unnamed one counts."""
        symbols: list[str] = []
        for run in runs:
            symbols += [f"<[{run}]>"] if isinstance(run, int) else map(quoted, run)
        return " ".join(self._define("r", symbol) for symbol in symbols)

    def _free(self, free: Free) -> str:
        markers = " | ".join(map(quoted, free.excluded))
        conditions = [_ANY_TEXT]
        if markers:
            conditions.append(f"~({_ANY_BYTES} ({markers}) {_ANY_BYTES})")
        if free.shape:
            conditions.append(f"({_regex(free.shape)})")
        if free.shortest or free.longest is not None:
            conditions.append(f"({_repeated('/(?s:.)/', free.shortest, free.longest)})")
        text = last = self._define("T", " & ".join(conditions))
        closer = pieces(free.closer, self._added_ids)
        if closer and isinstance(closer[0], str):
            last = self._define("T", f"{text} {quoted(closer[0])}")
            del closer[0]
        tokens = self._tokens(free.excluded) if free.has_tokens else ""
        earlier = f"({text} {tokens})* " if tokens else ""
        return f"{earlier}{last} {self._literal(closer)}"

    def _tokens(self, excluded: tuple[str, ...]) -> str:
        banned = {piece for marker in excluded for piece in pieces(marker, self._added_ids)}
        ids = sorted(set(self._added_ids.values()) - banned - set(self._end_ids))
        runs = [[i for _, i in run] for _, run in groupby(enumerate(ids), lambda x: x[1] - x[0])]
        return f"<[{','.join(f'{run[0]}-{run[-1]}' for run in runs)}]>" if runs else ""


@cache
def allows_unicode_escapes() -> bool:
    """The llguidance that vLLM 0.36 pins lacks this option. A model must then write é itself."""
    return tuple(map(int, re.findall(r"\d+", version("llguidance")))) >= (1, 9, 1)


def _json_options() -> dict[str, object]:
    """Some templates indent their JSON, and some escape what is not ASCII."""
    options: dict[str, object] = {"whitespace_pattern": rf"[ \n\t\r]{{1,{MAX_SPACES}}}"}
    if allows_unicode_escapes():
        options["json_allow_general_unicode_escapes"] = True
    return options


def _repeated(item: str, least: int, most: int | None) -> str:
    if most == 0:
        return '""'
    return f"{item}{{{least},{'' if most is None else most}}}"


def _regex(node: Node) -> str:
    match node:
        case Fixed(text):
            return quoted(text)
        case Chars(ranges):
            spelled = "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in ranges)
            return f"/[{spelled}]/" if ranges else r"/[^\s\S]/"
        case Sequence(nodes):
            return " ".join(f"({_regex(inner)})" for inner in nodes)
        case Alternatives(nodes):
            return " | ".join(map(_regex, nodes))
        case Repeat(inner, least, most):
            return _repeated(f"({_regex(inner)})", least, most)
        case Lexeme(inner):
            return _regex(inner)
    raise AssertionError(f"{node} is not regular")
