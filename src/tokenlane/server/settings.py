"""What an operator decides about HTTP."""

from dataclasses import dataclass, field

DEFAULT_MAX_BODY_BYTES = 32 * 2**20
DEFAULT_SHUTDOWN_SECONDS = 30.0
# A request is lost if the server closes a connection as the client reuses it. So the client must
# give it up first: httpx and openai do after 5 seconds, load balancers often after 60, Go after 90.
DEFAULT_KEEP_ALIVE_SECONDS = 120


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    # A request needs one of these, if there are any.
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES
    keep_alive_seconds: int = DEFAULT_KEEP_ALIVE_SECONDS
    shutdown_seconds: float = DEFAULT_SHUTDOWN_SECONDS
    # The origins whose pages may call the server from a browser.
    allowed_origins: tuple[str, ...] = ()
    # The path under which a proxy offers the server, such as "/llm".
    root_path: str = ""
    log_level: str = "warning"
    logs_requests: bool = False
