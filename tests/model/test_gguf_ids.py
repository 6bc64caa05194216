"""A GGUF file's ids are llama.cpp's, on every backend."""

import json
import pickle
import random
import shutil
import subprocess
from base64 import b64decode
from itertools import product
from pathlib import Path
from zlib import crc32

import pytest
from hypothesis import given

from tests.model.writers import (
    BYTE,
    BYTES,
    CONTROL,
    NORMAL,
    UNKNOWN,
    convert_to_gguf,
    tiny_gguf,
    write_gguf,
)
from tests.support import BACKENDS, data, data_files, folder, load, tricky_text
from tokenlane import LoadError, Tokenizer
from tokenlane.model.gguf.splits import SPLITS
from tokenlane.model.load import load_model

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
# One name for each distinct way to split.
DISTINCT = sorted({split.patterns: name for name, split in reversed(SPLITS.items())}.values())
WORDS = ["a", "lamp", "The", "XY", "'s", "'LL", "1", "20480", "1234567"]
WORDS += ["²", "é", "É", "你好", "かな"]
WORDS += ["한글", "🦉", *'.,"/<`$(_。！«\t\n\xa0\u3000', " ", " ", "  ", "    ", "\n\n", "\r\n"]
SAMPLE = "".join(random.Random(0).choices(WORDS, k=3000))
# Older builds of llama.cpp mis-split combining marks and "~", so only our backends get these.
WIDER_SAMPLE = "".join(random.Random(1).choices([*WORDS, "e\u0301", "หิน", "~", "\u200d"], k=3000))


def on_each_backend(path):
    loaded = [Tokenizer.load(path, backend="tokenizers")]
    if "fastokens" in BACKENDS and (auto := Tokenizer.load(path)).backend == "fastokens":
        auto.encode("Only a long text makes it load. " * 100)
        loaded.append(auto)
    return loaded


def llama_tokenize(path, text):
    if not (program := shutil.which("llama-tokenize")):
        pytest.skip("needs llama-tokenize")
    command = [program, "-m", path, "--stdin", "--ids", "--no-escape"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=120)
    if b"unknown pre-tokenizer" in done.stderr or b"unknown tokenizer" in done.stderr:
        pytest.skip("this llama.cpp is older than the file")
    assert done.returncode == 0, done.stderr[-500:]
    return json.loads(done.stdout)


def assert_recorded_ids(path, inputs):
    texts = inputs.read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = inputs.with_suffix(".out").read_text().split("\n")[:-1]
    for tok in on_each_backend(path):
        ids = tok.encode_batch(texts, add_special_tokens=False, split_special_tokens=True)
        assert ids == [list(map(int, line.split())) for line in lines]


@pytest.mark.extended
@pytest.mark.parametrize("path", data_files("gguf/*.gguf"))
def test_llama_cpps_own_files(path):
    if (inputs := path.with_suffix(".gguf.inp")).exists():
        assert_recorded_ids(path, inputs)
    else:
        tok = Tokenizer.load(path)
        assert tok.decode(tok.encode(WIDER_SAMPLE, add_special_tokens=False)) == WIDER_SAMPLE


@pytest.mark.slow
@pytest.mark.parametrize(("name", "pre"), [("qwen3", "qwen2"), ("llama-3.1", "llama-bpe")])
def test_llama_cpps_cases_for_converted_files(tmp_path, name, pre):
    path = convert_to_gguf(folder(name), tmp_path / "m.gguf", pre)
    assert_recorded_ids(path, data("gguf", f"ggml-vocab-{pre}.gguf.inp"))


def test_smollm2_splits_digits_as_its_tokenizer_json_does(tmp_path):
    loaded = on_each_backend(convert_to_gguf(folder("smollm2"), tmp_path / "m.gguf", "smollm"))

    @given(tricky_text("<|im_end|>"))
    def check(text):
        assert all(tok.encode(text) == load("smollm2").encode(text) for tok in loaded)

    assert loaded[0].encode("in 20480 ways") == [254, 216, 34, 32, 36, 40, 32, 1853]
    check()


def telling_gguf(path, pre):
    """Any two neighbouring bytes merge, so a misplaced split shows in the ids."""
    used = [BYTES[byte] for byte in sorted(set(WIDER_SAMPLE.encode()))]
    pairs = list(product(used, used))
    random.Random(2).shuffle(pairs)
    tokens = [*BYTES, *map("".join, pairs), "<s>"]
    kinds = [NORMAL] * (len(tokens) - 1) + [CONTROL]
    merges = [*map(" ".join, pairs)]
    bos = len(tokens) - 1
    return write_gguf(
        path,
        model="gpt2",
        pre=pre,
        tokens=tokens,
        token_type=kinds,
        merges=merges,
        bos_token_id=bos,
    )


