"""tokenizer.model, vocab.json with merges.txt, and vocab.txt."""

import io
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.model.writers import BYTES, write_folder
from tests.support import HUB, data, folder, load, tricky_text
from tokenlane import LoadError, Tokenizer

TINY_VOCAB = {"vocab.json": {text: i for i, text in enumerate([*BYTES, "ab"])}}


def older_copy(path, name, *files):
    """A hub model's folder, as it was before it had a tokenizer.json."""
    for config in folder(name).glob("*config.json"):
        shutil.copy(config, path)
    for file in files:
        shutil.copy(hf_hub_download(HUB[name], file), path)
    return Tokenizer.load(path)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("gpt2", ["vocab.json", "merges.txt"]),
        ("roberta", ["vocab.json", "merges.txt"]),
        ("bert", ["vocab.txt"]),
    ],
)
def test_older_files_give_the_ids_of_the_tokenizer_json(tmp_path, name, files):
    older, newer = older_copy(tmp_path, name, *files), load(name)
    assert (older.vocab_size, older.end_ids) == (newer.vocab_size, newer.end_ids)

    @given(tricky_text("<|endoftext|>", "</s>", "[SEP]", "[MASK]", "<mask>"))
    def check(text):
        ids = older.encode(text)
        assert ids == newer.encode(text)
        assert older.decode(ids) == newer.decode(ids)

    check()


def test_t5_gets_its_sentinels_and_its_end_token(tmp_path):
    older, text = older_copy(tmp_path, "t5", "spiece.model"), "A  ﬁne <extra_id_0> day"
    assert older.encode(text) == load("t5").encode(text)
    assert older.vocab_size == 32100
    assert older.decode(older.encode("one two")) == "one two</s>"
    assert 0 not in older.encode("a <pad> b", split_special_tokens=True)


def test_t5_keeps_its_sentinels_beside_added_tokens(tmp_path):
    older = older_copy(tmp_path, "t5", "spiece.model")
    write_folder(tmp_path, {"added_tokens.json": {"<new>": 32100}, "tokenizer_config.json": {}})
    text = "<extra_id_0> day"
    assert Tokenizer.load(tmp_path).encode(f"<new>{text}") == [32100, *older.encode(text)]


@pytest.mark.extended
def test_qwen_vocabulary_gets_qwens_split(tmp_path):
    source = data("tokenizers", "qwen3")
    model = json.loads((source / "tokenizer.json").read_bytes())["model"]
    merges = "\n".join(m if isinstance(m, str) else " ".join(m) for m in model["merges"])
    shutil.copy(source / "tokenizer_config.json", tmp_path)
    write_folder(tmp_path, {"vocab.json": model["vocab"], "merges.txt": merges})
    text = "<|im_start|>e\u0301 20480 I'LL (go)\n\n<tool_call>"
    assert Tokenizer.load(tmp_path).encode(text) == load("qwen3").encode(text)


def test_bom_and_crlf_change_nothing(tmp_path):
    bpe = write_folder(tmp_path / "a", TINY_VOCAB | {"merges.txt": "\ufeff#version: 1\r\na b\r\n"})
    assert (
        Tokenizer.load(bpe).encode("ab") == Tokenizer.load(bpe / "merges.txt").encode("ab") == [256]
    )
    bert = write_folder(tmp_path / "b", {"vocab.txt": "\ufeff[UNK]\r\n[CLS]\r\n[SEP]\r\ntea\r\n"})
    assert Tokenizer.load(bert).encode("tea ?") == [1, 3, 0, 2]


def test_stray_blanks_in_vocab_txt_take_no_ids(tmp_path):
    tok = Tokenizer.load(write_folder(tmp_path, {"vocab.txt": "[UNK] \r[CLS]\r[SEP]\rtea \r \r\r"}))
    assert (tok.encode("tea"), tok.vocab_size) == ([1, 3, 2], 4)


def test_cased_bert_keeps_case(tmp_path):
    files = {
        "vocab.txt": "[UNK]\n[CLS]\n[SEP]\ne\nÉ",
        "tokenizer_config.json": {"do_lower_case": False},
    }
    assert Tokenizer.load(write_folder(tmp_path, files)).encode("É") == [1, 4, 2]


