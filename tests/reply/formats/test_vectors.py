"""Each row of the table, against a vector that needs no test data."""

import functools

import pytest

from tests.reply.formats.vectors import FAMILIES, marker_tokens
from tests.reply.replies import TOOLS, encode, format_detected_in, run, start
from tests.support import load
from tokenlane.reply.formats.table import FORMATS, SIGNS

REPLIES = [
    pytest.param(name, reply, id=f"{name}-{at}")
    for name, family in FAMILIES.items()
    for at, reply in enumerate(family.replies)
]


@functools.cache
def tiny():
    """One token for each byte and each marker."""
    released = load("tiny")
    newer = [marker for marker in marker_tokens() if released.token_id(marker) is None]
    return released.with_added_tokens(newer, special=False)


def begin(name, prompt=""):
    return start(tiny(), name, prompt, tools=TOOLS if FAMILIES[name].replies[0].calls else None)


def detected(signs):
    return format_detected_in(" ".join(signs))


def test_each_row_has_a_vector():
    assert FAMILIES.keys() == FORMATS.keys()
    assert sum(len(family.signs) for family in FAMILIES.values()) == len(SIGNS)


@pytest.mark.parametrize("name", [name for name in FAMILIES if not FAMILIES[name].signs])
def test_a_template_that_only_shows_a_call_has_its_format(name):
    assert format_detected_in(FAMILIES[name].replies[0].text) == name


@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name].signs])
def test_a_template_needs_all_the_signs_of_its_format(name):
    for signs in FAMILIES[name].signs:
        assert detected(signs) == name
        for spared in signs:
            assert detected(sign for sign in signs if sign != spared) != name


@pytest.mark.parametrize(("name", "reply"), REPLIES)
def test_a_reply_is_read(name, reply):
    ids = encode(tiny(), reply.text)
    for chunks in ([ids], ids):
        stream = begin(name)
        assert run(stream, chunks) == (reply.content, reply.reasoning, list(reply.calls))
        call_ids = tuple(call["id"] for call in stream.message["tool_calls"])
        assert call_ids == reply.call_ids or not reply.call_ids


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_goes_on_from_where_the_prompt_leaves_its_turn(name):
    """The prompt ends inside the first call or, if the format has no calls, in the content."""
    reply = FAMILIES[name].replies[0]
    cut = reply.text.index("é" if reply.calls else "🦉")
    for turn_start in FAMILIES[name].turn_starts:
        # The user's words would open reasoning, if they were taken for a part of the turn.
        stream = begin(name, f"<think>Hi{turn_start}{reply.text[:cut]}")
        expected = ("", "", list(reply.calls)) if reply.calls else ("🦉", "", [])
        assert run(stream, encode(tiny(), reply.text[cut:])) == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_ends_at_its_own_formats_end_tokens_and_at_no_others(name):
    every_end = {end for family in FAMILIES.values() for end in family.ends}
    found = set()
    for end in every_end:
        stream = begin(name)
        stream.push(encode(tiny(), f"Ok {end}"))
        if stream.finish_reason:
            found.add(end)
    assert found == set(FAMILIES[name].ends)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name.startswith("mistral")])
def test_mistral_gets_the_call_ids_that_its_templates_accept(name):
    stream = begin(name)
    run(stream, encode(tiny(), FAMILIES[name].replies[0].text))
    call_ids = [call["id"] for call in stream.message["tool_calls"]]
    assert {(call_id.isalnum(), len(call_id)) for call_id in call_ids} == {(True, 9)}
