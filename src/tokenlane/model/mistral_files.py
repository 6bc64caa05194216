"""Mistral's own files: `tekken.json`, and SentencePiece models whose name ends in a version.

The version is that of the instruct format, so these files also choose a chat template.
"""

import re
from pathlib import Path
from typing import Annotated

import msgspec

from tokenlane.errors import LoadError
from tokenlane.model import built_in
from tokenlane.model.byte_level import ranked_pipeline
from tokenlane.model.files import Config, read_text
from tokenlane.model.pieces import corrupt
from tokenlane.model.pipeline import Pipeline
from tokenlane.model.sentencepiece import read_sentencepiece

TEKKEN = "tekken.json"
VERSIONED_NAME = re.compile(r".*\.model\.(v\d+)(m1)?")
# The key of the tokenizer config under which the files' image settings go.
IMAGE_KEY = "mistral_image"
# Files up to version 7 may list no special tokens, and then have these.
_EARLY_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
_EARLY_VERSIONS = ("v1", "v2", "v3", "v7")
_Size = Annotated[int, msgspec.Meta(gt=0, le=2**20)]


class _Token(msgspec.Struct, gc=False):
    rank: int
    token_bytes: bytes


class _SpecialToken(msgspec.Struct):
    rank: int
    token_str: str


class _Settings(msgspec.Struct):
    pattern: str
    version: str
    # The vocabulary is cut to this size, which counts the special tokens too.
    default_vocab_size: _Size
    default_num_special_tokens: _Size


class _Image(msgspec.Struct):
    image_patch_size: _Size
    max_image_size: _Size
    spatial_merge_size: _Size = 1


class _Efforts(msgspec.Struct):
    values: list[str]
    default: str | None = None


class _ModelSettings(msgspec.Struct):
    reasoning_effort: _Efforts | None = None


class _Tekken(msgspec.Struct):
    config: _Settings
    vocab: list[_Token]
    special_tokens: list[_SpecialToken] | None = None
    image: _Image | None = None
    # The older name for "image".
    multimodal: _Image | None = None
    model_settings_builder: _ModelSettings | None = None


def read_tekken(file: Path, config: Config) -> tuple[Pipeline, Config]:
    tekken = _parse(file)
    special = _special_tokens(tekken, file)
    count = tekken.config.default_vocab_size - len(special)
    ids = {token.token_bytes: token.rank + len(special) for token in tekken.vocab[:count]}
    if list(ids.values()) != list(range(len(special), len(special) + count)):
        raise corrupt(str(file), f"it does not list {count} different tokens in order")
    pipeline = ranked_pipeline(str(file), ids, special, tekken.config.pattern)
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    defaults: Config = {name: content for name, content in named.items() if content in special}
    return pipeline, defaults | {"add_bos_token": True} | _chat_settings(tekken) | config


def tekken_chat_settings(file: Path) -> Config:
    """For a model whose vocabulary is read from a tokenizer.json, and that has no template."""
    return _chat_settings(_parse(file))


def read_versioned_sentencepiece(file: Path, config: Config) -> tuple[Pipeline, Config]:
    name = VERSIONED_NAME.fullmatch(file.name)
    assert name is not None
    version, has_images = name.groups()
    pipeline, defaults = read_sentencepiece(file)
    defaults[built_in.KEY] = {"name": f"mistral_{version}", "takes_images": bool(has_images)}
    if has_images:
        defaults[IMAGE_KEY] = msgspec.to_builtins(_Image(image_patch_size=16, max_image_size=1024))
    return pipeline, defaults | config


def _parse(file: Path) -> _Tekken:
    try:
        return msgspec.json.decode(read_text(file), type=_Tekken)
    except (ValueError, RecursionError) as error:
        raise LoadError(
            f"{file} is not a valid tekken file ({error}). Download it again."
        ) from error


def _special_tokens(tekken: _Tekken, file: Path) -> dict[str, int]:
    """They take the first ids. Those that the file does not name are named by their number."""
    count = tekken.config.default_num_special_tokens
    if tekken.special_tokens is not None:
        ids = {token.token_str: token.rank for token in tekken.special_tokens}
    elif tekken.config.version in _EARLY_VERSIONS:
        ids = {content: rank for rank, content in enumerate(_EARLY_SPECIAL_TOKENS)}
    else:
        raise corrupt(str(file), "it lists no special tokens")
    ids |= {f"<SPECIAL_{rank}>": rank for rank in range(len(ids), count)}
    if sorted(ids.values()) != list(range(count)):
        raise corrupt(str(file), f"its special tokens do not take the first {count} ids")
    return ids


def _chat_settings(tekken: _Tekken) -> Config:
    image = tekken.multimodal or tekken.image
    template: Config = {"name": f"mistral_{tekken.config.version}", "takes_images": bool(image)}
    if any(token.token_str == "[THINK]" for token in tekken.special_tokens or ()):
        template["think"] = ["[THINK]", "[/THINK]"]
    builder = tekken.model_settings_builder
    if builder and builder.reasoning_effort:
        template["efforts"] = builder.reasoning_effort.values
        template["default_effort"] = builder.reasoning_effort.default or ""
    settings: Config = {built_in.KEY: template}
    if image:
        settings[IMAGE_KEY] = msgspec.to_builtins(image)
    return settings
