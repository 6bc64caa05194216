import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import ON_TOKENIZERS_1, folder, load, reference, tricky_text
from tokenlane import InvalidInput, Tokenizer
from tokenlane.tokenizer.tokenizer import encode_pair

NAMES = ["bert", "minilm", "roberta", "xlm-roberta", "t5", "gpt2", "llama-3.1"]


def library_pair(name, first, second, special, max_length, side):
    import tokenizers

    library = reference(name)
    if ON_TOKENIZERS_1:
        cut = tokenizers.Truncation(max_length=max_length, direction=side)
        return library.encode((first, second), add_special_tokens=special, truncation=cut)
    library.enable_truncation(max_length, direction=side)
    try:
        return library.encode(first, second, add_special_tokens=special)
    finally:
        library.no_truncation()


@pytest.mark.parametrize("name", NAMES)
def test_pairs_equal_the_librarys(name):
    tok = load(name)

    @given(
        tricky_text(),
        tricky_text(),
        st.booleans(),
        st.integers(6, 40),
        st.sampled_from(["left", "right"]),
    )
    def check(first, second, special, max_length, side):
        options = {"add_special_tokens": special, "max_length": max_length, "truncation_side": side}
        expected = library_pair(name, first, second, special, max_length, side)
        pair = encode_pair(tok, first, second, **options)
        assert pair.ids == expected.ids
        if special:
            assert pair.type_ids == (expected.type_ids or [0] * len(pair.ids))
        assert tok.encode(first, pair=second, **options) == pair.ids
        assert tok.encode_batch([first], pairs=[second], **options) == [pair.ids]

    check()


def test_the_longer_text_is_cut_first():
    pair = encode_pair(load("bert"), "a b", "c d e f g h", max_length=8)
    assert load("bert").decode(pair.ids) == "[CLS] a b [SEP] c d e [SEP]"
    assert (pair.type_ids, pair.kept) == ([0, 0, 0, 0, 1, 1, 1, 1], (2, 3))


@pytest.mark.parametrize(
    ("name", "files"), [("bert", ["vocab.txt"]), ("roberta", ["vocab.json", "merges.txt"])]
)
def test_older_files_join_a_pair_alike(name, files, tmp_path):
    from huggingface_hub import hf_hub_download

    from tests.support import HUB

    shutil.copy(folder(name) / "config.json", tmp_path)
    for file in files:
        shutil.copy(hf_hub_download(HUB[name], file), tmp_path)
    expected = encode_pair(load(name), "an owl", "a lamp")
    assert encode_pair(Tokenizer.load(tmp_path), "an owl", "a lamp") == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tok: tok.encode("a", pair=3), "pair must be a string"),
        (lambda tok: tok.encode("a", pair="b", max_length=2), "adds 3 special tokens"),
        (lambda tok: tok.encode_batch(["a"], pairs="b"), "pairs must be a list"),
        (lambda tok: tok.encode_batch(["a"], pairs=["b", "c"]), "1 texts but 2 pairs"),
    ],
)
def test_bad_pairs_are_refused(call, message):
    with pytest.raises(InvalidInput, match=message):
        call(load("bert"))
