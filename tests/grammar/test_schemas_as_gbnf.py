"""Schemas in our own GBNF, which is what llama.cpp gets. Our matcher runs it here."""

from decimal import Decimal

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.grammar.test_grammars import compiler
from tests.internals import schema_as_gbnf
from tests.support import load

NUMBERS = st.decimals(-120, 120, places=2)


def allows(schema, text):
    matcher = compiler("smollm2").compile(gbnf=schema_as_gbnf(schema))
    return all(map(matcher.accept, load("smollm2").encode(text))) and matcher.is_complete


@pytest.mark.extended
@settings(max_examples=25)
@given(NUMBERS, NUMBERS, NUMBERS, st.booleans())
def test_a_number_is_allowed_just_inside_its_bounds(low, high, other, is_exclusive):
    assume(low < high)
    keys = ("exclusiveMinimum", "exclusiveMaximum") if is_exclusive else ("minimum", "maximum")
    schema = {"type": "number", keys[0]: float(low), keys[1]: float(high)}
    step = Decimal("0.001")
    for value in (other, low, high, low - step, low + step, high - step, high + step):
        fits = low < value < high if is_exclusive else low <= value <= high
        assert allows(schema, f"{value + 0:f}") == fits


@pytest.mark.parametrize(("least", "most"), [(0, 501), (499, 1000), (700, 1250), (1000, 1000)])
def test_a_long_length_is_held_exactly(least, most):
    schema = {"type": "string", "minLength": least, "maxLength": most}
    for length in {max(least - 1, 0), least, 500, most, most + 1}:
        assert allows(schema, f'"{"a" * length}"') == (least <= length <= most)
