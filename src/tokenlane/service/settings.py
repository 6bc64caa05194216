"""What an operator decides for a server."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Settings:
    # The first is the one that replies carry.
    model_names: tuple[str, ...]
    max_model_len: int | None = None
    trust_control_tokens: bool = False
    trust_request_chat_template: bool = False
    allowed_media_domains: tuple[str, ...] = ()
