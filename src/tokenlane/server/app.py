"""The ASGI application: finds a route, applies the limits, and sends what its handler returns."""

import asyncio
import hmac
import logging
from collections.abc import Coroutine, Iterable
from time import perf_counter
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenlane.errors import TokenlaneError
from tokenlane.pool.pool import MustWait
from tokenlane.server.errors import HttpError, http_error, schema_error
from tokenlane.server.metrics import Metrics
from tokenlane.server.routing import Call, Route
from tokenlane.service.service import Service
from tokenlane.service.settings import DEFAULT_MAX_BODY_BYTES

Headers = list[tuple[bytes, bytes]]
BODY_DEADLINE_SECONDS = 60.0
# The bodies of all requests together may take this many times the limit for one.
HELD_BODIES = 16
# A body up to this size is admitted however many others are held.
SMALL_BODY_BYTES = 64 * 1024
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
        self.quick_routes = {path.encode(): r for path, r in self._routes.items() if r.quick}
        self._decoders = {
            path: msgspec.json.Decoder(route.request).decode
            for path, route in self._routes.items()
            if route.request
        }
        self._api_key, self._max_body_bytes = (api_key or "").encode(), max_body_bytes
        self._held_bytes = 0

    def answer_at_once(self, url: bytes, headers: Headers, body: bytes) -> tuple[int, bytes] | None:
        """The status and JSON for one of `quick_routes`, or None if it must go through ASGI."""
        started, route = perf_counter(), self.quick_routes[url]
        if len(body) > self._max_body_bytes or (self._api_key and not self._has_key(headers)):
            return None
        try:
            self._handle(route, body).send(None)
            raise RuntimeError(f"The handler of {route.path} waited outside a task.")
        except StopIteration as done:
            status, result = 200, done.value
        except MustWait:
            return None
        except Exception as error:
            failure = _as_http_error(error)
            status, result = failure.status, failure.body
        body = _encode(result)
        self.metrics.observe(route.path, status, perf_counter() - started)
        return status, body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, metrics, route = perf_counter(), self.metrics, self._routes.get(scope["path"])
        status = 499
        metrics.in_flight += 1
        try:
            try:
                result, status = await self._answer(route, scope, receive), 200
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

    async def _answer(self, route: Route | None, scope: Scope, receive: Receive) -> Any:
        if route is None:
            raise HttpError(404, "There is no such route. /openapi.json lists them.")
        if scope["method"] != route.method and (scope["method"], route.method) != ("HEAD", "GET"):
            raise HttpError(405, f"{route.path} takes {route.method}.")
        if self._api_key and not route.public and not self._has_key(scope["headers"]):
            raise HttpError(401, 'Send the server\'s API key as "Authorization: Bearer KEY".')
        if route.request is None:
            return await route.handler(Call(self._service, self.metrics, 0), None)
        chunks: list[bytes] = []
        try:
            await self._read(scope, receive, chunks)
            return await self._handle(route, b"".join(chunks))
        finally:
            self._held_bytes -= sum(map(len, chunks))

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, key = _header(headers, b"authorization").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(key, self._api_key)

    def _handle(self, route: Route, body: bytes) -> Coroutine[Any, Any, Any]:
        try:
            request = self._decoders[route.path](body)
        except (ValueError, RecursionError) as error:
            raise schema_error(error) from None
        return route.handler(Call(self._service, self.metrics, len(body)), request)

    async def _read(self, scope: Scope, receive: Receive, chunks: list[bytes]) -> None:
        self._check_size(int(_header(scope["headers"], b"content-length") or 0))
        size = 0
        try:
            async with asyncio.timeout(BODY_DEADLINE_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    chunks.append(chunk := message["body"])
                    self._held_bytes += len(chunk)
                    self._check_size(size := size + len(chunk))
                    if not message["more_body"]:
                        return
        except TimeoutError:
            raise HttpError(408, f"The body took over {BODY_DEADLINE_SECONDS:g} seconds.") from None
        raise _Disconnected

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise HttpError(
                413,
                f"The body is over {self._max_body_bytes} bytes. Send less, or raise the server's "
                "--max-body-bytes.",
            )
        if size > SMALL_BODY_BYTES and self._held_bytes > HELD_BODIES * self._max_body_bytes:
            raise HttpError(503, "The server holds too many large requests. Try again later.")


def _header(headers: Headers, name: bytes) -> bytes:
    for key, value in headers:
        if key == name:
            return value
    return b""


def _as_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, TokenlaneError):
        return http_error(error)
    _log.error("A request failed unexpectedly.", exc_info=error)
    return HttpError(500, "This is a fault in tokenlane. The server's log has the details.")


def _error_headers(status: int, route: Route | None) -> Headers:
    if status == 405 and route:
        return [(b"allow", route.method.encode())]
    extra = {401: (b"www-authenticate", b"Bearer"), 503: (b"retry-after", b"1")}
    return [extra[status]] if status in extra else []
