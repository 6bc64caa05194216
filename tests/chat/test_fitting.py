import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.chat.helpers import TOOL, calls, renderer, result, says
from tests.support import load
from tokenlane import InvalidInput
from tokenlane.chat.chat_format import ChatFormat
from tokenlane.tokenizer.tokenizer import core_of

SYSTEM = says("system", "Be brief.")


def dialogue(turns):
    said = [says(role, f"turn {n}") for n in range(turns) for role in ("user", "assistant")]
    return [SYSTEM, *said, says("user", "Last")]


def test_the_error_gives_both_numbers():
    count = len(renderer("smollm2").render(dialogue(3)).ids)
    assert renderer("smollm2").render(dialogue(3), max_prompt_tokens=count).dropped == ()
    with pytest.raises(InvalidInput, match=f"has {count} tokens but the limit is {count - 1}"):
        renderer("smollm2").render(dialogue(3), max_prompt_tokens=count - 1)


@given(st.integers(20, 200))
def test_drop_oldest_drops_as_few_whole_turns_as_it_can(limit):
    chat, render = dialogue(10), renderer("smollm2").render
    candidates = [render([SYSTEM, *chat[start:]]) for start in range(1, len(chat), 2)]
    turns, best = next((n, p) for n, p in enumerate(candidates) if len(p.ids) <= limit)
    prompt = render(chat, max_prompt_tokens=limit, overflow="drop_oldest")
    assert (prompt.ids, prompt.dropped) == (best.ids, tuple(range(1, 1 + 2 * turns)))


def test_the_system_prompt_and_last_turn_are_never_dropped():
    with pytest.raises(InvalidInput, match="every turn dropped"):
        renderer("smollm2").render(dialogue(3), max_prompt_tokens=10, overflow="drop_oldest")


def test_a_call_is_not_parted_from_its_result():
    chat = [says("user", "a"), calls(), says("user", "wait"), result(), says("user", "Last")]
    limit = len(renderer("qwen3").render(chat, tools=[TOOL]).ids) - 1
    fit = renderer("qwen3").render(
        chat, tools=[TOOL], max_prompt_tokens=limit, overflow="drop_oldest"
    )
    assert fit.dropped == (0, 1, 2, 3)


def test_renders_grow_with_the_logarithm(monkeypatch):
    renders, write = [], ChatFormat.write_pieces
    monkeypatch.setattr(ChatFormat, "write_pieces", lambda *args: renders.append(1) or write(*args))
    renderer("smollm2").render(dialogue(1000), max_prompt_tokens=5000, overflow="drop_oldest")
    assert 2 < len(renders) <= 12


def test_whitespace_that_a_token_strips_does_not_make_a_prompt_hopeless():
    assert (
        len(renderer("phi-3").render([says("user", " " * 3000 + "hi")], max_prompt_tokens=9).ids)
        < 9
    )


def test_a_hopeless_prompt_is_refused_before_it_is_encoded(monkeypatch):
    renderer("smollm2").render([SYSTEM])
    monkeypatch.setattr(core_of(load("smollm2")).backend, "encode", None)
    with pytest.raises(InvalidInput, match=r"at least \d+ tokens, but the limit is 100"):
        renderer("smollm2").render([says("user", "lamp " * 100_000)], max_prompt_tokens=100)
