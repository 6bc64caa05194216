"""tiktoken's rank files, of Llama and Kimi, and Grok's JSON form of them.

A rank file holds only ordinary tokens. The split pattern and the special tokens are in the model's
Python, so this module has them for each family that it knows, and refuses any other.
"""

import binascii
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from tokenlane.errors import LoadError
from tokenlane.model import built_in
from tokenlane.model.added_tokens import listed_tokens
from tokenlane.model.byte_level import ranked_pipeline
from tokenlane.model.files import Config, Folder, open_ranges, read_text
from tokenlane.model.pieces import corrupt
from tokenlane.model.pipeline import Pipeline, TokenId

_RANK_LINE = re.compile(rb"(\xef\xbb\xbf)?[\w+/=]+ \d+\r?\n")

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
_LOWER = r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(upper: str, lower: str) -> str:
    """A word ends where a capital follows a small letter."""
    return f"{_LEAD}{upper}*{lower}+{_CONTRACTION}?|{_LEAD}{upper}+{lower}*{_CONTRACTION}?"


_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORDS = _cased_words(f"[{_UPPER}]", f"[{_LOWER}]")
_WORDS_WITHOUT_HAN = _cased_words(rf"[{_UPPER}&&[^\p{{Han}}]]", rf"[{_LOWER}&&[^\p{{Han}}]]")
_LLAMA_3_PATTERN = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_LLAMA_4_PATTERN = rf"{_CASED_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_KIMI_PATTERN = rf"[\p{{Han}}]+|{_WORDS_WITHOUT_HAN}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
# By the name that a Grok file gives under "word_split".
_GROK_PATTERNS = {"V1": rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"}


class _Family(NamedTuple):
    pattern: str
    # From the tokenizer config and the first id after the ordinary tokens, to the special tokens
    # that follow in order.
    special_tokens: Callable[[Config, int], list[str]]
    # What a tokenizer_config.json would say.
    defaults: Config


def _named(names: str) -> list[str]:
    return [f"<|{name}|>" for name in names.split()]


def _reserved(prefix: str, start: int, stop: int) -> list[str]:
    return [f"<|{prefix}reserved_special_token_{number}|>" for number in range(start, stop)]


def _llama_3_tokens(config: Config, first_id: int) -> list[str]:
    return [
        *_named("begin_of_text end_of_text"),
        *_reserved("", 0, 2),
        *_named("finetune_right_pad_id step_id start_header_id end_header_id"),
        *_named("eom_id eot_id python_tag image"),
        *_reserved("", 2, 246),
    ]


def _llama_4_tokens(config: Config, first_id: int) -> list[str]:
    return [
        *_named("begin_of_text end_of_text fim_prefix fim_middle fim_suffix"),
        *_named("header_start header_end eom eot step"),
        *_reserved("text_post_train_", 0, 6),
        *_named("python_start python_end finetune_right_pad"),
        *_reserved("text_post_train_", 8, 69),
        *_named("image_start image_end"),
        *_reserved("vision_", 0, 2),
        *_named("tile_x_separator tile_y_separator"),
        *_reserved("vision_", 2, 6),
        *_named("image vision_reserved_special_token_6 patch"),
        *_reserved("vision_", 7, 1048),
        *_reserved("reasoning_", 0, 8),
        *_named("reasoning_thinking_start reasoning_thinking_end"),
        *_reserved("", 0, 904),
    ]


def _kimi_tokens(config: Config, first_id: int) -> list[str]:
    listed = {token.id: token.content for token in listed_tokens(config)}
    if not listed:
        raise LoadError(
            "A Kimi model's special tokens are under added_tokens_decoder in its "
            "tokenizer_config.json, which is missing. Download that file too."
        )
    if min(listed) != first_id:
        raise LoadError(
            f"This Kimi model's rank file has {first_id} tokens, but its special tokens begin at "
            f"{min(listed)}. Download its files again."
        )
    return [listed.get(i, f"<|reserved_token_{i}|>") for i in range(first_id, first_id + 256)]


def _llama_defaults(version: int, pad: str, *ends: str) -> Config:
    return {
        "bos_token": "<|begin_of_text|>",
        "eos_token": "<|end_of_text|>",
        "pad_token": pad,
        "add_bos_token": True,
        "end_tokens": list(ends),
        built_in.KEY: {"name": f"llama_{version}"},
    }


_LLAMA_3 = _Family(
    _LLAMA_3_PATTERN,
    _llama_3_tokens,
    _llama_defaults(3, "<|finetune_right_pad_id|>", "<|eom_id|>", "<|eot_id|>"),
)
_LLAMA_4 = _Family(
    _LLAMA_4_PATTERN,
    _llama_4_tokens,
    _llama_defaults(4, "<|finetune_right_pad|>", "<|eom|>", "<|eot|>"),
)
_KIMI = _Family(_KIMI_PATTERN, _kimi_tokens, {"bos_token": "[BOS]", "eos_token": "[EOS]"})
# Meta's folders name no tokenizer, so its vocabularies are known by the start of a SHA-256.
_BY_CHECKSUM = {"8ebd67384575e28b": _LLAMA_3, "894265db543ddfb9": _LLAMA_4}
# A tokenizer class in a model's own code, or where the config names none, a model type.
_BY_NAME = dict.fromkeys(
    ("tokenization_kimi.TikTokenTokenizer", "kimi_k2", "kimi_k25", "kimi_k3", "kimi_k31"), _KIMI
)


def holds_ranks(file: Path) -> bool:
    """A `tokenizer.model` may be a rank file or a SentencePiece model."""
    with open_ranges(file) as read:
        return bool(_RANK_LINE.match(read(0, 1024)))


def read_rank_file(file: Path, config: Config) -> tuple[Pipeline, Config]:
    ids = _parse_ranks(file)
    checksum = hashlib.sha256(b"\n".join(sorted(ids, key=ids.__getitem__))).hexdigest()[:16]
    name = _tokenizer_name(config, Folder(file.parent))
    family = _BY_NAME.get(name) or _BY_CHECKSUM.get(checksum)
    if family is None:
        raise LoadError(
            f"{file} holds tiktoken ranks, whose split pattern and special tokens are in the code "
            f"of its tokenizer ({name or 'unnamed'}). tokenlane knows those of Kimi K2 to K3 and "
            "Llama 3 and 4, and runs no remote code. Use a copy of the model that has a "
            "tokenizer.json, or a GGUF."
        )
    contents = family.special_tokens(config, len(ids))
    special = {content: token_id for token_id, content in enumerate(contents, len(ids))}
    return ranked_pipeline(str(file), ids, special, family.pattern), family.defaults | config


def _parse_ranks(file: Path) -> dict[bytes, int]:
    ids = {}
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            ids[binascii.a2b_base64(token, strict_mode=True)] = int(rank)
        except ValueError:
            raise corrupt(str(file), f"line {number} is not a base64 token and a rank") from None
    if sorted(ids.values()) != list(range(len(ids))):
        raise corrupt(str(file), "its ranks do not count up from 0")
    return ids


def _tokenizer_name(config: Config, folder: Folder) -> str:
    code = config.get("auto_map")
    if isinstance(code, dict):
        code = code.get("AutoTokenizer")
    names = code if isinstance(code, list) else [code]
    name = next(filter(None, [*names, folder.json("config.json").get("model_type")]), "")
    # Code from another repository is named as "owner/name--module.Class".
    return str(name).rpartition("--")[2]


class _GrokToken(msgspec.Struct):
    bytes: list[int]
    token: TokenId


class _GrokFile(msgspec.Struct):
    regular_tokens: list[_GrokToken]
    special_tokens: list[_GrokToken]
    word_split: str
    pat_str: str | None = None


def read_grok(file: Path, config: Config) -> tuple[Pipeline, Config]:
    try:
        grok = msgspec.json.decode(read_text(file), type=_GrokFile)
        ids = {bytes(entry.bytes): entry.token for entry in grok.regular_tokens}
        special = {bytes(entry.bytes).decode(): entry.token for entry in grok.special_tokens}
    except (ValueError, RecursionError) as error:
        raise LoadError(
            f"{file} is not a valid Grok tokenizer ({error}). Download it again."
        ) from error
    pattern = grok.pat_str or _GROK_PATTERNS.get(grok.word_split)
    if pattern is None:
        raise LoadError(
            f"{file} splits words by the rule {grok.word_split!r:.40}, which tokenlane does not "
            "know. Use a copy of the model that has a tokenizer.json."
        )
    named = {"eos_token": "<|eos|>", "pad_token": "<|pad|>"}
    defaults: Config = {name: content for name, content in named.items() if content in special}
    if "<|separator|>" in special:
        defaults |= {"end_tokens": ["<|separator|>"], built_in.KEY: {"name": "grok"}}
    return ranked_pipeline(str(file), ids, special, pattern), defaults | config
