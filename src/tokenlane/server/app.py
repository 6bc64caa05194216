"""The ASGI application: finds a route, applies the limits, and sends what its handler returns."""

import asyncio
import logging
import sys
from codecs import BOM_UTF8
from contextlib import nullcontext
from datetime import UTC, datetime
from time import perf_counter
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenlane.api import episodes
from tokenlane.api.body import read_body
from tokenlane.api.errors import Disconnected, HttpError, error_body, http_error, schema_error
from tokenlane.api.json_parts import encode, encode_in_parts
from tokenlane.api.reading import Reader
from tokenlane.api.route import Answer, Call, Headers, Route
from tokenlane.errors import TokenlaneError
from tokenlane.generation.model import ServedModel
from tokenlane.server.access import Access
from tokenlane.server.metrics import Metrics
from tokenlane.server.relay import Relay
from tokenlane.server.routes import all_routes
from tokenlane.server.settings import HttpSettings

BODY_DEADLINE_SECONDS = 60.0
# Our own connections put this key into a scope once all of its request has arrived.
HAS_ARRIVED = "tokenlane.has_arrived"
# The bodies of all requests together may take this many times the limit for one.
HELD_BODIES = 16
# A body up to this size is admitted however many others are held.
SMALL_BODY_BYTES = 64 * 1024
# A huge answer is sent in writes of about this size.
_WRITE_BYTES = 2**20
# nginx's status for a request whose client has gone.
_CLIENT_GONE = 499
_log = logging.getLogger("tokenlane")


class App:
    """Plain ASGI: a framework's router and request objects would double a short request's cost."""

    def __init__(self, model: ServedModel, http: HttpSettings) -> None:
        self._model = model
        self._http = http
        self.metrics = Metrics(model)
        routes = all_routes(self.metrics, http)
        self._routes = {route.path: route for route in routes}
        if http.hides_openapi:
            del self._routes["/openapi.json"]
        # An episode's own path is the only one that takes several methods.
        self._episode_methods = {r.method: r for r in routes if r.path == episodes.PATH}
        self._readers = {r.path: Reader[object](r.request) for r in routes if r.request}
        self._access = Access(http)
        self._by_key = model.for_keys(http.api_keys)
        self._held_bytes = 0
        # For each public route that is failing, the cause that the log has.
        self._logged_causes: dict[str, str] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call(self._model, scope["headers"])
        route = self._find(scope["path"], scope["method"], call)
        status = _CLIENT_GONE
        self.metrics.in_flight += 1
        try:
            status = await self._respond(route, call, scope, receive, send)
        except Disconnected:
            pass
        finally:
            self.metrics.in_flight -= 1
            self._record(route, call, status)

    async def _respond(
        self, route: Route | None, call: Call, scope: Scope, receive: Receive, send: Send
    ) -> int:
        """Send the answer, and give its status."""
        relay = None
        status = 200
        try:
            result = await self._result(route, call, scope, receive)
            if isinstance(result, Answer):
                relay = Relay(call, result, self._http.sse_keep_alive_interval)
                result = await relay.run(scope, receive, send)
                if relay.has_begun:
                    return status
        except Disconnected:
            raise
        except Exception as error:
            if relay and relay.has_begun:
                raise  # The stream can only be cut off.
            status, result = _failure(error, route, call)
        if isinstance(result, Response):
            result.raw_headers += call.reply_headers
            await result(scope, receive, send)
            return result.status_code
        await _send_json(send, status, call.reply_headers, encode_in_parts(result))
        return status

    def _find(self, path: str, method: str, call: Call) -> Route | None:
        # Some proxies take the root path off, and some leave it on.
        for candidate in (path, path.removeprefix(self._http.root_path)):
            if candidate.startswith(episodes.PREFIX):
                call.episode_id, slash, rest = candidate[len(episodes.PREFIX) :].partition("/")
                if not rest:
                    return self._episode_methods.get(method, self._episode_methods["GET"])
                candidate = episodes.PATH + slash + rest
            if candidate in self._routes:
                return self._routes[candidate]
            for pattern, route in self._routes.items():
                start = pattern.rpartition("{")[0]
                if (
                    pattern.endswith("}")
                    and pattern != episodes.PATH
                    and candidate.startswith(start)
                ):
                    call.path_tail = candidate.removeprefix(start)
                    return route
        return None

    async def _result(self, route: Route | None, call: Call, scope: Scope, receive: Receive) -> Any:
        key = self._access.key_of(call.headers)
        if key is None:
            self._access.check_keyless(route, call.headers)
        else:
            call.model = self._by_key[key]
        if route is None:
            raise HttpError(404, "There is no such route. /openapi.json lists them.")
        if scope["method"] != route.method and not route.answers_as_get(scope["method"]):
            methods = (
                ", ".join(self._episode_methods) if route.path == episodes.PATH else route.method
            )
            error = HttpError(405, f"{route.path} takes {methods}.")
            error.headers[b"allow"] = methods.encode()
            raise error
        if route.public and key is None:
            return await self._result_for_anyone(route, call)
        if route.request is None:
            return await route.handler(call, None)
        chunks: list[bytes] = []
        try:
            await self._read(call, scope, receive, chunks)
            return await route.handler(call, await self._decode(route, call, b"".join(chunks)))
        finally:
            self._held_bytes -= sum(map(len, chunks))

    async def _result_for_anyone(self, route: Route, call: Call) -> Any:
        """The cause of a failure can tell what stands behind the server, so only the log has it."""
        try:
            result = await route.handler(call, None)
        except TokenlaneError as error:
            if self._logged_causes.get(route.path) != str(error):
                self._logged_causes[route.path] = str(error)
                _log.warning("%s fails: %r", route.path, str(error))
            raise HttpError(503, "The server is not ready. Its log has the cause.") from None
        self._logged_causes.pop(route.path, None)
        return result

    async def _decode(self, route: Route, call: Call, body: bytes) -> object:
        call.body_bytes = len(body)
        if not body and route.method == "PUT":
            body = b"{}"  # It takes the defaults.
        try:
            return await read_body(call, self._readers[route.path], body.removeprefix(BOM_UTF8))
        except (ValueError, RecursionError) as error:
            encoding = call.headers.get(b"content-encoding", b"identity").decode("latin-1")
            if encoding != "identity":
                message = f"The body's Content-Encoding is {encoding!r:.40}. Send it uncompressed."
                raise HttpError(415, message) from None
            raise schema_error(error) from None

    async def _read(self, call: Call, scope: Scope, receive: Receive, chunks: list[bytes]) -> None:
        self._check_size(int(call.headers.get(b"content-length", 0)))
        size = 0
        # Most bodies have come with their head, and need no timer.
        deadline = nullcontext() if HAS_ARRIVED in scope else asyncio.timeout(BODY_DEADLINE_SECONDS)
        try:
            async with deadline:
                while (message := await receive())["type"] == "http.request":
                    chunk = message.get("body", b"")
                    chunks.append(chunk)
                    self._held_bytes += len(chunk)
                    size += len(chunk)
                    self._check_size(size)
                    if not message.get("more_body"):
                        return
        except TimeoutError:
            raise HttpError(408, f"The body took over {BODY_DEADLINE_SECONDS:g} seconds.") from None
        raise Disconnected

    def _check_size(self, size: int) -> None:
        limit = self._http.max_body_bytes
        if size > limit:
            raise HttpError(
                413,
                f"The body is over {limit} bytes. Send less, or raise the server's "
                "--max-body-bytes.",
            )
        if size > SMALL_BODY_BYTES and self._held_bytes > HELD_BODIES * limit:
            raise HttpError(503, "The server holds too many large requests. Try again later.")

    def _record(self, route: Route | None, call: Call, status: int) -> None:
        path = route.path if route else "other"
        seconds = perf_counter() - call.started
        self.metrics.observe(path, status, seconds)
        if self._http.logs_requests:
            _log_request(call, path, status, seconds)


