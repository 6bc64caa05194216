import pytest
from hypothesis import given

from tests.support import MODELS, ON_TOKENIZERS_1, data, load, reference, tricky_text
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


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("minilm", "Hello world", ["Hello", "world"]),
        ("minilm", "CAFÉ, 世界 a🦉b! Straße", ["CAFÉ", ",", "世", "界", "a🦉b", "!", "St", "raße"]),
        ("xlm-roberta", "ﬁne  Ｔｅａ…", ["ﬁne", "Ｔｅａ", "…"]),
        ("smollm2", "a\x04 lamp", ["a", " lamp"]),
    ],
)
def test_spans_point_into_text_that_the_tokenizer_rewrites(name, text, parts):
    ids = load(name).encode(text, add_special_tokens=False)
    spans = core_of(load(name)).offsets().spans(text, ids)
    assert [text[start:end] for start, end in spans] == parts


@pytest.mark.skipif(not ON_TOKENIZERS_1, reason="tokenizers 0.2x has offsets of its own")
@pytest.mark.parametrize("name", MODELS)
def test_every_text_has_spans_in_order(name):
    markers = list(core_of(load(name)).added_ids)

    @given(tricky_text(*markers[:2], *markers[-2:], "\x04", "İ"))
    def check(text):
        ids, spans = load(name).encode_with_offsets(text, add_special_tokens=False)
        assert ids == load(name).encode(text, add_special_tokens=False)
        assert len(spans) == len(ids)
        assert all(0 <= start <= end <= len(text) for start, end in spans)
        assert [end for _, end in spans] == sorted(end for _, end in spans)

    check()


@pytest.mark.skipif(ON_TOKENIZERS_1, reason="the reference offsets come from tokenizers 0.2x")
@pytest.mark.parametrize("name", MODELS)
def test_derived_offsets_equal_the_librarys(name):
    core = core_of(load(name))

    def compare(text):
        whole = reference(name).encode(text)
        assert load(name).encode_with_offsets(text) == (whole.ids, whole.offsets)
        bare = reference(name).encode(text, add_special_tokens=False)
        assert core.offsets().spans(text, bare.ids) == bare.offsets

    # The library shifts its spans after a control character that it drops, and a token that strips
    # spaces tells U+2581 from a space.
    texts = tricky_text(*list(core.added_ids)[:2], *list(core.added_ids)[-2:], max_size=8)
    given(texts.filter(lambda text: "\x1c" not in text and "▁" not in text))(compare)()
    for file in sorted(data("text", "udhr").iterdir()):
        compare(file.read_text()[:600])
