"""What a server reads of a model's files, besides its tokenizer."""

from collections.abc import Mapping
from typing import Any

from tokenlane.model.added_tokens import listed_tokens
from tokenlane.model.gguf.header import read_metadata
from tokenlane.model.gguf.load import gguf_info
from tokenlane.model.info import ModelInfo, read_info
from tokenlane.model.load import holds_gguf, locate, tokenizer_config

# The sampling options that a model can set for itself.
_FROM_MODEL = ("repetition_penalty", "temperature", "top_p", "top_k", "min_p")
# An operator can set these too.
_PENALTIES = {"presence_penalty", "frequency_penalty"}


def info_without_tokenizer(source: str, revision: str | None) -> ModelInfo:
    folder, file = locate(source, revision, inspecting=True)
    if file and holds_gguf(file):
        return gguf_info(source, read_metadata(file))
    config = tokenizer_config(folder)
    return read_info(source, folder, config, listed_tokens(config))


def sampling_defaults(
    generation_config: Mapping[str, Any], overrides: Mapping[str, Any] | None
) -> dict[str, Any]:
    merged = {**generation_config, **(overrides or {})}
    names = (*_FROM_MODEL, *(_PENALTIES & (overrides or {}).keys()))
    return {name: merged[name] for name in names if merged.get(name) is not None}
