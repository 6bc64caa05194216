"""One client's connection: uvicorn's protocol, with the limits that it lacks.

A request's head has a size and a deadline, an upgrade is declined, and HTTP/1.0 can stream. A
stream can be written without a task. This builds on uvicorn's private parts, which is why its
version is capped.
"""

import asyncio
from functools import partial
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from tokenlane.api.errors import HttpError, error_body
from tokenlane.api.json_parts import encode
from tokenlane.server.app import HAS_ARRIVED
from tokenlane.server.outlet import OUTLET, Outlet

MAX_HEAD_BYTES = 64 * 1024
# How long a request's head may take, unless an idle connection is closed sooner.
HEAD_SECONDS = 30
# Closing at once would reset the connection, and a client that is still sending would lose the
# refusal.
_LINGER_SECONDS = 2
_REFUSAL = b"%bcontent-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n%b"


class Connection(HttpToolsProtocol):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.url = b""
        # It closes the connection if a head does not end, or some time after a refusal.
        self._timer: asyncio.TimerHandle | None = None
        self._is_refused = False
        # The request that is being answered. `self.cycle` may be a later one, which waits for it.
        self._running: RequestResponseCycle | None = None
        # The bytes that have come since the parser last finished a head or gave some body.
        self._unparsed_bytes = 0
        # The head of a request that asked for an upgrade, without that wish.
        self._plain_head: bytes | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._unset_keepalive_if_required()
        self._unparsed_bytes += len(data)
        self._parse(data)
        if self._unparsed_bytes > MAX_HEAD_BYTES:
            self._refuse(431, f"The request's headers are over {MAX_HEAD_BYTES} bytes. Send less.")
        elif not (self._is_answering or self._timer or self.timeout_keep_alive_task):
            self._await_head()

    def on_headers_complete(self) -> None:
        if self._head_is_too_large():
            raise OverflowError  # This stops the parser, and `data_received` then refuses.
        self._unparsed_bytes = 0
        self._cancel_timer()
        self._unset_keepalive_if_required()
        if self.parser.should_upgrade():
            self._plain_head = self._head_without_upgrade()
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._plain_head is not None:
            return
        super().on_message_complete()
        self.scope[HAS_ARRIVED] = True  # type: ignore[literal-required]
        if not self._is_answering:  # It was answered before its body had come, and is idle now.
            self._cancel_timer()
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.transport.close
            )

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        self._abandon_request()
        super().connection_lost(exc)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        if cycle.scope["http_version"] == "1.0":
            app = partial(_without_chunks, cycle, app)
        elif cycle.scope["method"] == "POST":
            outlet = Outlet(self.transport, self.flow)
            cycle.transport = cast(asyncio.Transport, outlet)
            cycle.scope[OUTLET] = outlet  # type: ignore[literal-required]
        super()._start_asgi_task(cycle, app)

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _parse(self, data: bytes) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                # The parser takes what follows the head for the new protocol. We decline that
                # one, so the request is parsed again as if it had not asked.
                data = self._plain_head + data[upgrade.args[0] :] if self._plain_head else b""
                self._plain_head = None
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                if self._head_is_too_large():
                    return
                break
        self._unparsed_bytes = 0
        self._refuse(400, "This is not a valid HTTP/1.1 request.")

    def _head_is_too_large(self) -> bool:
        if self._unparsed_bytes <= MAX_HEAD_BYTES:
            return False
        sizes = (len(name) + len(value) for name, value in self.headers or ())
        return len(self.url) + sum(sizes) > MAX_HEAD_BYTES

    def _head_without_upgrade(self) -> bytes:
        """Empty for CONNECT, which is an upgrade by its method alone."""
        method = self.parser.get_method()
        if method == b"CONNECT":
            return b""
        lines = [b"%b %b HTTP/%b" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])

    def _refuse(self, status: int, message: str) -> None:
        self._is_refused = True
        if self._is_answering:
            # An answer is under way, and these bytes cannot follow half of it.
            if self.cycle is not self._running or self.cycle.response_started:
                self.transport.close()
                return
            self._abandon_request()
        body = encode(error_body(HttpError(status, message)))
        self.transport.write(_REFUSAL % (STATUS_LINE[status], len(body), body))
        if self.transport.can_write_eof():  # TLS cannot close only one direction.
            self.transport.write_eof()
        self._close_in(_LINGER_SECONDS)

    def _abandon_request(self) -> None:
        """Its work is cancelled, and neither ASGI nor its outlet writes any more of its answer."""
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()
            self.flow.pause_writing()

    def _await_head(self) -> None:
        self._close_in(min(HEAD_SECONDS, self.timeout_keep_alive))

    def _close_in(self, seconds: float) -> None:
        self._cancel_timer()
        self._timer = self.loop.call_later(seconds, self.transport.close)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


async def _without_chunks(
    cycle: RequestResponseCycle, app: Any, scope: Any, receive: Any, send: Any
) -> None:
    """HTTP/1.0 has no chunks: a stream ends when the connection does."""
    cycle.chunked_encoding = False

    async def send_plain(message: dict[str, Any]) -> None:
        # uvicorn checks each write against the length that is left, and the last against zero.
        if cycle.flow.write_paused and not cycle.disconnected:
            await cycle.flow.drain()
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    await app(scope, receive, send_plain)
