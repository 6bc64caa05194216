import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import MODELS, load, sweep
from tokenlane import Detokenizer, InvalidInput


def deltas(name, ids, **options):
    stream = Detokenizer(load(name), **options)
    return [*map(stream.push, ids), stream.finish()]


def test_a_character_is_never_split():
    assert deltas("gpt2", [4883, 12520, 99, 231]) == ["owl", " ", "", "🦉", ""]


def test_prompt_ending_mid_character_is_not_echoed():
    prompt = [4883, 12520, 99]
    assert deltas("gpt2", [231], prompt_ids=prompt) == ["🦉", ""]
    assert deltas("gpt2", [13], prompt_ids=prompt) == [".", ""]
    assert deltas("gpt2", [], prompt_ids=prompt) == [""]


def test_start_of_text_space_rule_applies_once():
    assert deltas("xlm-roberta", [26156, 45364], prompt_ids=[50997]) == [" tea", " cup", ""]
    assert deltas("xlm-roberta", [26156, 45364], prompt_ids=[0]) == ["tea", " cup", ""]


def test_a_real_replacement_character_is_text():
    assert deltas("gpt2", [14774, 20543]) == ["bad", " \ufffd", ""]


def test_invalid_bytes_do_not_pile_up():
    assert deltas("gpt2", [187] * 4000) == ["\ufffd"] * 4000 + [""]


def test_byte_fallback_follows_python():
    ids = [load("phi-3").token_id(piece) for piece in ("<0xC3>", "<0xA9>", "<0xE2>", "b")]
    assert deltas("phi-3", ids) == ["", "é", "", "\ufffdb", ""]


def test_no_part_of_a_stop_is_sent():
    stream = Detokenizer(load("gpt2"), stop=["END"])
    assert [stream.push(i) for i in (1169, 23578, 13)] == ["the", " ", ""]
    assert (stream.finish("abort"), stream.finish_reason, stream.stop_reason) == ("", "stop", "END")


def test_finish_gives_the_held_back_text():
    stream = Detokenizer(load("gpt2"), stop="STOP")
    assert stream.push(load("gpt2").encode("go ST")) == "go "
    assert stream.finish_reason is None
    assert (stream.finish(), stream.finish_reason, stream.stop_reason) == ("ST", "length", None)


@pytest.mark.parametrize(
    ("output", "stop", "text"),
    [("red fox, blue fox", ["blue", ","], "red fox"), ("wxyz", ["wxyz", "xy"], "w")],
)
def test_the_stop_that_ends_first_wins(output, stop, text):
    assert Detokenizer(load("gpt2"), stop=stop).push(load("gpt2").encode(output)) == text


def test_an_end_id_ends_the_stream():
    stream = Detokenizer(load("gpt2"))
    assert [stream.push([1169, 50256, 13]), stream.push(13)] == ["the", ""]
    assert (stream.finish_reason, stream.stop_reason) == ("stop", None)


def test_a_sampled_id_in_the_padded_range_is_mute():
    assert deltas("gpt2", [1169, 50300, 13]) == ["the", "", ".", ""]


@pytest.mark.parametrize("bad", [-1, 2**32, 1.5, True, "a", [13, None]])
def test_bad_ids_are_refused_and_the_stream_goes_on(bad):
    stream = Detokenizer(load("gpt2"))
    stream.push(1169)
    with pytest.raises(InvalidInput):
        stream.push(bad)
    assert stream.push(13) == "."


@pytest.mark.parametrize("stop", [[""], [7], ["x" * 2000], ["x"] * 65])
def test_bad_stops_are_refused(stop):
    with pytest.raises(InvalidInput) as caught:
        Detokenizer(load("gpt2"), stop=stop)
    assert caught.value.param == "stop"


@pytest.mark.parametrize("name", sweep(MODELS))
def test_any_chunking_gives_the_decoded_text_up_to_the_first_stop(name):
    tok = load(name)
    ids = st.integers(0, 400) | st.integers(0, tok.vocab_size - 1)
    chunks = st.lists(st.lists(ids.filter(lambda i: i not in tok.end_ids), max_size=4), max_size=12)

    @given(
        chunks, st.lists(st.text("ae t\ufffd", min_size=1, max_size=3), max_size=2), st.booleans()
    )
    def check(chunks, stop, skip):
        flat = [i for chunk in chunks for i in chunk]
        text = tok.decode(flat, skip_special_tokens=skip)
        if hits := [s for s in stop if s in text]:
            text = text[: text.index(min(hits, key=lambda s: text.index(s) + len(s)))]
        for feed in (chunks, flat):
            assert "".join(deltas(name, feed, stop=stop, skip_special_tokens=skip)) == text

    check()


def test_an_included_stop_is_sent_and_nothing_is_held_back():
    stream = Detokenizer(load("gpt2"), stop="to b", include_stop_str_in_output=True)
    assert [*map(stream.push, load("gpt2").encode("go to bed now"))] == ["go", " to", " b", ""]
    assert (stream.stop_reason, stream.token_count) == ("to b", 3)


@pytest.mark.parametrize(("least", "text"), [(1, ""), (2, "a b "), (3, "a b "), (4, "a b a b c")])
def test_a_stop_counts_only_if_it_ends_after_min_tokens(least, text):
    ids = load("gpt2").encode("a b a b c")
    assert "".join(deltas("gpt2", ids, stop="a b", min_tokens=least)) == text


@pytest.mark.parametrize(("include", "text"), [(False, "the the"), (True, "the the.")])
def test_a_stop_id_ends_the_stream(include, text):
    stream = Detokenizer(load("gpt2"), stop_token_ids=[13], include_stop_str_in_output=include)
    assert "".join(map(stream.push, [1169, 262, 13, 262])) == text
    assert (stream.finish_reason, stream.stop_reason, stream.token_count) == ("stop", 13, 3)


@pytest.mark.parametrize("options", [{"ignore_eos": True}, {"min_tokens": 2}])
def test_an_end_id_can_be_passed_over(options):
    assert deltas("gpt2", [1169, 50256, 13], **options) == ["the", "", ".", ""]
