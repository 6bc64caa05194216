"""What an operator decides for a server."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

DEFAULT_REQUEST_SECONDS = 600.0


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