REMOTE = {"tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["own.Own", None]}}}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (REMOTE | {"qwen.vocab": ""}, "needs remote code"),
        (REMOTE | {"tokenizer.model": ""}, "needs remote code"),
        ({"tokenizer.model": "IQ== 0\nIg== 1\n"}, "tiktoken ranks"),
        ({"tokenizer.model": ""}, "not a valid SentencePiece model"),
        ({"spiece.model": "", "config.json": {"model_type": "albert"}}, r"class \(albert\)"),
        ({"vocab.txt": "a\nb\n"}, r"lacks \[UNK\]"),
        (TINY_VOCAB | {"merges.txt": "a b\nb c\n"}, "Line 2"),
        ({"vocab.json": {"a": "0"}, "merges.txt": ""}, "must map tokens to ids"),
        ({"vocab.json": {"a</w>": 0}, "merges.txt": ""}, "not a byte-level"),
        (TINY_VOCAB | {"merges.txt": "", "added_tokens.json": {"a": None}}, "added_tokens.json"),
    ],
)
def test_files_that_do_not_decide_the_ids_are_refused(tmp_path, files, message):
    with pytest.raises(LoadError, match=message):
        Tokenizer.load(write_folder(tmp_path, files))


def field(number, payload):
    return bytes([number << 3 | 2, len(payload)]) + payload


def test_damaged_sentencepiece_model_loads_or_gives_a_load_error(tmp_path):
    pieces = [field(1, b"<unk>") + b"\x18\x02", *(field(1, t.encode()) for t in ("▁", "a", "▁a"))]
    sound = b"".join(field(1, piece) for piece in pieces) + field(2, b"\x18\x02") + field(3, b"")
    path = tmp_path / "tokenizer.model"
    path.write_bytes(sound)
    assert Tokenizer.load(path).encode(" a  aa b") == [3, 3, 2, 1, 0]
    for size in range(len(sound)):
        path.write_bytes(sound[:size])
        with pytest.raises(LoadError):
            Tokenizer.load(path)

    outcomes = Counter()

    @settings(max_examples=300)
    @given(st.integers(0, len(sound) - 1), st.binary(min_size=1, max_size=2))
    def check(at, patch):
        path.write_bytes(sound[:at] + patch + sound[at + len(patch) :])
        try:
            tok = Tokenizer.load(path)
            assert max(tok.encode("a b")) < tok.vocab_size
            outcomes["loaded"] += path.read_bytes() != sound
        except LoadError:
            outcomes["refused"] += 1

    check()
    assert min(outcomes["loaded"], outcomes["refused"]) >= 10, outcomes


def test_damaged_normalization_table_is_refused_at_load(tmp_path):
    model = Path(hf_hub_download(HUB["t5"], "spiece.model")).read_bytes()
    at = model.rindex(b"nmt_nfkc") + 100
    write_folder(tmp_path, {"spiece.model": model[:at] + b"\x7f" * 64 + model[at + 64 :]})
    with pytest.raises(LoadError, match="normalization table"):
        Tokenizer.load(tmp_path)


LLAMA = {"byte_fallback": True, "normalization_rule_name": "identity"}
AS_WRITTEN = {"add_dummy_prefix": False, "remove_extra_whitespaces": False}


@pytest.mark.full
@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        LLAMA,
        LLAMA | {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True},
        LLAMA | AS_WRITTEN | {"user_defined_symbols": ["<b>", "\n", "1"]},
        LLAMA | {"split_by_whitespace": False, "user_defined_symbols": ["\n", "1"]},
    ],
    ids=["usual", "bytes", "spaces", "symbols", "phrases"],
)
def test_ids_are_those_of_sentencepiece(tmp_path, algorithm, options):
    from pydoc_data.topics import topics

    import sentencepiece

    lines = "\n".join(topics.values()).split("\n")[:4000]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type=algorithm,
        vocab_size=1000,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    tok = Tokenizer.load(write_folder(tmp_path, {"tokenizer.model": model.getvalue()}))
    prose = [line for line in lines[::10] if not any(3 * sign in line for sign in " *=-+.")]
    assert tok.encode_batch(prose, add_special_tokens=False) == oracle.encode(prose)

    @given(tricky_text("<b>", max_size=12).filter(lambda text: "▁" not in text))
    def check(text):
        assert tok.encode(text, add_special_tokens=False) == oracle.encode(text)

    check()
