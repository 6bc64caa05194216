import hashlib
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import BACKENDS, MODELS, data, folder, load, reference, tricky_text
from tokenlane import InvalidInput, Tokenizer
from tokenlane.tokenizer.tokenizer import core_of


def markers(name):
    added = list(core_of(load(name)).added_ids)
    return added[:3] + added[-3:]


def corpus():
    return [path.read_text() for path in sorted(data("text").rglob("*.*"))]


def digest(batch):
    return hashlib.sha256(json.dumps(batch).encode()).hexdigest()[:16]


# Of the ids that tokenizers 0.23 gives for `corpus()` from each model's own tokenizer.json.
DIGESTS = {
    "gpt2": "37f7621a1685d45a",
    "smollm2": "4b35cc6d7d12a3c2",
    "smolvlm": "4b35cc6d7d12a3c2",
    "t5": "e964b18b099e1d87",
    "bert": "8a3170c7a0e05527",
    "minilm": "8a3170c7a0e05527",
    "xlm-roberta": "cbcb142cd69855f7",
    "roberta": "c6c83ec24b1ca8ed",
    "qwen3": "c19ae044f77f5d42",
    "llama-3.1": "e98c91c972825cc4",
    "gpt-oss": "53b1e489e3b53143",
    "deepseek-v3": "0b634b23998c9814",
    "glm-4.6": "2848ca427ea4e445",
    "mistral-nemo": "d033ac8774213c38",
    "phi-3": "7fbb97d594441cdc",
}


@pytest.mark.parametrize("name", MODELS)
def test_ids_equal_the_models_own_file_on_real_text(name):
    assert digest(load(name).encode_batch(corpus())) == DIGESTS[name]


@pytest.mark.skipif(len(BACKENDS) == 1, reason="without fastokens, the test above shows this")
@pytest.mark.parametrize("name", ["qwen3", "gpt-oss", "smollm2"])
def test_ids_are_the_same_without_the_accelerator(name):
    texts = [text[:5000] for text in corpus()]
    expected = [reference(name).encode(text).ids for text in texts]
    assert load(name, "tokenizers").encode_batch(texts) == expected


@pytest.mark.parametrize("name", MODELS)
def test_ids_equal_the_models_own_file_on_tricky_text(name):
    tok, own = load(name), reference(name)
    tok.encode("warm the accelerator " * 100)

    @given(tricky_text(*markers(name)), st.booleans())
    def check(text, special):
        expected = own.encode(text, add_special_tokens=special).ids
        assert tok.encode(text, add_special_tokens=special) == expected
        assert tok.encode_batch([text, text], add_special_tokens=special) == [expected] * 2

    check()


@pytest.mark.parametrize("name", MODELS)
def test_truncation_is_a_slice_of_the_whole(name):
    tok = load(name)
    framed, bare = (reference(name).encode("a", add_special_tokens=on).ids for on in (True, False))
    at = framed.index(bare[0])
    before, after = framed[:at], framed[at + len(bare) :]

    @given(tricky_text(*markers(name), "to be ", "or not ", max_size=40), st.integers(0, 30))
    def check(text, room):
        text *= 12
        ids = reference(name).encode(text, add_special_tokens=False).ids
        limit = room + len(before + after)
        assert tok.encode(text, max_length=limit) == before + ids[:room] + after
        left = tok.encode(text, max_length=limit, truncation_side="left")
        assert left == before + ids[max(len(ids) - room, 0) :] + after

    check()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_reads_only_what_it_needs(name, side, monkeypatch):
    tok, seen = load(name), []
    backend = core_of(tok).backend
    encode = backend.encode
    monkeypatch.setattr(backend, "encode", lambda t, match: seen.append(len(t)) or encode(t, match))
    assert len(tok.encode("lamp " * 400_000, max_length=16, truncation_side=side)) == 16
    assert 0 < sum(seen) < 1000


def test_a_cut_never_falls_inside_an_added_token():
    tok = load("gpt2").with_added_tokens(["one two, three"])
    assert tok.encode("one two, three" * 50, max_length=40) == [50257] * 40


def test_end_token_survives_truncation():
    assert load("t5").encode("one two three four five", max_length=4) == [80, 192, 386, 1]


def test_truncation_and_padding_in_the_file_are_ignored(tmp_path):
    file = json.loads((folder("gpt2") / "tokenizer.json").read_text())
    file["truncation"] = {"max_length": 3, "stride": 0, "strategy": "LongestFirst"}
    file["padding"] = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 0}
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    assert Tokenizer.load(tmp_path).encode("lamp " * 9) == load("gpt2").encode("lamp " * 9)


@pytest.mark.parametrize("backend", BACKENDS)
def test_split_special_tokens_keeps_other_added_tokens(backend):
    tok = load("qwen3", backend)
    tok.encode("warm the accelerator " * 100)
    ids = tok.encode("<|im_end|><think>", split_special_tokens=True)
    assert ids == [27, 91, 318, 6213, 91, 29, 151667]
    assert tok.encode("<|im_end|><think>") == [151645, 151667]


@pytest.mark.parametrize("backend", BACKENDS)
def test_added_tokens_keep_the_ids_of_the_config_across_a_gap(backend, tmp_path):
    shutil.copy(folder("gpt2") / "tokenizer.json", tmp_path)
    listed = {"50260": {"content": "<a>", "special": True}, "50300": {"content": "<b>"}}
    config = {"added_tokens_decoder": listed, "bos_token": "<a>", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tok = Tokenizer.load(tmp_path, backend=backend)
    assert tok.encode("x<b>" * 400) == [50260, *[87, 50300] * 400]
    assert tok.decode([50260, 50258, 50300]) == "<a><b>"
    assert tok.decode([50260, 50300], skip_special_tokens=True) == "<b>"


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3"])
def test_long_s_in_a_contraction(name):
    text = "Å'ſ'tt " * 300
    assert load(name).encode(text) == reference(name).encode(text).ids


@pytest.mark.parametrize("max_length", [None, 2])
def test_half_a_surrogate_pair_is_refused_with_its_position(max_length):
    with pytest.raises(InvalidInput, match="position 4000") as caught:
        load("gpt2").encode("cut " * 1000 + "\ud83e", max_length=max_length)
    assert caught.value.param == "text"
    with pytest.raises(InvalidInput, match=r"texts\[1\].*position 4"):
        load("gpt2").encode_batch(["fine", "cut \ud83e"])


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"text": b"bytes"}, "text"),
        ({"text": ["a", "b"]}, "text"),
        ({"max_length": -1}, "max_length"),
        ({"max_length": True}, "max_length"),
        ({"max_length": 1}, "max_length"),
        ({"truncation_side": "middle"}, "truncation_side"),
    ],
)
def test_bad_options_name_their_parameter(options, param):
    with pytest.raises(InvalidInput) as caught:
        load("bert").encode(**{"text": "a", **options})
    assert caught.value.param == param


def test_a_string_is_not_a_batch():
    with pytest.raises(InvalidInput, match="list of strings"):
        load("gpt2").encode_batch("abc")
