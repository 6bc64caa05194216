"""What an operator decides for a server."""

from dataclasses import dataclass, field

DEFAULT_MAX_BODY_BYTES = 32 * 2**20
DEFAULT_REQUEST_SECONDS = 600.0
# A request is lost if the server closes a connection as the client reuses it. So the client must
# give it up first: httpx and openai do after 5 seconds, load balancers often after 60, Go after 90.
DEFAULT_KEEP_ALIVE_SECONDS = 120


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    # "local", "vllm", "llama.cpp", or "module:name" for a class of the user's.
    kind: str
    url: str | None = None
    api_key: str | None = field(default=None, repr=False)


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
