import pytest
from hypothesis import given

from tests.support import MODELS, ON_TOKENIZERS_1, load, reference, tricky_text
from tokenlane import InvalidInput
from tokenlane.tokenizer.offsets import derive_offsets
from tokenlane.tokenizer.tokenizer import core_of


@pytest.mark.parametrize(
    ("name", "text", "spans"),
    [
        ("smollm2", "Hi 世界", [(0, 2), (2, 3), (3, 4), (3, 4), (4, 5), (4, 5), (4, 5)]),
        ("roberta", "Hi there", [(0, 0), (0, 2), (3, 8), (0, 0)]),
        ("bert", "hi  there", [(0, 0), (0, 2), (4, 9), (0, 0)]),
        ("t5", "one two", [(0, 3), (4, 7), (0, 0)]),
        ("phi-3", "Hi there", [(0, 2), (2, 8)]),
    ],
)
def test_offsets_on_either_line(name, text, spans):
    assert load(name).encode_with_offsets(text) == (load(name).encode(text), spans)


def test_offsets_follow_truncation():
    ids, spans = load("t5").encode_with_offsets(
        "one two three", max_length=2, truncation_side="left"
    )
    assert (ids, spans) == ([386, 1], [(8, 13), (0, 0)])


@pytest.mark.skipif(ON_TOKENIZERS_1, reason="the reference offsets come from tokenizers 0.2x")
@pytest.mark.parametrize("name", MODELS)
def test_offsets_from_bytes_equal_the_librarys_or_are_refused(name):
    tok, core, derived = load(name), core_of(load(name)), []

    @given(tricky_text(*list(core.added_ids)[:2], *list(core.added_ids)[-2:], max_size=8))
    def check(text):
        whole = reference(name).encode(text)
        assert tok.encode_with_offsets(text) == (whole.ids, whole.offsets)
        bare = reference(name).encode(text, add_special_tokens=False)
        try:
            spans = derive_offsets(core.pipeline, core.vocabulary().bytes, text, bare.ids)
        except InvalidInput:
            return
        assert spans == bare.offsets
        derived.append(text)

    check()
    assert len(derived) >= 20


@pytest.mark.skipif(not ON_TOKENIZERS_1, reason="tokenizers 0.2x always has offsets")
def test_rewritten_text_gets_an_error_that_names_the_fix():
    with pytest.raises(InvalidInput, match="tokenizers<1"):
        load("bert").encode_with_offsets("Café")