IN_CHARACTERS = {"gemma4", "mmbert", "soprano", "whitespace"}
IN_BYTES = [name for name in DISTINCT if name not in IN_CHARACTERS]


@pytest.mark.parametrize("pre", IN_BYTES)
def test_no_backend_or_shortcut_changes_a_split(tmp_path, pre):
    """The checksums are of tokenizers 0.23's ids, which the next test holds to llama.cpp's."""
    recorded = json.loads(Path(__file__).with_name("split_checksums.json").read_text())
    for tok in on_each_backend(telling_gguf(tmp_path / "m.gguf", pre)):
        ids = tok.encode(WIDER_SAMPLE, add_special_tokens=False)
        assert crc32(str(ids).encode()) == recorded[pre]
        assert tok.encode(WIDER_SAMPLE, add_special_tokens=False, max_length=999) == ids[:999]


@pytest.mark.full
@pytest.mark.parametrize("pre", IN_BYTES)
def test_every_split_is_llama_cpps(tmp_path, pre):
    path = telling_gguf(tmp_path / "m.gguf", pre)
    assert Tokenizer.load(path).encode(SAMPLE) == llama_tokenize(path, SAMPLE)


def real_text():
    names = ("en-pride-and-prejudice.txt", "json-flights.json")
    return "".join(data("text", name).read_text()[5000:25000] for name in names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pre"),
    [
        ("gpt-oss", "gpt-4o"),
        ("deepseek-v3", "deepseek-v3"),
        ("glm-4.6", "glm4"),
        ("mistral-nemo", "tekken"),
    ],
)
def test_converted_tokenizers_on_real_text(tmp_path, name, pre):
    path = convert_to_gguf(folder(name), tmp_path / "m.gguf", pre)
    tok = Tokenizer.load(path)
    texts = [file.read_text()[:4000] for file in sorted(data("text").rglob("*.txt"))]
    original = Tokenizer.load(folder(name), backend="tokenizers")
    assert tok.encode_batch(texts) == original.encode_batch(texts, add_special_tokens=False)
    assert tok.encode(real_text()) == llama_tokenize(path, real_text())


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "baichuan", "gpt-neox", "falcon"])
def test_llama_cpps_files_on_real_text_with_special_tokens(name):
    path = data("gguf", f"ggml-vocab-{name}.gguf")
    text = f"<s>a <|user|> b</s>\n{' ' * 37}c<|endoftext|> {SAMPLE}{real_text()}"
    assert Tokenizer.load(path).encode(text) == llama_tokenize(path, text)


@pytest.fixture
def t5_gguf(tmp_path):
    source = json.loads((folder("t5") / "tokenizer.json").read_bytes())
    tokens, scores = map(list, zip(*source["model"]["vocab"], strict=True))
    return write_gguf(
        tmp_path / "t5.gguf",
        model="t5",
        tokens=tokens,
        scores=scores,
        token_type=[CONTROL, CONTROL, UNKNOWN] + [NORMAL] * (len(tokens) - 3),
        precompiled_charsmap=b64decode(source["normalizer"]["precompiled_charsmap"]),
        add_space_prefix=True,
        remove_extra_whitespaces=True,
    )


def test_unigram(t5_gguf):
    tok, text = Tokenizer.load(t5_gguf), " One  ﬁne\tday</s> 🦉🦉 "
    assert tok.encode(text) == load("t5").encode(text)
    assert tok.decode(tok.encode("one two")) == "one two</s>"


@pytest.mark.full
def test_unigram_is_llama_cpps(t5_gguf):
    text = SAMPLE[:2000] + data("text", "en-pride-and-prejudice.txt").read_text()[5000:25000]
    ids = Tokenizer.load(t5_gguf).encode(text, add_special_tokens=False)
    assert ids == llama_tokenize(t5_gguf, text)


def character_gguf(path, **changes):
    """Bytes, then `▁` 256, `a` 257, `\\n` 258, `▁a` 259, `\\n\\n` 260, `a\\n` 261, `<bos>` 262."""
    tokens = [*BYTE_TOKENS, "▁", "a", "\n", "▁a", "\n\n", "a\n", "<bos>"]
    kinds = [BYTE] * 256 + [NORMAL] * 6 + [CONTROL]
    merges = ["a \n", "▁ a", "\n \n"]
    return write_gguf(
        path, tokens=tokens, token_type=kinds, merges=merges, bos_token_id=262, **changes
    )


