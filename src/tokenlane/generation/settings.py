"""What an operator decides for a server, and what a model's files set where they do not."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenlane.model.added_tokens import listed_tokens
from tokenlane.model.gguf.header import read_metadata
from tokenlane.model.gguf.load import gguf_info
from tokenlane.model.info import ModelInfo, read_info
from tokenlane.model.load import holds_gguf, locate, tokenizer_config

DEFAULT_REQUEST_SECONDS = 600.0
# The sampling options that a model can set for itself.
_FROM_MODEL = ("repetition_penalty", "temperature", "top_p", "top_k", "min_p")
# An operator can set these too.
_PENALTIES = {"presence_penalty", "frequency_penalty"}


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    # A name from the table of engines, or "module:name" for a class of the user's.
    kind: str
    url: str | None = None
    api_key: str | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class MediaHashes:
    """How vLLM hashes images. Its hashes include the model, as its command line names it."""

    algorithm: str
    model: str


@dataclass(frozen=True, kw_only=True)
class Settings:
    # The first is the one that replies carry.
    model_names: tuple[str, ...]
    # Where the model's files are, if that is not its first name.
    source: str | None = None
    revision: str | None = None
    max_model_len: int | None = None
    trust_control_tokens: bool = False
    trust_request_chat_template: bool = False
    allowed_media_domains: tuple[str, ...] = ()
    engine: EngineSettings | None = None
    request_seconds: float = DEFAULT_REQUEST_SECONDS
    # Template variables for every chat, which a request's own override.
    template_kwargs: Mapping[str, Any] | None = None
    # Sampling defaults that override the model's own.
    generation_config: Mapping[str, Any] | None = None
    # Whether to serve while the engine is not there yet, and not to exit.
    waits_for_engine: bool = False
    # With these, render reports an image by vLLM's hash, and not by its SHA-256.
    media_hashes: MediaHashes | None = None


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
