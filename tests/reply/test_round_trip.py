"""Turns of BFCL and tau-bench come back from each template as `templates.txt` says."""

import functools
import re
from pathlib import Path

import pytest

from tests import internals
from tests.reply.replies import FORMATS, with_marker_tokens
from tests.reply.round_trip import renderer_for, round_trip, tokenizer_for, turns
from tests.support import QUICK, data_files, template_sweep

DOCS = Path(__file__).parents[2].joinpath("docs", "replies.md").read_text()
each_template = pytest.mark.parametrize("template", data_files("templates/*.jinja"))


@functools.cache
def expected(template):
    lines = Path(__file__).with_name("templates.txt").read_text().splitlines()
    _, name, *parts = next(row for row in map(str.split, lines) if row[0] == template.stem)
    return name, set(parts)


def check(template, tok, sample):
    renderer = renderer_for(template, tok)
    parts = {part for turn in sample for part in round_trip(renderer, *turn)}
    found = internals.chat_format(renderer).reply_format
    name, expected_parts = expected(template)
    assert parts == expected_parts
    if name != "borrowed":
        assert found.name == name


def one_of_each_shape():
    """With and without content, calls, several calls and earlier calls."""
    shapes = {
        (bool(turn["content"]), min(len(turn.get("tool_calls") or ()), 2), len(history) > 1): at
        for at, (history, turn, _) in enumerate(turns())
    }
    return [turns()[at] for at in shapes.values()]


def represents_its_format(template):
    """`test_many_turns_come_back` takes the same turns through the other templates."""
    templates = sorted(template.parent.glob("*.jinja"), reverse=True)
    name, _ = expected(template)
    last = next(each for each in templates if expected(each)[0] == name)
    return template == last or template.stem in QUICK


@pytest.mark.parametrize("template", template_sweep(represents_its_format))
def test_each_shape_of_turn_comes_back(template):
    check(template, tokenizer_for(template), one_of_each_shape())


@pytest.mark.slow
@each_template
def test_many_turns_come_back(template):
    check(
        template, tokenizer_for(template), turns()[len(template.stem) :: 40] + one_of_each_shape()
    )


@pytest.mark.full
@each_template
def test_turns_come_back_when_markers_are_tokens(template):
    check(template, with_marker_tokens(), one_of_each_shape())


def test_every_format_is_documented():
    assert [name for name in FORMATS if f"`{name}`" not in DOCS] == []


def test_the_examples_in_the_docs_run(capsys):
    for example in re.findall(r"```python\n(.*?)```", DOCS, re.DOTALL):
        exec(example, {})
    assert capsys.readouterr().out.startswith("{'content': 'An'}")
