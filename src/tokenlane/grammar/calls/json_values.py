"""JSON under a schema, spelled out in nodes, for a grammar that cannot hold a schema.

It does not enforce the bounds of a fraction, `multipleOf`, `patternProperties`, the number of an
object's properties, or a length beside a pattern.
"""

import json
import math

from tokenlane.grammar.calls import regexes
from tokenlane.grammar.calls.tree import (
    ANY_CHAR,
    SPACES,
    Chars,
    Fixed,
    Node,
    Repeat,
    choice,
    sequence,
)
from tokenlane.grammar.calls.values import STRING_CHARS, Values, string_shape
from tokenlane.schemas import Schema

_LARGEST = 10**19 - 1
_NATURAL = r"(0|[1-9]\d{0,18})"
_FRACTION = r"(\.\d{1,20})?"
_ESCAPED = '"\\\b\f\n\r\t'


class JsonValues(Values):
    padding = SPACES
    comma = sequence(Fixed(","), SPACES)

    def check_object(self, shape: Schema) -> None:
        """What cannot be spelled out is left to the check of the sampled ids."""

    def string(self, shape: Schema) -> Node:
        longest = shape.get("maxLength")
        longest = None if longest is None else int(longest)
        text = string_shape(shape) or Repeat(ANY_CHAR, int(shape.get("minLength", 0)), longest)
        return sequence(Fixed('"'), regexes.with_chars(text, _escaped), Fixed('"'))

    def string_constant(self, text: str) -> Node:
        return Fixed(json.dumps(text, ensure_ascii=False))

    def number(self, shape: Schema) -> Node:
        lows = [shape[key] for key in ("minimum", "exclusiveMinimum") if key in shape]
        highs = [shape[key] for key in ("maximum", "exclusiveMaximum") if key in shape]
        if shape["type"] == "number":
            sign = "" if lows and max(lows) >= 0 else "-?"
            exponent = "" if lows or highs else r"([eE][+-]?\d{1,2})?"
            return regexes.regex(sign + _NATURAL + _FRACTION + exponent)
        if not (lows or highs):
            return regexes.regex(r"0|-?[1-9]\d{0,18}")
        low = math.ceil(max(lows, default=-_LARGEST))
        high = math.floor(min(highs, default=_LARGEST))
        low += low == shape.get("exclusiveMinimum")
        high -= high == shape.get("exclusiveMaximum")
        return regexes.regex(regexes.integers(max(low, -_LARGEST), min(high, _LARGEST)))


def _escaped(chars: Chars) -> Node:
    """The same characters, as a JSON string writes them."""
    plain = chars.without(ANY_CHAR.without(STRING_CHARS))
    escapes = [
        Fixed(json.dumps(char)[1:-1])
        for char in _ESCAPED
        if any(first <= ord(char) <= last for first, last in chars.ranges)
    ]
    return choice([plain, *escapes] if plain.ranges else escapes)