def _log_request(call: Call, path: str, status: int, seconds: float) -> None:
    """One line of JSON. It has nothing of a prompt or a reply but their lengths."""
    usage = call.usage
    line = {
        "time": datetime.now(UTC),
        "request_id": call.request_id,
        "traceparent": call.trace_headers().get("traceparent"),
        "path": path,
        "status": status,
        "failed_with": call.failed_with,
        "seconds": round(seconds, 6),
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "cached_tokens": usage.cached_tokens,
    }
    sys.stderr.write(encode(line).decode() + "\n")


def _failure(error: Exception, route: Route | None, call: Call) -> tuple[int, object]:
    """The status and body for an error."""
    failure = http_error(error)
    body = route.error_body(failure) if route else error_body(failure)
    call.reply_headers += failure.headers.items()
    return failure.status, body


async def _send_json(send: Send, status: int, headers: Headers, parts: list[bytes]) -> None:
    length = b"%d" % sum(map(len, parts))
    headers = [(b"content-type", b"application/json"), (b"content-length", length), *headers]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    batch: list[bytes] = []
    size = 0
    for part in parts:
        if size > _WRITE_BYTES:
            await _send_batch(send, batch)
            batch = []
            size = 0
        batch.append(part)
        size += len(part)
    await send({"type": "http.response.body", "body": b"".join(batch)})


async def _send_batch(send: Send, batch: list[bytes]) -> None:
    try:
        async with asyncio.timeout(BODY_DEADLINE_SECONDS):
            await send({"type": "http.response.body", "body": b"".join(batch), "more_body": True})
    except TimeoutError:
        raise Disconnected from None
    await asyncio.sleep(0)
