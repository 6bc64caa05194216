import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import load
from tokenlane import BadWords, InvalidInput, bad_word_ids


def test_both_forms_are_banned_whatever_their_lengths():
    assert bad_word_ids(load("gpt2"), ["lantern"]) == [[9620, 759], [41207]]
    assert bad_word_ids(load("gpt2"), [" lantern", "lantern"]) == [[9620, 759], [41207]]


@pytest.mark.parametrize("model", ["phi-3", "xlm-roberta", "qwen3"])
def test_a_tokenizer_that_adds_a_space_still_gets_the_bare_form(model):
    tok = load(model)
    forms = {b"".join(map(tok.token_bytes, ids)) for ids in bad_word_ids(tok, ["lantern"])}
    assert forms >= {b"lantern", b" lantern"}


def test_whitespace_and_control_tokens_can_be_banned():
    sequences = bad_word_ids(load("smollm2"), ["\n", "<|im_start|>"])
    assert [198] in sequences
    assert [1] in sequences


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["fine", "\u200b"], r"bad_words\[1\].*no token"),
        ([""], r"bad_words\[0\].*no token"),
        (["cut \ud83e"], r"bad_words\[0\].*surrogate"),
        ([7], r"bad_words\[0\] must be a string"),
        ("word", "must be a list"),
        (["a" * 257], "over 256"),
        (["a"] * 1025, "limit is 1024"),
    ],
)
def test_a_bad_entry_is_named(words, message):
    with pytest.raises(InvalidInput, match=message) as raised:
        bad_word_ids(load("bert"), words)
    assert raised.value.param == "bad_words"


@given(st.data())
def test_the_mask_bans_exactly_the_ids_that_complete_a_word(data):
    words = BadWords(load("gpt2"), ["lantern", "lantern fish", "a", "antidisestablishment"])
    starts = [ids[:n] for ids in words.sequences for n in range(len(ids) + 1)]
    sampled = [i for ids in data.draw(st.lists(st.sampled_from(starts), max_size=3)) for i in ids]
    expected = {ids[-1] for ids in words.sequences if [*sampled, ids[-1]][-len(ids) :] == ids}
    assert set(words.banned_after(sampled)) == expected
