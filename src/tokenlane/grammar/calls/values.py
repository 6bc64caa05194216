"""The values that fit a schema, in notations that are much like JSON."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tokenlane.grammar.calls import regexes
from tokenlane.grammar.calls.shapes import members, shapes
from tokenlane.grammar.calls.tree import (
    ANY_CHAR,
    CONTROLS,
    EMPTY,
    Chars,
    Fixed,
    Free,
    Inexpressible,
    Json,
    Lexeme,
    Node,
    Recursive,
    Repeat,
    choice,
    optional,
    other_start,
    separated,
    sequence,
)
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.reply.formats.patterns import LIST_ITEM, tag_prefix
from tokenlane.schemas import Schema

# A key that is not quoted has none of the characters that could end it.
BARE_KEY_CHARS = ANY_CHAR.without(CONTROLS).without(" \"'\\<>()[]{},:=")
STRING_CHARS = ANY_CHAR.without(CONTROLS).without('"\\')
COMMA = sequence(Fixed(","), optional(Fixed(" ")))
COLON = sequence(Fixed(":"), optional(Fixed(" ")))
_STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")
_NUMBER_KEYWORDS = (
    "type",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
)
_BARE_KEY = re.compile(r"""[^][(){},:=<>"'\n]{1,128}""")
_TAG_KEY = re.compile(r'[^<>"\n]{1,128}')
_MAX_KEY_CHARS = 64


class Values(ABC):
    """Lists and objects are the same in all notations. A subclass spells the rest."""

    # What may stand inside brackets, around their items.
    padding: Node = EMPTY
    comma: Node = COMMA

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._rules: dict[str, Recursive] = {}

    def value(self, schema: Any) -> Node:
        key = json.dumps(schema)
        if key not in self._rules:
            rule = self._rules[key] = Recursive(EMPTY)
            found = shapes(schema, self.root)
            texts = [shape["const"] for shape in found if isinstance(shape.get("const"), str)]
            ways = [self.of_shape(s) for s in found if not isinstance(s.get("const"), str)]
            rule.node = choice([*ways, self.string_constants(texts)] if texts else ways)
        return self._rules[key]

    def of_shape(self, shape: Schema) -> Node:
        if "const" in shape:
            return self.constant(shape["const"])
        match shape["type"]:
            case "string":
                return self.string(shape)
            case "array":
                return self.bracketed("[", self._items(shape), "]")
            case "object":
                return self.bracketed("{", self.members(shape), "}")
        return self.number(shape)

    def constant(self, value: object) -> Node:
        match value:
            case str():
                return self.string_constants([value])
            case list():
                items = [(self.item(self.constant(item)), True) for item in value]
                return self.bracketed("[", in_order(items, None, self.comma), "]")
            case dict():
                items = [
                    (self.member(self.key(key), self.constant(item)), True)
                    for key, item in value.items()
                ]
                return self.bracketed("{", in_order(items, None, self.comma), "}")
        return choice(map(Fixed, _json_spellings(value)))

    def members(self, shape: Schema) -> Node:
        listed, others = members(shape)
        items = {
            key: (self.member(self.key(key), self.value(schema)), is_required)
            for key, schema, is_required in listed
        }
        other = None
        if others is not False:
            other = self.member(self.other_key(shape), self.value(others))
        return choice(
            in_order([items[key] for key in order], other, self.comma)
            for order in self.orders(list(items))
        )

    def member(self, key: Node, value: Node) -> Node:
        return sequence(key, COLON, value)

    def item(self, value: Node) -> Node:
        return value

    def orders(self, keys: list[str]) -> list[list[str]]:
        return [keys]

    def number(self, shape: Schema) -> Node:
        return Json({key: shape[key] for key in _NUMBER_KEYWORDS if key in shape})

    def key(self, key: str) -> Node:
        return self.string_constants([key])

    def other_key(self, shape: Schema) -> Node:
        return sequence(Fixed('"'), unlisted_key(shape, STRING_CHARS), Fixed('"'))

    @abstractmethod
    def string(self, shape: Schema) -> Node: ...

    @abstractmethod
    def string_constants(self, texts: list[str]) -> Node:
        """Any of the texts, as one lexeme, since an enum can have thousands."""

    def _items(self, shape: Schema) -> Node:
        rest = shape.get("items", True)
        first = shape.get("prefixItems", [])
        if isinstance(rest, list):  # Older drafts write a tuple so.
            first, rest = rest, shape.get("additionalItems", True)
        least, most = int(shape.get("minItems", 0)), shape.get("maxItems")
        most = None if most is None else int(most)
        first = first[:most]
        items: Node = EMPTY
        if rest is not False and not first:
            return separated(self.item(self.value(rest)), self.comma, least, most)
        if rest is not False and most != len(first):
            more = sequence(self.comma, self.item(self.value(rest)))
            items = Repeat(more, max(least - len(first), 0), most and most - len(first))
        for at in reversed(range(len(first))):
            item = self.item(self.value(first[at]))
            items = sequence(self.comma if at else EMPTY, item, items)
            items = items if at < least else optional(items)
        return items

    def bracketed(self, opener: str, inside: Node, closer: str) -> Node:
        return sequence(Fixed(opener), self.padding, inside, self.padding, Fixed(closer))


