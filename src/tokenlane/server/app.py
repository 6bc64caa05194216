"""The ASGI application: finds a route, applies the limits, and sends what its handler returns."""

import asyncio
import hmac
import logging
from collections.abc import Iterable
from time import perf_counter
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenlane.errors import TokenlaneError
from tokenlane.server.errors import HttpError, http_error, schema_error
from tokenlane.server.metrics import Metrics
from tokenlane.server.protocol import send_whole_json, take_cycle, take_whole_body
from tokenlane.server.routing import Call, Route
from tokenlane.service.service import Service

DEFAULT_MAX_BODY_BYTES = 32 * 2**20
BODY_DEADLINE_SECONDS = 60.0
# The bodies of all requests together may take this many times the limit for one.
HELD_BODIES = 16
_ALWAYS_ADMITTED_BYTES = 64 * 1024
_JSON = (b"content-type", b"application/json")
_encode = msgspec.json.Encoder().encode
_log = logging.getLogger("tokenlane")


class _Disconnected(Exception):
    """The client went away while it sent its request."""


class App:
    """Plain ASGI: a framework's router and request objects would double a short request's cost."""

    def __init__(
        self,
        service: Service,
        routes: Iterable[Route],
        *,
        api_key: str | None = None,
        max_body_bytes: int = DEFAULT_MAX_BODY_BYTES,
    ) -> None:
        self._service, self.metrics = service, Metrics(service)
        self._routes = {route.path: route for route in routes}
        self._decoders = {
            path: msgspec.json.Decoder(route.request).decode
            for path, route in self._routes.items()
            if route.request
        }
        self._api_key, self._max_body_bytes = api_key and api_key.encode(), max_body_bytes
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, metrics = perf_counter(), self.metrics
        route, cycle = self._routes.get(scope["path"]), take_cycle(scope)
        status = 499
        metrics.in_flight += 1
        try:
            try:
                result, status = await self._answer(route, scope, receive, cycle), 200
                if isinstance(result, Response):
                    await result(scope, receive, send)
                    status = result.status_code  # A completion learns it only as it runs.
                    return
            except _Disconnected:
                return
            except Exception as error:
                if status != 499:  # The response has begun, so it can only be cut off.
                    raise
                failure = _as_http_error(error)
                result, status = failure.body, failure.status
            body = _encode(result)
            if status == 200 and cycle and send_whole_json(cycle, body):
                return
            headers = [
                _JSON,
                (b"content-length", b"%d" % len(body)),
                *_error_headers(status, route),
            ]
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": body})
        finally:
            metrics.in_flight -= 1
            metrics.observe(route.path if route else "other", status, perf_counter() - started)

    async def _answer(self, route: Route | None, scope: Scope, receive: Receive, cycle: Any) -> Any:
        if route is None:
            raise HttpError(404, "There is no such route. /openapi.json lists them.")
        if scope["method"] != route.method and (scope["method"], route.method) != ("HEAD", "GET"):
            raise HttpError(405, f"{route.path} takes {route.method}.")
        if self._api_key and not route.public:
            scheme, _, key = _header(scope, b"authorization").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(key, self._api_key):
                raise HttpError(401, 'Send the server\'s API key as "Authorization: Bearer KEY".')
        if route.request is None:
            return await route.handler(Call(self._service, self.metrics, 0), None)
        chunks: list[bytes] = []
        try:
            if cycle and (body := take_whole_body(cycle)) is not None:
                size = self._hold(chunks, body, 0)
            else:
                size = await self._read(scope, receive, chunks)
            try:
                request = self._decoders[route.path](b"".join(chunks))
            except (ValueError, RecursionError) as error:
                raise schema_error(error) from None
            return await route.handler(Call(self._service, self.metrics, size), request)
        finally:
            self._held_bytes -= sum(map(len, chunks))

    async def _read(self, scope: Scope, receive: Receive, chunks: list[bytes]) -> int:
        self._check_size(int(_header(scope, b"content-length") or 0))
        size = 0
        try:
            async with asyncio.timeout(BODY_DEADLINE_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    size = self._hold(chunks, message["body"], size)
                    if not message["more_body"]:
                        return size
        except TimeoutError:
            raise HttpError(408, f"The body took over {BODY_DEADLINE_SECONDS:g} seconds.") from None
        raise _Disconnected

    def _hold(self, chunks: list[bytes], chunk: bytes, size: int) -> int:
        """The size of the body with this chunk."""
        chunks.append(chunk)
        self._held_bytes += len(chunk)
        self._check_size(size := size + len(chunk))
        return size

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise HttpError(
                413,
                f"The body is over {self._max_body_bytes} bytes. Send less, or raise the server's "
                "--max-body-bytes.",
            )
        if size > _ALWAYS_ADMITTED_BYTES and self._held_bytes > HELD_BODIES * self._max_body_bytes:
            raise HttpError(503, "The server holds too many large requests. Try again later.")


def _header(scope: Scope, name: bytes) -> bytes:
    for key, value in scope["headers"]:
        if key == name:
            return bytes(value)
    return b""


def _as_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, TokenlaneError):
        return http_error(error)
    _log.error("A request failed unexpectedly.", exc_info=error)
    return HttpError(500, "This is a fault in tokenlane. The server's log has the details.")


def _error_headers(status: int, route: Route | None) -> list[tuple[bytes, bytes]]:
    if status == 405 and route:
        return [(b"allow", route.method.encode())]
    extra = {401: (b"www-authenticate", b"Bearer"), 503: (b"retry-after", b"1")}
    return [extra[status]] if status in extra else []
