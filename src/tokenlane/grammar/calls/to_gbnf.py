"""A grammar in GBNF, for llama.cpp, and for what a structural tag has no word for."""

from collections.abc import Mapping

from tokenlane.grammar.calls.json_values import JsonValues
from tokenlane.grammar.calls.regexes import with_chars
from tokenlane.grammar.calls.tree import (
    ANY_CHAR,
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
    one_of,
    pieces,
)

LLAMA_CPP_TOKEN = "<[{}]>"
XGRAMMAR_TOKEN = "Token({})"
# llama.cpp writes a repeat out, and refuses a long one.
_REPEATS_A_RULE = 500
# A bound above this is left to the check of the finished value.
_LONGEST_REPEAT = 100_000
# Up to this length, a bare string is held to its limit at the price of the markers' characters.
_SHORT_TEXT = 128


def as_gbnf(node: Node, added_ids: Mapping[str, int], token: str) -> str:
    """`token` is how the library names a token by its id."""
    writer = _Writer(added_ids, token)
    root = writer.name(node)
    return "\n".join([f"root ::= {root}", *writer.lines])


class _Writer:
    def __init__(self, added_ids: Mapping[str, int], token: str) -> None:
        self._added_ids = added_ids
        self._token = token
        self._by_node: dict[Node, str] = {}
        self._by_body: dict[str, str] = {}
        self._free_texts: dict[tuple[str, ...], str] = {}
        self.lines: list[str] = []

    def name(self, node: Node) -> str:
        if node in self._by_node:
            return self._by_node[node]
        if isinstance(node, Recursive):
            name = self._by_node[node] = f"rule{len(self._by_node)}"
            self.lines.append(f"{name} ::= {self.name(node.node)}")
            return name
        return self._by_node.setdefault(node, self._rule(self._body(node)))

    def _body(self, node: Node) -> str:
        match node:
            case Fixed(text, is_marker):
                return self._marker(text) if is_marker else _quoted(text)
            case Chars():
                return _char_class(node)
            case Sequence(nodes):
                return " ".join(map(self.name, nodes))
            case Alternatives(nodes):
                return " | ".join(self.name(p) for p in nodes if type(p) is not OtherToken)
            case Repeat(inner, least, most):
                return self._repeated(self.name(inner), least, most)
            case Lexeme(inner):
                return self.name(inner)
            case Json(schema):
                return self.name(JsonValues(schema).value(schema))
            case Free():
                shape = exact_shape(node)
                text = self.name(shape) if shape else self._text_without(node.excluded)
                return f"{text} {self._marker(node.closer)}"
        raise AssertionError(f"{node} stands only in a choice")

    def _repeated(self, name: str, least: int, most: int | None) -> str:
        """A long repeat is a chain of rules, each of which takes a few and hands on the rest."""
        if most is not None and most > _LONGEST_REPEAT:
            most = None
        least = min(least, _LONGEST_REPEAT)
        if max(least, most or 0) <= _REPEATS_A_RULE:
            return '""' if most == 0 else f"{name}{{{least},{'' if most is None else most}}}"
        whole, least = divmod(least, _REPEATS_A_RULE)
        full = self._rule(f"{name}{{{_REPEATS_A_RULE}}}")
        required = [full] * whole + ([f"{name}{{{least}}}"] if least else [])
        if most is None:
            return " ".join([*required, f"{name}*"])
        links, rest = divmod(most - whole * _REPEATS_A_RULE - least, _REPEATS_A_RULE)
        tail = f"{name}{{0,{rest}}}" if rest else '""'
        for _ in range(links):
            tail = self._rule(f"{full} {tail} | {name}{{0,{_REPEATS_A_RULE - 1}}}")
        return " ".join([*required, tail])

    def _rule(self, body: str) -> str:
        if body not in self._by_body:
            self._by_body[body] = f"r{len(self._by_body)}"
            self.lines.append(f"{self._by_body[body]} ::= {body}")
        return self._by_body[body]

    def _marker(self, marker: str) -> str:
        spelled = [
            self._token.format(run) if isinstance(run, int) else _quoted(run)
            for run in pieces(marker, self._added_ids)
        ]
        return " ".join(spelled) or '""'

    def _text_without(self, excluded: tuple[str, ...]) -> str:
        """One rule for each beginning of an excluded string that the text so far may end in."""
        if excluded in self._free_texts:
            return self._free_texts[excluded]
        begun = dict.fromkeys(["", *(word[:end] for word in excluded for end in range(len(word)))])
        names = {text: f"text{len(self._free_texts)}-{at}" for at, text in enumerate(begun)}
        alphabet = sorted(set("".join(excluded)))
        for text, name in names.items():
            ways = []
            special = ""
            for char in alphabet:
                longer = text + char
                ending = next(
                    (longer[at:] for at in range(len(longer)) if longer[at:] in begun), ""
                )
                if longer.endswith(excluded):
                    special += char
                elif ending:
                    special += char
                    ways.append(f"{_char_class(one_of(char))} {names[ending]}")
            ways += [f"{_char_class(ANY_CHAR.without(special))} {names['']}", '""']
            self.lines.append(f"{name} ::= {' | '.join(ways)}")
        return self._free_texts.setdefault(excluded, names[""])


def exact_shape(free: Free) -> Node | None:
    """GBNF cannot hold text to two conditions. But no marker begins without its first character."""
    shape = free.shape
    if shape is None and free.longest is not None and free.longest <= _SHORT_TEXT:
        shape = Repeat(ANY_CHAR, free.shortest, free.longest)
    firsts = "".join(marker[0] for marker in free.excluded)
    return shape and with_chars(shape, lambda chars: _preferably_without(chars, firsts))


def _preferably_without(chars: Chars, unwanted: str) -> Chars:
    rest = chars.without(unwanted)
    return rest if rest.ranges else chars


def _char_class(chars: Chars) -> str:
    outside = ANY_CHAR.without(chars)
    # Both libraries are quicker, and kinder to broken UTF-8, with a short negated class.
    is_negated = bool(outside.ranges) and chars.ranges[-1:] == ANY_CHAR.ranges[-1:]
    spelled = "".join(
        _escaped(first) if first == last else f"{_escaped(first)}-{_escaped(last)}"
        for first, last in (outside if is_negated else chars).ranges
    )
    return f"[^{spelled}]" if is_negated else f"[{spelled}]"


def _quoted(text: str) -> str:
    is_plain = text.isprintable() and not {'"', "\\"} & set(text)
    return f'"{text if is_plain else "".join(_escaped(ord(char)) for char in text)}"'


def _escaped(code: int) -> str:
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