class PythonValues(Values):
    """Python's literals. Templates mix JSON's into them, and the parser reads both."""

    _single_quoted = Lexeme(regexes.regex(r"""'([^'\\]|\\[\\'"nrt])*'"""))

    def constant(self, value: object) -> Node:
        if value is None or isinstance(value, bool):
            return choice([Fixed(repr(value)), Fixed(json.dumps(value))])
        return super().constant(value)

    def string(self, shape: Schema) -> Node:
        limits = {key: shape[key] for key in _STRING_KEYWORDS if key in shape}
        double_quoted = Json({"type": "string", **limits})
        if not limits:
            return choice([double_quoted, self._single_quoted])
        return choice([double_quoted, sequence(Fixed("'"), bare_string(shape, ("'", "\\"), "'"))])

    def string_constants(self, texts: list[str]) -> Node:
        in_json = [json.dumps(text, ensure_ascii=False) for text in texts]
        return Lexeme(choice(map(Fixed, dict.fromkeys([*in_json, *map(repr, texts)]))))

    def other_key(self, shape: Schema) -> Node:
        key = unlisted_key(shape, STRING_CHARS.without("'"))
        return choice(sequence(Fixed(quote), key, Fixed(quote)) for quote in "\"'")


class QuotedValues(Values):
    """Bare keys, and strings between a marker of the format's own, with no escapes."""

    def __init__(self, root: Schema, quote: str) -> None:
        super().__init__(root)
        self._quote = quote

    def constant(self, value: object) -> Node:
        if value is None:  # A template that prints the value writes it as Python does.
            return choice([Fixed("null"), Fixed("None")])
        return super().constant(value)

    def orders(self, keys: list[str]) -> list[list[str]]:
        """Gemma's template sorts the keys, and so its models do."""
        by_letter = sorted(keys, key=str.lower)
        return [keys] if keys == by_letter else [keys, by_letter]

    def string(self, shape: Schema) -> Node:
        return sequence(Fixed(self._quote, True), bare_string(shape, (self._quote,), self._quote))

    def string_constants(self, texts: list[str]) -> Node:
        quote = self._quote
        return sequence(Fixed(quote, True), bare_constants(texts, (quote,), quote))

    def key(self, key: str) -> Node:
        return bare_key(key)

    def other_key(self, shape: Schema) -> Node:
        return unlisted_key(shape, BARE_KEY_CHARS)


