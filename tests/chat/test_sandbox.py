import tracemalloc

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tests import internals
from tests.chat.helpers import renderer, run_template, says
from tokenlane import InvalidInput

BIG = "{% set big = 'x' * 500000 %}"
DOUBLE = "{% set n = namespace(v=START) %}{% for _ in range(99) %}{% set n.v = STEP %}{% endfor %}"


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n-1) }}{{ f(n-1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        BIG + "{% for a in range(99999) if 'xy' in big %}{% endfor %}",
        BIG + "{{ (['xy'] * 99999) | select('in', big) | list }}",
        BIG + "{% for a in range(99999) %}{{ big }}{% endfor %}",
        BIG + "{% set all %}{% for a in range(99999) %}{{ big.upper() }}{% endfor %}{% endset %}",
        BIG + "{{ big.replace('x', big) }}",
        BIG + "{{ big | replace('x', big) }}",
        BIG + "{{ big.join(big) }}",
        BIG + "{{ range(99999) | join(big) }}",
        BIG + "{{ [big] * 9999 }}",
        "{% set all %}{% for a in range(99999) %}{{ 'x' * 60000 + 'y' }}{% endfor %}{% endset %}",
        "{{ 'x' * 10**10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x' | center(10000000000) }}",
        "{{ range(99999) | map('center', 999999) | list }}",
        "{{ 'x'.ljust(10000000000) }}",
        "{{ '%9999999999d' % 1 }}",
        "{{ '{:9999999999}'.format(1) }}",
        "{{ '%*d' % (999999999, 1) }}",
        "{{ '%.*f' | format(999999999, 1) }}",
        "{{ '%(a(b))999999999s' % {'a(b)': 1} }}",
        "{{ '{:{}{}}'.format(1, 99999, '9999') }}",
        "{{ '{a:{b}}'.format_map({'a': 1, 'b': 999999999}) }}",
        "{{ self.a() }}{% block a %}{% for a in range(99999) %}"
        + "x" * 9999
        + "{% endfor %}{% endblock %}",
        "{% block a %}{{ self.a() }}{% endblock %}",
        "{{ [1] | tojson(indent=1000000000) }}",
        DOUBLE.replace("START", "'x'").replace("STEP", "n.v + n.v"),
        DOUBLE.replace("START", "'x'").replace("STEP", "n.v ~ n.v"),
        DOUBLE.replace("START", "3").replace("STEP", "n.v * n.v"),
        DOUBLE.replace("START", "[]").replace("STEP", "[n.v, n.v]") + "{{ n.v }}",
        DOUBLE.replace("START", "'\"'").replace("STEP", "n.v | tojson"),
    ],
)
def test_a_runaway_template_is_stopped_in_little_memory(source, monkeypatch):
    internals.limit_template_time(monkeypatch, 0.1)
    source = "{% if runs_away %}" + source + "{% endif %}Fine."
    assert run_template(source) == "Fine."
    tracemalloc.start()
    try:
        with pytest.raises(InvalidInput, match="was stopped"):
            run_template(source, runs_away=True)
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ messages[0].__class__.__base__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ namespace().__dict__.keys() }}",
        "{{ '{0.__class__.__base__}'.format(messages) }}",
        "{% set n = namespace() %}{% set n.__class__ = 1 %}",
        "{{ namespace(__class__=1) }}",
        "{{ messages.append(1) }}",
        "{{ messages[0].update(role='x') }}",
        "{{ messages[0].pop('role') }}",
        "{% include 'other' %}",
        "{% if %}",
    ],
)
def test_a_template_reaches_no_internals_and_changes_nothing(source):
    with pytest.raises(InvalidInput, match="The chat template"):
        run_template(source)


def test_the_bounds_grow_with_the_conversation():
    source = (
        "{% set n = namespace(v='') %}{% for m in messages %}{% set n.v = n.v + m.content %}"
        "{% endfor %}{{ n.v }}"
    )
    assert len(run_template(source, [says("user", "lamp " * 2000)] * 300)) == 3e6


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages * 3 %}{{ [loop.index, loop.index0, loop.first, loop.last] }}"
        "{{ [loop.revindex, loop.length, loop.depth, loop.cycle(1, 2), loop.changed(m)] }}"
        "{{ loop.previtem }}{{ loop.nextitem }}{% endfor %}",
        "{% set n = namespace(on=true) %}{% for i in [1, 2, 3] if n.on %}{{ i }}{{ loop.first }}"
        "{% set n.on = i < 2 %}{% endfor %}{{ n.other is defined }}{{ n['on'] }}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop.depth }}"
        "{{ loop(x) if x is iterable else x }}{% endfor %}",
        "{% set d = {'items': 1, 'a': none} %}{{ d['items'] }}{{ d.items() | list }}{{ d.a }}"
        "{{ d.b is undefined }}{{ d['keys']() | list }}{{ d.get('b', 2) }}",
        "{% set d = {'strip': 1} %}{{ d.strip }}{{ (' a' | safe).strip() + '<' }}",
        "{% set a = 1 %}{% macro f() %}{{ a }}{{ b }}{{ caller() }}{% endmacro %}{% set b = 2 %}"
        "{% call f() %}{{ a + b + 1 }}{% endcall %}",
        "{% if messages %}{% set c = 1 %}{% endif %}{% for m in messages %}{{ c }}"
        "{% set c = 2 %}{% endfor %}{{ c }}",
    ],
)
def test_shortcuts_give_what_jinja_gives(source):
    source += "{{ messages[0].content }}"
    expected = ImmutableSandboxedEnvironment().from_string(source)
    assert run_template(source) == expected.render(messages=[says("user", "Hi")])


def test_what_transformers_adds_to_jinja():
    source = (
        "{% for i in [1, 2, 3] %}{% if i == 3 %}{% break %}{% endif %}\n"
        "  {% generation %}{{ i }}{% endgeneration %}{% endfor %}{{ strftime_now('%%') }}"
    )
    assert run_template(source) == "12%"


def test_a_template_that_runs_away_on_any_input_is_refused_at_once():
    with pytest.raises(InvalidInput, match="trivial conversation"):
        renderer("gpt2").render([says("user", "Hi")], chat_template="{{ 'x' * 10**10 }}")
