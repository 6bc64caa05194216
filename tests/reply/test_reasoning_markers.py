"""Reasoning that quotes a call, and answers that quote the markers of reasoning."""

from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import internals
from tests.reply.formats.test_vectors import tiny
from tests.reply.formats.vectors import FAMILIES
from tests.reply.replies import FORMATS, add_up, encode, run, spelled, start, summary
from tests.support import load, sweep
from tokenlane.reply.formats.patterns import split

CALL = '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'
OTHER = '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>'
F, G = ("f", '{"n": 1}'), ("g", "{}")
# In the others, a call begins a message of its own, or counts only at the start.
QUOTABLE = [
    name
    for name, form in FORMATS.items()
    if form.reasoning and form.calls and name not in ("gpt_oss", "solar")
]


def read(text, name="hermes", reason="stop", prompt=""):
    """What a reply is read as, whole, by ids, and through a saved state after each id."""
    ids = encode(tiny(), text)
    begin = partial(start, tiny(), name, skip_special_tokens=False)
    whole = run(begin(prompt), [ids], reason)
    assert run(begin(prompt), ids, reason) == whole
    stream = begin(prompt)
    deltas = []
    for token_id in ids:
        deltas += stream.push(token_id)
        state = internals.save(stream)
        stream = begin()
        internals.resume(stream, state)
    assert summary(*add_up(deltas + stream.finish(reason))) == whole
    return whole


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Not {CALL} here.</think>No.", ("No.", f"Not {CALL} here.", [])),
        (f"Not {CALL}</think>No.", ("No.", f"Not {CALL}", [])),
        (f"Not {CALL}</think>  No.", ("  No.", f"Not {CALL}", [])),
        (f"Not {CALL} here.", ("", f"Not {CALL} here.", [])),
        (f"Maybe {CALL}</think>\n\n{OTHER}", ("", f"Maybe {CALL}", [G])),
        (f"Not {CALL}, but\n{OTHER}", ("", f"Not {CALL}, but", [G])),
        (f"As {CALL[:-16]} and so on</think>No.", ("No.", f"As {CALL[:-16]} and so on", [])),
        (f"Go.\n\n{CALL}", ("", "Go.", [F])),
        (f"Go.\n\n{CALL}\n{OTHER}\n</think>\n\n", ("", "Go.", [F, G])),
        (f"Go.\n\n{CALL}</tool_call></think> </think>\n", ("", "Go.", [F])),
    ],
)
def test_a_call_inside_reasoning_counts_only_if_the_reply_ends_with_it(text, expected):
    assert read(f"<think>{text}") == expected


def test_a_call_that_is_cut_inside_reasoning_is_reasoning():
    assert read(f"<think>As {CALL[:-16]}", reason="length") == ("", f"As {CALL[:-16]}", [])


def test_reasoning_flows_again_as_soon_as_prose_follows_a_call():
    stream = start(tiny(), "hermes")
    stream.push(encode(tiny(), f"<think>Not {CALL} b"))
    assert stream.message["reasoning"] == f"Not {CALL} b"
    assert stream.in_reasoning


@pytest.mark.parametrize("cut", [4, 15, 40, len(CALL) + 4])
def test_a_prompt_that_ends_in_a_quoted_call_is_not_echoed(cut):
    text = f"Not {CALL} here."
    prompt = f"<|im_start|>assistant\n<think>{text[:cut]}"
    assert read(f"{text[cut:]}</think>No.", prompt=prompt) == ("No.", text[cut:], [])


@pytest.mark.parametrize("name", sweep(QUOTABLE))
def test_reasoning_may_quote_calls_in_every_format(name):
    opener, _, closer = split(FORMATS[name].reasoning[0])
    calls = FAMILIES[name].replies[0].text.partition("🦉")[2]
    for frame in FORMATS[name].ignore:
        calls = calls.replace(frame, "")
    assert read(f"{opener}Not {calls} here{closer}No", name) == ("No", f"Not {calls} here", [])
    assert read(f"{opener}Go{calls}", name)[2] == list(FAMILIES[name].replies[0].calls)


@given(st.lists(st.sampled_from([CALL, CALL[:20], "</tool_call>", "<to", "\n", " ", "a", "{"])))
def test_reasoning_that_is_followed_by_an_answer_comes_back_whole(pieces):
    thought = f"A{''.join(pieces)}z"
    for ids_of in (encode, spelled):
        ids = [*encode(tiny(), "<think>"), *ids_of(tiny(), thought), *encode(tiny(), "</think>No")]
        assert run(start(tiny(), "hermes"), ids) == ("No", thought, [])


@pytest.mark.parametrize("name", ["think", "hermes", "mistral", "seed", "gemma_4"])
@pytest.mark.parametrize("answer", ["print('{0}x{1}')", "Write {0}x{1}", "End with {1}, then go."])
def test_an_answer_may_quote_the_markers_of_reasoning(name, answer):
    opener, closer = FORMATS[name].reasoning_markers
    answer = answer.format(opener, closer)
    text = f"{opener}Hm{closer}{answer}"
    tok = load("smollm2").with_added_tokens([opener.removesuffix("thought"), closer], special=True)
    for each in (tok, tiny(), load("smollm2")):
        assert run(start(each, name, tools=None), encode(each, text)) == (answer, "Hm", [])


@pytest.mark.parametrize("closed", ["<think>\n\n</think>\n\n", "</think>"])
def test_a_prompt_that_turns_reasoning_off_has_ended_it(closed):
    answer = "print('<think>x</think>')"
    assert read(answer, prompt=f"<|im_start|>assistant\n{closed}") == (answer, "", [])


@pytest.mark.parametrize(("end", "calls"), [("", []), ("</think>", []), (f"\n{CALL}", [F])])
def test_a_stray_closer_at_the_end_of_an_answer_is_dropped(end, calls):
    assert read(f"<think>Hm</think>Yes.</think>{end}") == ("Yes.", "Hm", calls)
