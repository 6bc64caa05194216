"""Random templates give here what they give in stock Jinja, as transformers sets it up."""

import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tests.chat.helpers import run_template
from tokenlane import InvalidInput

STOCK = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols]
)
STOCK.filters["tojson"] = lambda value, **options: json.dumps(value, ensure_ascii=False, **options)
VARIABLES = {
    "chat": [{"role": "user", "content": "Hi <b>"}, {"role": "tool", "content": None}],
    "d": {"a": 1, "items": [2], "_p": "q"},
    "s": " a,b\nc ",
    "n": 3,
    "long": "<long>" * 50,
}
# A slice starts with a variable: Jinja forgives a slice of a number only if it is a literal.
# In each rule, E stands for an expression, B for a body and K for a new name.
ATOMS = [
    *("chat", "chat[0]", "d", "s", "s", "long", "n", "x", "x", "y", "absent", "none", "true"),
    *("0", "2", "-1", "1.5", "100000", "''", "'a'", "'%'", "'{'", "[]", "ns.v", "ns.w"),
    *("loop.index", "loop.last", "loop.previtem", "loop.revindex0", "loop.length"),
]
EXPRESSIONS = [
    *(f"(E {sign} E)" for sign in "+ + - * / // % ~ == < in and or".split()),  # noqa: SIM905
    *("(E + 'a' + E)", "(E ** 2)", "(not E)", "(E if E else E)", "(E if E)", "[E, E]", "(E, E)"),
    *("{'a': E}", "dict(a=E)", "range(n)", "(E)[E]", "(x or E)[1:]", "(x or E)[::-1]", "(E)['a']"),
    *("(E).role", "(E).a", "(E)._p", "(E)['_p']", "(E)['items']", "(E).get('a', E)", "f(E)"),
    *("(E).items() | list", "(E).strip()", "(E).split(',')", "(E).upper()", "', '.join(E)"),
    *("(E).replace('a', E)", "(E).startswith(E)", "(E).count(E)", "s.rjust(9)", "s.find('a', E)"),
    *("('**%s**' % E)", "('%5s{%r} 100000%%' % (E, E))", "('%*d' % (n, E))", "('%(a)s' % E)"),
    *("'{{}}{}'.format(E)", "'{:*^9}12345'.format(E)", "'{0:{1}}'.format(E, n)"),
    *("'{a}'.format_map(E)", "('{%s}' | format(E))", "loop.cycle(E, E)"),
    *(f"(E is {test})" for test in ("string", "defined", "undefined", "mapping", "none", "odd")),
    *(f"(E | {name})" for name in ("length", "trim", "list", "string", "first", "last", "int")),
    *(f"(E | {name})" for name in ("tojson", "tojson(indent=2)", "safe", "e", "upper", "sort")),
    *(f"(E | {name})" for name in ("default(E)", "default(E, true)", "join(E)", "indent(2)")),
    *(f"(E | {name})" for name in ("replace(E, E)", "truncate(100000)", "round(2)", "dictsort")),
    *(f"(E | {name} | list)" for name in ("select", "map('string')", "unique", "items", "reverse")),
    *(f"(E | {name} | list)" for name in ("selectattr('role', 'eq', E)", "batch(2)", "slice(2)")),
    *("(E | map(attribute='role') | join)", "(E | wordwrap(100000))", "(E | sum(start=100000))"),
]
STATEMENTS = [
    *("{{ E + long + E }}", "{{ s + long + s + long + 'a' }}"),
    *("{{ E }}", "{{ E }}", "{{- E -}} ", " text\n", "BB", "BB", "{# note #}\n"),
    *("{% set x = E %}B", "{% set x, y = E, E %}B", "{% set ns.v = E %}B"),
    *("{% set y %}B{% endset %}B", "{% with x = E %}B{% endwith %}"),
    *("{% if E %}B{% else %}B{% endif %}", "{% filter upper %}B{% endfilter %}"),
    *("{% for x in E %}B{% else %}B{% endfor %}", "{% for x in chat %}B{% endfor %}"),
    *("{% for y in s if E %}B{% endfor %}", "{% for x, y in d.items() %}B{% endfor %}"),
    "{% for x in chat %}B{% if E %}{% break %}{% endif %}{% endfor %}",
    "{% macro K(x, y=E) %}B{% endmacro %}{{ K(E) }}",
    "{% macro K() %}{{ caller(E) }}{% endmacro %}{% call(x) K() %}B{% endcall %}",
    *("{% block K %}B{% endblock %}", "{% block K scoped %}B{% endblock %}{{ self.K() }}"),
]
PRELUDE = "{% set ns = namespace(v=1) %}{% macro f(x) %}<{{ x }}>{% endmacro %}"


def expression(rng, depth):
    rule = rng.choice(EXPRESSIONS if depth and rng.random() < 0.7 else ATOMS)
    return re.sub("E", lambda _: expression(rng, depth - 1), rule)


def body(rng, depth):
    rule = rng.choice(STATEMENTS) if depth else "{{ E }}"
    rule = rule.replace("K", f"k{rng.getrandbits(32)}")
    return re.sub(
        "[EB]", lambda slot: expression(rng, 2) if slot[0] == "E" else body(rng, depth - 1), rule
    )


def agrees(source):
    """Whether stock Jinja renders it. If so, we must give the same text, and if not, refuse."""
    try:
        expected = STOCK.from_string(source).render(VARIABLES)
    except Exception:
        with pytest.raises(InvalidInput):
            run_template(source, **VARIABLES)
        return False
    # An object's address differs between runs, and a huge text is refused on purpose.
    if " at 0x" not in expected.lower() and len(expected) < 50_000:
        assert run_template(source, **VARIABLES) == expected, source
    return True


@pytest.mark.parametrize(
    "source",
    [
        "{{ '**%s**' % s }}{{ '{{}}{}'.format(s) }}",
        "{{ s + long + 'a' }}{{ long + s | safe }}{{ s | safe + long }}{{ n + n }}",
        "{% set x = 1 %}{% block a %}{{ x }}{% endblock %}{{ self.a() }}",
        "{% for x in s %}{% block a scoped %}{{ x }}{{ loop.index }}{% endblock %}{% endfor %}",
    ],
)
def test_formats_and_blocks(source):
    assert agrees(source)


TERMS = ["s", "long", "'<'", "'\\n\"'", "''", "(s | safe)", "n", "1", "[s]", "absent"]


@given(st.lists(st.sampled_from(TERMS[:6]) | st.sampled_from(TERMS), min_size=2, max_size=12))
def test_a_sum_that_is_written_in_pieces_is_the_same_sum(terms):
    has_only_strings = set(terms) <= set(TERMS[:6])
    assert agrees("{{ " + " + ".join(terms) + " }}") or not has_only_strings


@pytest.mark.extended
@pytest.mark.parametrize("count", [120, pytest.param(600, marks=pytest.mark.extended)])
def test_random_templates(count):
    rng = random.Random(0)
    rendered = sum(agrees(PRELUDE + body(rng, rng.randrange(3))) for _ in range(count))
    assert rendered > count / 4
