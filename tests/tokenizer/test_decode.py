import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import MODELS, load, reference, tricky_text
from tokenlane import InvalidInput
from tokenlane.tokenizer.tokenizer import core_of


@pytest.mark.parametrize("name", MODELS)
def test_text_equals_the_models_own_decoder(name):
    tok, own = load(name), reference(name)

    @given(tricky_text(*list(core_of(tok).added_ids)[:3], "don't", "##"), st.booleans())
    def check(text, skip):
        ids = tok.encode(text)
        assert tok.decode(ids, skip_special_tokens=skip) == own.decode(
            ids, skip_special_tokens=skip
        )

    check()


@pytest.mark.parametrize("bad", [-1, 50300, 2**32, 10**5000, 1.5, True, "7", None], ids=type)
def test_bad_ids_are_refused(bad):
    tok = load("gpt2")
    for call in (
        lambda: tok.decode([13, bad]),
        lambda: tok.decode_batch([[13], [bad]]),
        lambda: tok.token_bytes(bad),
    ):
        with pytest.raises(InvalidInput, match="0 to 50256"):
            call()


def test_token_bytes_may_end_inside_a_character():
    assert load("gpt2").token_bytes(12520) == b" \xf0\x9f"


def test_a_broken_byte_does_not_take_its_neighbours_with_it():
    ids = [load("phi-3").token_id(piece) for piece in ("<0xC3>", "<0xA9>", "<0xE2>", "b")]
    assert load("phi-3").decode(ids) == "é\ufffdb"


def test_arrays_and_generators_decode():
    numpy = pytest.importorskip("numpy")
    tok = load("gpt2")
    assert tok.decode(numpy.array([15496, 995])) == tok.decode(iter([15496, 995])) == "Hello world"
    assert tok.decode([numpy.int64(15496)]) == "Hello"
