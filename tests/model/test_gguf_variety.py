"""Unusual GGUF files that llama.cpp loads, and the files that lie beside them."""

import struct

import pytest
import tokenizers

from tests.model.test_gguf_ids import WIDER_SAMPLE, llama_tokenize, telling_gguf
from tests.model.writers import BYTES, CONTROL, NORMAL, tiny_gguf, write_gguf
from tokenlane import Tokenizer
from tokenlane.model.load import load_model


@pytest.mark.parametrize(
    "other", ["imatrix_unsloth", "eagle3-tiny-F16", "dflash-tiny-Q8_0", "tiny-DFlash-Q8_0", "mtp-a"]
)
def test_helper_files_beside_a_model_are_passed_over(tmp_path, other):
    tiny_gguf(tmp_path / "tiny-Q4_K_M.gguf")
    write_gguf(tmp_path / f"{other}.gguf")
    assert Tokenizer.load(tmp_path).encode("ab") == [256]


def test_a_draft_model_alone_loads(tmp_path):
    tiny_gguf(tmp_path / "eagle3-tiny-F16.gguf")
    assert Tokenizer.load(tmp_path).encode("ab") == [256]


def test_sampling_defaults(tmp_path):
    path = tiny_gguf(
        tmp_path / "m.gguf", {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    )
    assert load_model(str(path)).info.generation_config == {"temperature": 0.6, "top_k": 20}


ODD_MERGES = [
    ({"pre": "kimi-k2", "merges": None}, [97, 98, 32, 98, 99]),
    ({"merges": ["b c", "x yz", "a b"]}, [256, 32, 98, 99]),
]


@pytest.mark.parametrize(("changes", "ids"), ODD_MERGES)
def test_absent_or_useless_merges(tmp_path, changes, ids):
    assert Tokenizer.load(tiny_gguf(tmp_path / "m.gguf", **changes)).encode("ab bc") == ids


@pytest.mark.full
@pytest.mark.parametrize(("changes", "ids"), ODD_MERGES)
def test_llama_cpp_agrees_on_absent_or_useless_merges(tmp_path, changes, ids):
    assert llama_tokenize(tiny_gguf(tmp_path / "m.gguf", **changes), "ab bc") == ids


def test_nested_arrays_are_read_past(tmp_path):
    path = tiny_gguf(tmp_path / "m.gguf", {"general.nested": [[[1, 2], [3]], [["a"]]]})
    assert struct.pack("<II", 9, 9) in path.read_bytes()
    assert Tokenizer.load(path).encode("ab") == [256]


def test_raon_splits_as_its_one_pattern_does(tmp_path):
    """That pattern takes quadratic time on digits, so our table says the same in three."""
    if hasattr(tokenizers, "CompiledTokenizer"):
        pytest.skip("needs the pre-tokenizers of tokenizers 0.2x")
    scripts = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]"
    word = rf"(?:(?!{scripts})\p{{L}}\p{{M}}*)+"
    pattern = rf" ?{scripts}+| ?{word}(?: {word})*|\p{{N}}{{1,3}}(?=(?:\p{{N}}{{3}})*(?!\p{{N}}))"
    pattern += r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    path = telling_gguf(tmp_path / "m.gguf", "raon")
    reference = tokenizers.Tokenizer.from_str(load_model(str(path)).pipeline.to_json())
    steps = tokenizers.pre_tokenizers
    reference.pre_tokenizer = steps.Sequence(
        [
            steps.Split(tokenizers.Regex(pattern), "isolated"),
            steps.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    assert Tokenizer.load(path).encode(WIDER_SAMPLE) == reference.encode(WIDER_SAMPLE).ids


def spaced_gguf(path, pre, **changes):
    tokens = ["<s>", "▁", "a", "b", "\n", "▁a", "▁b", "▁a▁b"]
    return write_gguf(
        path,
        model="gpt2",
        pre=pre,
        tokens=tokens,
        token_type=[CONTROL] + [NORMAL] * 7,
        merges=["▁ a", "▁ b", "▁a ▁b"],
        bos_token_id=0,
        **changes,
    )


@pytest.mark.parametrize(
    ("pre", "scheme", "ids"),
    [
        ("domyn-small", "always", [5, 6, 0, 6, 4, 5]),
        ("domyn-small", "first", [7, 0, 3, 4, 2]),
        ("domyn-small", "never", [2, 6, 0, 3, 4, 2]),
        ("mmbert", None, [5, 6, 0, 6, 4, 5]),
        ("mmbert", "never", [2, 6, 0, 3, 4, 2]),
    ],
)
def test_prepend_scheme(tmp_path, pre, scheme, ids):
    path = spaced_gguf(tmp_path / "m.gguf", pre, **{"metaspace.prepend_scheme": scheme})
    assert Tokenizer.load(path).encode("a b<s>b\na") == ids


def test_granites_embedding_model_always_gets_bos(tmp_path):
    path = spaced_gguf(tmp_path / "m.gguf", "granite-embed-multi-311m", add_bos_token=False)
    assert Tokenizer.load(path).encode("a") == [0, 2]


@pytest.mark.parametrize(("pre", "end_ids"), [("flint", {257, 258}), ("gpt-2", set())])
def test_flint_ends_a_reply_where_the_next_turn_opens(tmp_path, pre, end_ids):
    tokens = [*BYTES, "ab", "<|user|>", "<|observation|>"]
    path = write_gguf(tmp_path / "m.gguf", model="gpt2", pre=pre, tokens=tokens, merges=["a b"])
    assert Tokenizer.load(path).end_ids == end_ids
