"""Whom the server answers. Reaching its port does not make a caller its operator.

- It listens beyond loopback only with a key, or if it is told to be open.
- If it has keys, each route needs one, except the routes that are `public`.
- Any web page can make a browser send requests, to loopback too. So a page is served only if its
  origin is allowed, if it is the server's own on loopback, or if the request has a key.
"""

import hmac
import ipaddress
import re
import socket
from collections.abc import Mapping

from tokenlane.api.errors import HttpError
from tokenlane.api.route import Route
from tokenlane.errors import InvalidInput
from tokenlane.server.settings import HttpSettings

_HOST_AND_PORT = re.compile(r"(?:https?://)?(\[[^\]]+\]|[^:/@]+)(?::(\d+))?")
# Nobody can register a name under these.
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal")


def listening_address(http: HttpSettings, family: socket.AddressFamily) -> tuple[object, ...]:
    """What to bind. The host is resolved here, so the address that is checked is the one used."""
    # Python takes an empty host for every interface.
    address = socket.getaddrinfo(http.host or "0.0.0.0", http.port, family)[0][4]
    if not (_is_loopback(str(address[0])) or http.api_keys or http.allow_unauthenticated):
        raise InvalidInput(
            f"--host {http.host!r} lets other machines in, and there is no key. Set --api-key or "
            "TOKENLANE_API_KEY, or pass --allow-unauthenticated if anyone may use this server."
        )
    return address


class Access:
    def __init__(self, http: HttpSettings) -> None:
        self._keys = {key.encode(errors="surrogateescape"): key for key in http.api_keys}
        self._origins = http.allowed_origins
        self._allowed_hosts = {_split(origin)[0] for origin in self._origins}
        self._checks_host = not (self._keys or http.allow_unauthenticated or "*" in self._origins)

    def key_of(self, headers: Mapping[bytes, bytes]) -> str | None:
        """The key of the server's that a request has."""
        if not self._keys:
            return None
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [headers.get(b"x-api-key", b"")]
        if scheme.lower() == b"bearer":
            offered.append(token)
        for given in offered:
            for encoded, key in self._keys.items():
                if hmac.compare_digest(given, encoded):
                    return key
        return None

    def check_keyless(self, route: Route | None, headers: Mapping[bytes, bytes]) -> None:
        """Refuse a request that has no key, unless it needs none."""
        if b"origin" in headers and not (route and route.any_origin):
            self._check_origin(headers)
        if route is None or route.public:
            return
        if self._keys:
            raise self._refusal(
                401,
                'Send the server\'s API key as "Authorization: Bearer KEY" or "x-api-key: KEY".',
            )
        if self._checks_host and route.method == "GET":
            self._check_host(headers)

    def _check_origin(self, headers: Mapping[bytes, bytes]) -> None:
        origin = headers[b"origin"].decode("latin-1")
        if origin in self._origins or "*" in self._origins or _is_own_on_loopback(origin, headers):
            return
        advice = "Send the server's API key, or add" if self._keys else "Add"
        raise self._refusal(
            403,
            f"A page from {origin!r:.200} may not call this server. {advice} that origin to "
            "--allowed-origins.",
        )

    def _check_host(self, headers: Mapping[bytes, bytes]) -> None:
        """A site can point its own name at loopback. Its page's GET then comes with no origin."""
        host, _ = _split(headers.get(b"host", b"").decode("latin-1"))
        is_private = "." not in host or host.endswith(_PRIVATE_DOMAINS) or _as_address(host)
        if not (is_private or host in self._allowed_hosts):
            raise self._refusal(
                403,
                f"This server has no key, so it does not answer under the name {host!r:.200}. "
                "Start it with --api-key, or with --allow-unauthenticated if a proxy guards it.",
            )

    def _refusal(self, status: int, message: str) -> HttpError:
        error = HttpError(status, message)
        if self._keys:
            error.headers[b"www-authenticate"] = b"Bearer"
        return error


def _is_own_on_loopback(origin: str, headers: Mapping[bytes, bytes]) -> bool:
    name, port = _split(origin)
    if not _is_loopback(name):
        return False
    # A proxy may have changed the host, but no page can change what the browser says here.
    if headers.get(b"sec-fetch-site") == b"same-origin":
        return True
    own_name, own_port = _split(headers.get(b"host", b"").decode("latin-1"))
    return _is_loopback(own_name) and port == own_port


def _split(origin: str) -> tuple[str, str | None]:
    """The host and the port of an origin, or of a Host header. What is neither has no port."""
    found = _HOST_AND_PORT.fullmatch(origin.lower())
    return (found[1].strip("[]"), found[2]) if found else (origin, None)


def _is_loopback(host: str) -> bool:
    address = _as_address(host)
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    return address.is_loopback if address else host == "localhost"


def _as_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
