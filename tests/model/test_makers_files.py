"""Tekken, versioned SentencePiece, tiktoken and Grok files give their makers' ids."""

import base64
import functools
import importlib
import pickle

import pytest
from hypothesis import given, settings

from tests import makers
from tests.makers import kimi_files, llama_file, mistral_file, ranks, sample_and_all
from tests.model.writers import write_folder
from tests.support import BACKENDS, data, tricky_text
from tokenlane import LoadError, Tokenizer, inspect_model

# As the makers write them.
KIMI_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
GROK_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GROK_SPECIAL = ["<|pad|>", "<|separator|>", "<|eos|>"]
STAND_IN_SIZE = 30_000
QUICK = ["v3", "tekken", "llama3", "kimi", "grok"]
OTHERS = [name for name in [*makers.MISTRAL_FILES, "llama4"] if name not in QUICK]
NAMES = [*QUICK, *(pytest.param(name, marks=pytest.mark.peers) for name in OTHERS)]


def grok_file(count):
    def entries(tokens, first_id):
        return [{"bytes": list(token), "token": i} for i, token in enumerate(tokens, first_id)]

    return {
        "special_tokens": entries(map(str.encode, GROK_SPECIAL), 0),
        "regular_tokens": entries(ranks(count), len(GROK_SPECIAL)),
        "word_split": "V1",
    }


def source(name):
    if name == "kimi":
        return data("makers", "kimi-k2.6")
    if name == "grok":
        return makers.scratch_folder(name, {"tokenizer.tok.json": grok_file(STAND_IN_SIZE)})
    return llama_file(name[-1]) if name.startswith("llama") else mistral_file(name)


@functools.cache
def ours(name, backend="auto"):
    return Tokenizer.load(source(name), backend=backend)


@functools.cache
def llama(name):
    llama_file(name[-1])
    return importlib.import_module(f"llama_models.{name}.tokenizer").Tokenizer.get_instance()


@functools.cache
def theirs(name):
    """The makers' way to encode a plain text."""
    if name.startswith("llama"):
        return functools.partial(llama(name).encode, bos=True, eos=False)
    if name in makers.MISTRAL_FILES:
        tokenizer = makers.mistral_reference(name).instruct_tokenizer.tokenizer
        return functools.partial(tokenizer.encode, bos=True, eos=False)
    if name == "grok":
        ids = {token: rank + len(GROK_SPECIAL) for token, rank in ranks(STAND_IN_SIZE).items()}
    else:
        rows = map(bytes.split, (source(name) / "tiktoken.model").read_bytes().splitlines())
        ids = {base64.b64decode(token): int(rank) for token, rank in rows}
    pattern = GROK_PATTERN if name == "grok" else KIMI_PATTERN
    tiktoken = pytest.importorskip("tiktoken")
    return tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ids, special_tokens={}).encode


@pytest.mark.extended
@sample_and_all
@pytest.mark.parametrize("name", NAMES)
def test_ids_are_the_makers_on_real_text(name, whole):
    paths = sorted(path for path in data("text").rglob("*") if path.is_file())
    assert len(paths) > 50
    backends = ["auto"] if not whole or name.startswith("v") else ["auto", BACKENDS[0]]
    for path in paths:
        text = path.read_text()[: None if whole else 1500]
        # Llama's library cuts a text after every 400,000 characters, wherever that falls.
        for start in range(0, len(text), 400_000):
            piece = text[start : start + 400_000]
            expected = theirs(name)(piece)
            for backend in backends:
                assert ours(name, backend).encode(piece) == expected, path.name
            assert ours(name).decode(expected, skip_special_tokens=True) == piece


@pytest.mark.parametrize("name", NAMES)
def test_ids_are_the_makers_on_tricky_text(name):
    tokenizer = ours(name)
    reference = theirs(name)

    @settings(max_examples=150)
    @given(tricky_text("<s>", "[INST]", "<|eot_id|>", "<|eos|>", "々〇", "中A文", "aaaaa", "=" * 9))
    def check(text):
        assert tokenizer.encode(text, split_special_tokens=True) == reference(text)

    check()


