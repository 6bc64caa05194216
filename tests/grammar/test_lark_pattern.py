"""A custom tool's grammar in Lark, as a pattern."""

import re

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.internals import Inexpressible, as_pattern

DIFF = r"""
// A file's changes.
start: "BEGIN"i LF hunk+ [note]
?hunk: "add " name LF line~1..2 -> added
     | "rm " name LF
name: ("a".."c" | /[.\/]/)+
line: "+" /(.*)/ LF
note: "#" /.+/s
%import common.LF
"""
SUM = 'start: NUM ("+" NUM)*\nNUM: DIGIT+\n%import common (DIGIT, WS)\n%ignore WS'
DOUBLING = "".join(f"a{n}: a{n + 1} a{n + 1}\n" for n in range(40))


@pytest.mark.parametrize(
    ("grammar", "fitting", "others"),
    [
        (
            DIFF,
            ["begin\nrm a/b.c\n", 'BEGIN\nadd a\n+"x"\n+\nrm b\n#one\ntwo'],
            ["BEGIN\n", "BEGIN\nrm d\n", "BEGIN\nadd a\n+1\n+2\n+3\n", "xBEGIN\nrm a\n"],
        ),
        (SUM, ["1", " 12 +\n3 "], ["1 2", "1+", ""]),
    ],
)
def test_it_matches_the_grammars_texts_and_no_others(grammar, fitting, others):
    pattern = re.compile(as_pattern("lark", grammar))
    assert [text for text in fitting + others if pattern.fullmatch(text)] == fitting


@seed(3)
@settings(max_examples=100, deadline=None, database=None)
@given(st.text('ab.*[]()|\\"\n/#x$^', min_size=1, max_size=6))
def test_a_string_matches_only_itself(text):
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    pattern = re.compile(as_pattern("lark", f'start: "{escaped}"'))
    assert pattern.fullmatch(text)
    assert not pattern.fullmatch("z" + text[1:])


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('start: a\na: "x" start', "recursive"),
        ("start: a", "does not define 'a'"),
        ('start: ("a"', "ends too early"),
        ('start: %json {"type": "object"}', "does not define"),
        ("start: /a/i", "flags"),
        (f'start: a0\n{DOUBLING}a40: "x"', "over"),
    ],
)
def test_what_no_pattern_can_say_is_refused(grammar, cause):
    with pytest.raises(Inexpressible, match=cause):
        as_pattern("lark", grammar)