class ElementValues(Values):
    """Nested elements. Each value ends with the prefix of its closing tag, since text must."""

    comma = EMPTY

    def __init__(self, root: Schema, form: ReplyFormat) -> None:
        super().__init__(root)
        self._prefix = tag_prefix(form.calls[0])
        self._end = Fixed(self._prefix, True)
        self._outer_tags = re.findall(r"</(\w+)>", "".join((*form.calls, *form.call_lists)))

    def member(self, key: Node, value: Node) -> Node:
        return sequence(self._end, Fixed("<"), key, Fixed(">"), value, Fixed("</"), key, Fixed(">"))

    def item(self, value: Node) -> Node:
        return self.member(Fixed(LIST_ITEM), value)

    def bracketed(self, opener: str, inside: Node, closer: str) -> Node:
        return sequence(inside, self._end)

    def constant(self, value: object) -> Node:
        if isinstance(value, str | list | dict):
            return super().constant(value)
        return self.string_constants(_json_spellings(value))

    def number(self, shape: Schema) -> Node:
        return sequence(super().number(shape), self._end)

    def string(self, shape: Schema) -> Node:
        return bare_string(shape, (self._prefix,), self._prefix)

    def string_constants(self, texts: list[str]) -> Node:
        return bare_constants(texts, (self._prefix,), self._prefix)

    def key(self, key: str) -> Node:
        if key.startswith("/"):
            raise Inexpressible(f"the key {key!r:.60} cannot stand in a tag")
        return tag_key(key)

    def other_key(self, shape: Schema) -> Node:
        """No grammar can make a free key's two tags agree. But neither may close the call."""
        return unlisted_key(shape, BARE_KEY_CHARS.without("/"), self._outer_tags)


def in_order(items: Sequence[tuple[Node, bool]], other: Node | None, separator: Node) -> Node:
    """Items in their order, each required or not, and then any number of the `other`."""
    if separator is EMPTY:
        listed = [item if is_required else optional(item) for item, is_required in items]
        return sequence(*listed, Repeat(other) if other else EMPTY)
    later = [sequence(separator, item) for item, _ in items]
    later = [node if items[at][1] else optional(node) for at, node in enumerate(later)]
    others = Repeat(sequence(separator, other)) if other else EMPTY
    # No separator stands before the item that comes first.
    ways = []
    for at, (item, is_required) in enumerate(items):
        ways.append(sequence(item, *later[at + 1 :], others))
        if is_required:
            return choice(ways)
    if other:
        ways.append(sequence(other, others))
    return optional(choice(ways)) if ways else EMPTY


def bare_key(key: str) -> Node:
    if not _BARE_KEY.fullmatch(key) or key != key.strip():
        raise Inexpressible(f"the key {key!r:.60} cannot be written without quotes")
    return Fixed(key)


def tag_key(key: str) -> Node:
    if not _TAG_KEY.fullmatch(key) or key != key.strip():
        raise Inexpressible(f"the key {key!r:.60} cannot stand in a tag")
    return Fixed(key)


def unlisted_key(shape: Schema, alphabet: Chars, reserved: Sequence[str] = ()) -> Node:
    """A listed key must have its own schema's value, so no other key may equal it."""
    taken = (*shape.get("properties", ()), *shape.get("required", ()), *reserved)
    listed = [f"{key}\0" for key in taken]
    return sequence(other_start(listed, alphabet), Lexeme(Repeat(alphabet, 0, _MAX_KEY_CHARS)))


def string_shape(shape: Schema) -> Node | None:
    """The regular expression that a string must match."""
    # Libraries write a format's own pattern beside it, so the pattern is enough.
    if "pattern" in shape:
        with suppress(Inexpressible):  # Only the check of the finished value then holds to it.
            return regexes.pattern(shape["pattern"])
    if shape.get("format") in regexes.FORMATS:
        return regexes.regex(regexes.FORMATS[shape["format"]])
    return None


def _json_spellings(value: object) -> list[str]:
    spellings = [json.dumps(value, ensure_ascii=False)]
    if isinstance(value, float) and value.is_integer():
        spellings.append(str(int(value)))
    return spellings


def bare_spellings(value: object) -> list[str]:
    """How a constant may stand between markers. A template that prints it writes it as Python."""
    if isinstance(value, str):
        return [value]
    if value is None or isinstance(value, bool):
        return [json.dumps(value), repr(value)]
    return _json_spellings(value)


def bare_constants(texts: list[str], excluded: tuple[str, ...], closer: str) -> Free:
    for text in texts:
        if any(marker in text for marker in excluded):
            raise Inexpressible(f"the value {text!r:.60} holds a marker")
    return Free((), closer, choice(map(Fixed, texts)))


def bare_string(shape: Schema, excluded: tuple[str, ...], closer: str) -> Free:
    longest = shape.get("maxLength")
    longest = None if longest is None else int(longest)
    return Free(excluded, closer, string_shape(shape), int(shape.get("minLength", 0)), longest)
