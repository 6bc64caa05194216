"""JSON under a schema, spelled out in nodes, for a grammar that cannot hold a schema.

It does not enforce `multipleOf`, the keys of `patternProperties`, the number of an object's
properties, or a length beside a pattern. The check of the finished value does.
"""

import json
import math
from decimal import Decimal
from fractions import Fraction

from tokenlane.grammar.calls import regexes
from tokenlane.grammar.calls.shapes import closed
from tokenlane.grammar.calls.tree import (
    ANY_CHAR,
    SPACES,
    Chars,
    Fixed,
    Inexpressible,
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
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
# A number with bounds may have this many places, or more if its bounds do.
_PLACES = 6
_MOST_PLACES = 20
_ESCAPED = '"\\\b\f\n\r\t'


class JsonValues(Values):
    padding = SPACES
    comma = sequence(Fixed(","), SPACES)

    def members(self, shape: Schema) -> Node:
        """As in llama.cpp's own converter, so that a model invents no keys."""
        return super().members(closed(shape))

    def string(self, shape: Schema) -> Node:
        longest = shape.get("maxLength")
        longest = None if longest is None else int(longest)
        text = string_shape(shape) or Repeat(ANY_CHAR, int(shape.get("minLength", 0)), longest)
        return sequence(Fixed('"'), regexes.with_chars(text, _escaped), Fixed('"'))

    def string_constants(self, texts: list[str]) -> Node:
        return choice(Fixed(json.dumps(text, ensure_ascii=False)) for text in texts)

    def number(self, shape: Schema) -> Node:
        lows = [shape[key] for key in ("minimum", "exclusiveMinimum") if key in shape]
        highs = [shape[key] for key in ("maximum", "exclusiveMaximum") if key in shape]
        if shape["type"] == "number":
            if lows or highs:
                return regexes.regex(_bounded_numbers(shape))
            return regexes.regex(rf"-?{_NATURAL}{_FRACTION}([eE][+-]?\d{{1,2}})?")
        if not (lows or highs):
            return regexes.regex(r"0|-?[1-9]\d{0,18}")
        low = math.ceil(max(lows, default=-_LARGEST))
        high = math.floor(min(highs, default=_LARGEST))
        low += low == shape.get("exclusiveMinimum")
        high -= high == shape.get("exclusiveMaximum")
        return regexes.regex(regexes.integers(max(low, -_LARGEST), min(high, _LARGEST)))


def _bounded_numbers(shape: Schema) -> str:
    """A regular expression for the numbers in the schema's range that have few enough places."""
    bounds = {key: Decimal(repr(shape[key])) for key in _BOUNDS if key in shape}
    needed = max(-int(bound.as_tuple().exponent) for bound in bounds.values())
    ways = []
    # A number with so many places is a whole number of steps.
    for places in range(min(max(needed + 1, _PLACES), _MOST_PLACES) + 1):
        low = -_LARGEST * 10**places
        high = _LARGEST * 10**places
        for key, bound in bounds.items():
            steps = Fraction(bound) * 10**places
            if key == "minimum":
                low = max(low, math.ceil(steps))
            elif key == "exclusiveMinimum":
                low = max(low, math.floor(steps) + 1)
            elif key == "maximum":
                high = min(high, math.floor(steps))
            else:
                high = min(high, math.ceil(steps) - 1)
        ways += regexes.decimals(low, high, places)
    if not ways:
        raise Inexpressible("no number fits it")
    return "|".join(ways)


def _escaped(chars: Chars) -> Node:
    """The same characters, as a JSON string writes them."""
    plain = chars.without(ANY_CHAR.without(STRING_CHARS))
    escapes = [
        Fixed(json.dumps(char)[1:-1])
        for char in _ESCAPED
        if any(first <= ord(char) <= last for first, last in chars.ranges)
    ]
    return choice([plain, *escapes] if plain.ranges else escapes)
