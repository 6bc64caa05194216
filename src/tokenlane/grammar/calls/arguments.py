"""One tool's arguments, in each of the ways that formats write them."""

import re
from collections.abc import Mapping
from typing import Any

from tokenlane.grammar.calls import regexes
from tokenlane.grammar.calls.json_values import JsonValues
from tokenlane.grammar.calls.shapes import closed, members, shapes, standalone
from tokenlane.grammar.calls.tree import (
    EMPTY,
    SPACES,
    Fixed,
    Free,
    Inexpressible,
    Json,
    Node,
    Recursive,
    choice,
    optional,
    sequence,
)
from tokenlane.grammar.calls.values import (
    BARE_KEY_CHARS,
    COMMA,
    ElementValues,
    PythonValues,
    QuotedValues,
    bare_constants,
    bare_key,
    bare_spellings,
    bare_string,
    in_order,
    tag_key,
    unlisted_key,
)
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.reply.formats.patterns import AT_START, SLOT, Pattern, split
from tokenlane.schemas import Schema

# Beside a string, only the check of the finished value holds these to their schemas.
_BRACKETED = {"array": regexes.regex(r"\[[\s\S]*\]"), "object": regexes.regex(r"\{[\s\S]*\}")}
_WHITESPACE = re.compile(r"(\s+)")
_NEWLINE = Fixed("\n")
_SPACE = Fixed(" ")


def arguments(form: ReplyFormat, body: str, schema: Schema, root: Schema) -> Node:
    """`body` names the slot of the call's pattern. The schema's references lead into `root`."""
    schema = closed(schema)
    if body in ("call", "arguments"):
        return Json(standalone(schema, root))
    objects = [shape for shape in shapes(schema, root) if shape.get("type") == "object"]
    if body == "object":
        values = QuotedValues(root, form.quote) if form.quote else PythonValues(root)
        return Recursive(choice(map(values.of_shape, objects)))
    if body == "elements":
        return Recursive(choice(map(ElementValues(root, form).members, objects)))
    if body == "keywords":
        return Recursive(choice(_keywords(shape, root) for shape in objects))
    return choice(map(_Pairs(form, root).of_object, objects))


def _keywords(shape: Schema, root: Schema) -> Node:
    values = PythonValues(root)
    listed, others = members(shape)
    items = [
        (sequence(bare_key(key), Fixed("="), values.value(schema)), is_required)
        for key, schema, is_required in listed
    ]
    other = None
    if others is not False:
        other = sequence(unlisted_key(shape, BARE_KEY_CHARS), Fixed("="), values.value(others))
    return sequence(Fixed("("), in_order(items, other, COMMA), Fixed(")"))