@pytest.mark.parametrize("name", ["llama3", pytest.param("llama4", marks=pytest.mark.peers)])
def test_llama_has_its_special_tokens_and_ends(name):
    tokenizer = ours(name)
    special = llama(name).special_tokens
    assert {token: tokenizer.token_id(token) for token in special} == special
    assert tokenizer.vocab_size == max(special.values()) + 1
    assert tokenizer.end_ids == set(llama(name).stop_tokens)
    assert tokenizer.pad_token_id == llama(name).pad_id


@pytest.mark.extended
def test_tekken_has_its_special_tokens_and_is_cut_to_size():
    reference = makers.mistral_reference("tekken").instruct_tokenizer.tokenizer
    tokenizer = ours("tekken")
    assert list(map(tokenizer.token, range(1000))) == reference.vocab()[:1000]
    assert tokenizer.vocab_size == reference.n_words == 131_072
    assert (tokenizer.bos_token_id, tokenizer.end_ids, tokenizer.pad_token_id) == (1, {2}, 11)
    assert tokenizer.encode("[INST]</s>") == [1, 3, 2]


def test_kimi_and_grok_have_their_special_tokens():
    kimi = ours("kimi")
    assert kimi.encode("<|im_user|>[EOS]") == [163_587, 163_585]
    assert kimi.token(163_837) == "<|reserved_token_163837|>"
    assert kimi.end_ids == {163_585, 163_586}
    assert ours("grok").encode("<|separator|>") == [1]
    assert ours("grok").end_ids == {1, 2}


def test_mistrals_own_folder_is_read_with_its_params(tmp_path):
    params = {"max_position_embeddings": 4096, "vocab_size": 8192}
    files = {"tekken.json": makers.small_tekken("v13"), "params.json": params}
    tokenizer = Tokenizer.load(write_folder(tmp_path, files))
    assert inspect_model(tmp_path).context_length == 4096
    assert pickle.loads(pickle.dumps(tokenizer)).encode("A lamp.") == tokenizer.encode("A lamp.")


def test_rank_file_with_a_byte_order_mark_and_crlf_is_the_same(tmp_path):
    files = kimi_files(2000)
    clean = Tokenizer.load(write_folder(tmp_path / "clean", files))
    files["tokenizer.model"] = b"\xef\xbb\xbf" + files.pop("tiktoken.model").replace(b"\n", b"\r\n")
    saved = Tokenizer.load(write_folder(tmp_path / "saved", files))
    assert saved.encode("The lamp is lit.") == clean.encode("The lamp is lit.")


def _without(mapping, key):
    return {name: value for name, value in mapping.items() if name != key}


def _tekken(change):
    return {"tekken.json": change(makers.small_tekken("v13"))}


def _kimi(**changes):
    return kimi_files(300) | {name.replace("__", "."): value for name, value in changes.items()}


OTHER_CODE = {"auto_map": {"AutoTokenizer": ["tokenization_qwen.QWenTokenizer", None]}}
REFUSED = {
    r"code of its tokenizer \(tokenization_qwen": lambda: _kimi(tokenizer_config__json=OTHER_CODE),
    r"tokenizer \(unnamed\)": lambda: {"tokenizer.model": _kimi()["tiktoken.model"]},
    "added_tokens_decoder": lambda: _kimi(tokenizer_config__json={}),
    "has 299 tokens": lambda: _kimi(tiktoken__model=kimi_files(299)["tiktoken.model"]),
    "line 2 is not": lambda: _kimi(tiktoken__model="IQ== 0\n<html>\n"),
    "do not count up": lambda: _kimi(tiktoken__model="IQ== 0\nIg== 2\n"),
    "by the rule 'V2'": lambda: {"tokenizer.tok.json": grok_file(300) | {"word_split": "V2"}},
    "some byte has no token": lambda: {"tokenizer.tok.json": grok_file(200)},
    "not a valid Grok": lambda: {"tokenizer.tok.json": "{"},
    "not a valid tekken": lambda: _tekken(lambda tekken: _without(tekken, "config")),
    "lists no special": lambda: _tekken(lambda tekken: _without(tekken, "special_tokens")),
    "8000 different": lambda: _tekken(lambda tekken: tekken | {"vocab": tekken["vocab"][:500]}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_unknown_or_damaged_files_are_refused_by_their_cause(tmp_path, message):
    with pytest.raises(LoadError, match=message):
        Tokenizer.load(write_folder(tmp_path, REFUSED[message]()))
