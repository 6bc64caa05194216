"""What an operator decides about HTTP."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import msgspec

from tokenlane.errors import InvalidInput
from tokenlane.generation.settings import flag

_http = partial(flag, panel="HTTP")
_trust = partial(flag, panel="Trust")
_tls = partial(flag, panel="TLS")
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


def _read_list(values: Sequence[str]) -> tuple[str, ...]:
    """Each value is one item, or a JSON list of them. A variable comes split at its spaces."""
    items: list[str] = []
    for value in re.findall(r"\[.*?\](?!\S)|\S+", " ".join(values), re.DOTALL):
        try:
            items += msgspec.json.decode(value, type=list[str]) if value[0] == "[" else [value]
        except ValueError as error:
            raise InvalidInput(f"It must be a JSON list such as '[\"*\"]' ({error}).") from None
    return tuple(items)


def _read_or_all(values: Sequence[str]) -> tuple[str, ...]:
    return _read_list(values or ["*"])


def _read_origins(origins: Sequence[str]) -> tuple[str, ...]:
    """As a browser writes them."""
    return tuple(origin.lower().rstrip("/") for origin in _read_list(origins))


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    host: str = _http("127.0.0.1", help="The address to listen on. Beyond loopback it needs a key.")
    port: int = _http(8000, min=0, max=65535, help="0 picks a free one.")
    api_server_count: int = _http(
        1, "--api-server-count", "-asc", min=1, help="Server processes that share the port."
    )
    max_body_bytes: int = _http(32 * 2**20, min=1, help="Larger requests get a 413.")
    # A request is lost if the server closes a connection as the client reuses it. So the client
    # must give it up first: httpx does after 5 seconds, load balancers often after 60, Go after 90.
    keep_alive_timeout: int = _http(
        120, min=1, help="The seconds that an idle connection stays open. Outlast your clients."
    )
    sse_keep_alive_interval: float = _http(
        5.0, min=0, help="The most seconds that a stream stays quiet. 0 sends no keep-alives."
    )
    shutdown_timeout: float = _http(
        30.0, min=0, help="The seconds that replies may go on after SIGTERM or SIGINT."
    )
    root_path: str = _http(
        "", read=_read_root_path, help="The path under which a proxy offers the server."
    )
    log_level: Literal["debug", "info", "warning", "error", "critical"] = _http(
        "warning",
        "--log-level",
        "--uvicorn-log-level",
        case_sensitive=False,
        help="The least that is logged.",
    )
    logs_requests: bool = _http(
        False,
        "--log-requests",
        "--enable-log-requests",
        help="Log a line of JSON for each request, with no user text.",
    )
    hides_openapi: bool = _http(False, "--disable-fastapi-docs", help="Serve no /openapi.json.")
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
    allowed_methods: tuple[str, ...] = _trust(
        ("*",), read=_read_or_all, help="The only methods that those pages may use."
    )
    allowed_headers: tuple[str, ...] = _trust(
        ("*",), read=_read_or_all, help="The only headers that those pages may send."
    )
    allow_credentials: bool = _trust(False, help="Let those pages send cookies.")

    ssl_certfile: str | None = _tls(None, help="Serve HTTPS, with the certificates of this file.")
    ssl_keyfile: str | None = _tls(None, help="The private key, if it is in a file of its own.")
    ssl_cert_reqs: int = _tls(
        0, min=0, max=2, help="A client's certificate is ignored (0), optional (1) or required (2)."
    )
    ssl_ca_certs: str | None = _tls(None, help="The authorities that sign clients' certificates.")
    ssl_ciphers: str | None = _tls(None, help="The ciphers of TLS 1.2, as OpenSSL lists them.")

    def __post_init__(self) -> None:
        wants_tls = self.ssl_keyfile or self.ssl_cert_reqs or self.ssl_ca_certs or self.ssl_ciphers
        # An empty name is most often a shell's variable that was not set.
        if self.ssl_certfile == "" or (wants_tls and not self.ssl_certfile):
            raise InvalidInput("TLS needs --ssl-certfile. Name the file of the certificate.")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise InvalidInput("--ssl-cert-reqs needs --ssl-ca-certs, by which to check clients.")
        for key in self.api_keys:
            _check_key(key, "--api-key")