class _Pairs:
    """Each argument between markers of its own. A string has no quotes, and no escapes."""

    def __init__(self, form: ReplyFormat, root: Schema) -> None:
        self._root = root
        patterns = {pattern.body: pattern for pattern in map(split, reversed(form.pairs))}
        first = patterns[split(form.pairs[0]).body]
        self._for_json = patterns.get("json") or patterns.get("value") or first
        # Where a string has no pattern of its own, or only one to wrap it in, it is a value too.
        self._for_text = self._for_json
        if "json" in patterns:
            self._for_text = patterns.get("string") or patterns.get("value") or first
        self._patterns = [split(pair) for pair in form.pairs]
        self._markers = _ending_a_value(form)

    def of_object(self, shape: Schema) -> Node:
        listed, others = members(shape)
        items = [
            (self._pair(tag_key(key), schema), is_required) for key, schema, is_required in listed
        ]
        other = None
        if others is not False:
            other = self._pair(Recursive(unlisted_key(shape, BARE_KEY_CHARS)), others)
        return in_order(items, other, EMPTY)

    def _pair(self, key: Node, schema: Any) -> Node:
        found = shapes(schema, self._root)
        texts = [shape for shape in found if _is_string(shape)]
        others = [shape for shape in found if not _is_string(shape)]
        is_typed = self._for_text is not self._for_json
        if self._for_text.body == "json":  # Even a string is JSON here.
            texts, others, is_typed = [], found, True
        ways = []
        if texts:
            value = self._as_text(texts if is_typed else found)
            ways.append(sequence(self._heads(self._for_text, key), value))
        if others and (is_typed or not texts):
            values = [self._json(shape) for shape in others]
            if not is_typed:
                values += self._printed(others)
            closer = Fixed(self._for_json.tail.replace(" ", ""), True)
            ways.append(sequence(self._heads(self._for_json, key), choice(values), closer))
        return sequence(choice(ways), SPACES)

    def _heads(self, like: Pattern, key: Node) -> Node:
        """A format may name each JSON type in a head of its own."""
        alike = [
            each for each in self._patterns if (each.body, each.tail) == (like.body, like.tail)
        ]
        return choice(_head(each.head, key) for each in alike)

    def _as_text(self, found: list[Schema]) -> Node:
        """A value that may be a string. A lexer cannot go back, so its other types are text too."""
        closer = self._for_text.tail.replace(" ", "")
        ways = []
        constants = []
        for shape in found:
            if "const" in shape:
                constants += bare_spellings(shape["const"])
            elif shape["type"] == "string":
                ways.append(bare_string(shape, self._markers, closer))
            elif shape["type"] in _BRACKETED:
                ways.append(Free(self._markers, closer, _BRACKETED[shape["type"]]))
            else:
                ways.append(Free((), closer, JsonValues(self._root).number(shape)))
        if constants:
            ways.append(bare_constants(constants, self._markers, closer))
        return choice(ways)

    def _printed(self, found: list[Schema]) -> list[Node]:
        """A template that prints a list or an object writes it as Python does."""
        nested = [shape for shape in found if shape.get("type") in ("array", "object")]
        try:
            return [Recursive(PythonValues(self._root).of_shape(shape)) for shape in nested]
        except Inexpressible:
            return []

    def _json(self, shape: Schema) -> Node:
        if "const" in shape and not isinstance(shape["const"], str):
            return choice(map(Fixed, bare_spellings(shape["const"])))
        return Json(standalone(shape, self._root))


def _head(head: str, key: Node) -> Node:
    """A newline just before a value is required, so that it cannot be taken for the value's."""
    marker = head.rstrip("\n")
    newlines = head[len(marker) :]
    return sequence(spelled(marker, {"key": key}), Fixed(newlines) if newlines else EMPTY)


def _is_string(shape: Schema) -> bool:
    return shape.get("type") == "string" or isinstance(shape.get("const"), str)


def _ending_a_value(form: ReplyFormat) -> tuple[str, ...]:
    """The markers at which the parser may end a bare value."""
    found = []
    for head, _, tail in map(split, (*form.pairs, *form.calls)):
        opener = re.match(r"\s*(<[^<>]*>?|\S*)", SLOT.split(head)[0])
        assert opener
        # After a tag's prefix, a space is optional. Between its words, it is not.
        found += [opener[1].replace("｜ ", "｜"), *re.findall(r"</?[^<>]*>", tail.replace(" ", ""))]
    found += [split(pair).tail.strip() for pair in form.pairs]
    return tuple(dict.fromkeys(filter(None, found)))


def spelled(pattern: str, slots: Mapping[str, Node] = {}) -> Node:
    """Any whitespace that the parser takes is allowed, except that a tag stays on one line."""
    nodes: list[Node] = []
    before = ""
    for at, run in enumerate(SLOT.split(pattern.removeprefix(AT_START))):
        if at % 2:
            nodes.append(slots[run])
            continue
        for word in filter(None, _WHITESPACE.split(run)):
            if not word.isspace():
                nodes.append(Fixed(word, True))
            elif " " not in word:
                nodes += [optional(_NEWLINE)] * len(word)
            elif before.count("<") > before.count(">"):
                # A word that follows another inside a tag needs its space.
                nodes.append(
                    _SPACE if before[-1].isalnum() or before[-1] == '"' else optional(_SPACE)
                )
            else:
                nodes.append(SPACES)
            before += word
    return sequence(*nodes)