def test_gemma_4_splits_only_lines_and_always_adds_bos(tmp_path):
    tok = Tokenizer.load(character_gguf(tmp_path / "m.gguf", model="gemma4", add_bos_token=False))
    assert tok.encode("a a\n\né") == [262, 257, 259, 260, 0xC3, 0xA9]
    assert tok.decode([259, 260, 0xC3, 0xA9]) == " a\n\né"


@pytest.mark.parametrize(
    ("pre", "ids"),
    [
        ("sarvam-moe", [257, 260, 256, 259, 0x41, 258]),
        ("mmbert", [259, 260, 256, 259, 0x41, 258]),
        ("soprano", [257, 0x20, 257, 257, 0x20]),
        ("whitespace", [257, 257, 0x41]),
    ],
)
def test_other_splits_over_characters(tmp_path, pre, ids):
    tok = Tokenizer.load(character_gguf(tmp_path / "m.gguf", model="gpt2", pre=pre))
    assert tok.encode("a\n\n  aA\n") == ids


@pytest.mark.full
def test_250_000_scored_pieces_load_without_merges(tmp_path):
    words = ["".join(w) for n in range(1, 5) for w in product("abcdefghijklmnopqrstuvw", repeat=n)]
    tokens = ["<unk>", "<s>", "</s>", "▁", *BYTE_TOKENS, *words][:250_000]
    scores = [float(-i) for i in range(len(tokens))]
    tok = Tokenizer.load(
        write_gguf(tmp_path / "m.gguf", model="llama", tokens=tokens, scores=scores)
    )
    assert [tokens[i] for i in tok.encode("abcd")] == ["<s>", "▁", "abcd"]


def test_token_types_and_end_ids(tmp_path):
    path = tiny_gguf(tmp_path / "m.gguf", pre="llama-bpe", add_bos_token=False, eot_token_id=259)
    for tok in (loaded := Tokenizer.load(path), pickle.loads(pickle.dumps(loaded))):
        assert tok.encode("ab<note>", split_special_tokens=True) == [256, 260]
        assert tok.decode([257, 260, 259], skip_special_tokens=True) == "<note>"
        assert tok.end_ids == {258, 259}


@pytest.mark.parametrize(
    ("spellings", "ending"),
    [
        (["<|im_end|>", "<|end|>"], ["<|im_end|>", "<|end|>"]),
        (["<|end|>", "<|return|>", "<|call|>"], ["<|return|>", "<|call|>"]),
        (["</s>"], []),
    ],
)
def test_undeclared_end_tokens_are_known_by_their_spelling(tmp_path, spellings, ending):
    path = write_gguf(
        tmp_path / "m.gguf", model="gpt2", tokens=[*BYTES, "ab", *spellings], merges=["a b"]
    )
    tok = Tokenizer.load(path)
    assert tok.encode("".join(ending)) == sorted(tok.end_ids)


def test_settings_come_from_the_file_and_not_from_configs_beside_it(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": "other"}')
    values = {
        "llama.context_length": 4096,
        "tokenizer.chat_template": "\ufeffD",
        "tokenizer.chat_template.tool_use": "T",
        "tokenizer.chat_templates": ["tool_use"],
    }
    path = tiny_gguf(tmp_path / "m.gguf", values, add_bos_token=True, add_eos_token=True)
    info = load_model(str(path)).info
    assert (info.context_length, info.chat_templates) == (4096, {"default": "D", "tool_use": "T"})
    assert info.named_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    assert Tokenizer.load(path).encode("ab") == [257, 256, 258]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "next-year"}, "unknown tokenizer.ggml.pre 'next-year'"),
        ({"model": "rwkv"}, "tokenizer.ggml.model 'rwkv'"),
        ({"merges": None}, "no merges"),
        ({"pre": "mmbert", "metaspace.prepend_scheme": "often"}, "prepend_scheme 'often'"),
        ({"tokens": ["a", "a"]}, "'a' twice"),
        ({"tokens": [1, 2]}, "wrong type"),
        ({"token_type": [1]}, "1 values for 261 tokens"),
        ({"model": "llama", "tokens": ["a" * 10**6]}, "absurdly long"),
    ],
)
def test_vocabulary_that_cannot_be_followed_is_refused(tmp_path, changes, message):
    with pytest.raises(LoadError, match=message):
        Tokenizer.load(tiny_gguf(tmp_path / "m.gguf", **changes))
