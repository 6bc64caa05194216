"""What an operator decides about HTTP."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from tokenlane.errors import InvalidInput
from tokenlane.generation.settings import flag

_http = partial(flag, panel="HTTP")
_trust = partial(flag, panel="Trust")
# The first of these that is set holds one key, which may have spaces in it.
_KEY_VARIABLES = ("TOKENLANE_API_KEY", "VLLM_API_KEY")


def _read_root_path(path: str) -> str:
    return f"/{path.strip('/')}".rstrip("/")


def _read_api_keys(keys: Iterable[str]) -> tuple[str, ...]:
    variables = [name for name in _KEY_VARIABLES if name in os.environ]
    for name in variables:
        _check_key(os.environ[name], name)
    return tuple(keys or [os.environ[name] for name in variables[:1]])


def _check_key(key: str, source: str) -> None:
    """An empty key is most often a shell's variable that was not set."""
    if not key.strip():
        raise InvalidInput(f"{source} is empty. Give it a key, or leave it out.")
    if key != key.strip():
        raise InvalidInput(
            f"{source} begins or ends with a space or a line break, which no client can send. "
            "Take that off."
        )


def _read_origins(origins: Iterable[str]) -> tuple[str, ...]:
    """As a browser writes them."""
    return tuple(origin.lower().rstrip("/") for origin in origins)


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    host: str = _http("127.0.0.1", help="The address to listen on. Beyond loopback it needs a key.")
    port: int = _http(8000, min=0, max=65535, help="0 picks a free one.")
    api_server_count: int = _http(1, min=1, help="Server processes that share the port.")
    max_body_bytes: int = _http(32 * 2**20, min=1, help="Larger requests get a 413.")
    # A request is lost if the server closes a connection as the client reuses it. So the client
    # must give it up first: httpx does after 5 seconds, load balancers often after 60, Go after 90.
    keep_alive_timeout: int = _http(
        120, min=1, help="The seconds that an idle connection stays open. Outlast your clients."
    )
    shutdown_timeout: float = _http(
        30.0, min=0, help="The seconds that replies may go on after SIGTERM or SIGINT."
    )
    root_path: str = _http(
        "", read=_read_root_path, help="The path under which a proxy offers the server."
    )
    log_level: Literal["debug", "info", "warning", "error", "critical"] = _http(
        "warning", case_sensitive=False, help="The least that is logged."
    )
    logs_requests: bool = _http(
        False, "--log-requests", help="Log a line of JSON for each request, with no user text."
    )
    api_keys: tuple[str, ...] = _trust(
        (),
        "--api-key",
        read=_read_api_keys,
        secret=True,
        help="Require this key, or else TOKENLANE_API_KEY or VLLM_API_KEY. Repeat it for more.",
    )
    allow_unauthenticated: bool = _trust(
        False, help="With no key, still listen beyond loopback. Whoever reaches the port is served."
    )
    allowed_origins: tuple[str, ...] = _trust(
        (),
        read=_read_origins,
        help="An origin whose pages may call the server, or * for any. Repeat it for more.",
    )

    def __post_init__(self) -> None:
        for key in self.api_keys:
            _check_key(key, "--api-key")
