"""One client's connection: uvicorn's protocol, with a shortcut and with limits that it lacks.

On a short chat, ASGI's task and messages cost more than the template and the tokenizer together.
So such a request is held back from uvicorn while it arrives, and answered in one write. As soon as
anything about it is unusual, uvicorn is given what was held, and goes on as if it had all along.

This builds on uvicorn's private parts, which is why its version is capped.
"""

import asyncio
import math
from functools import partial
from time import monotonic
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from tokenlane.api.errors import HttpError, error_body
from tokenlane.api.json_parts import encode
from tokenlane.api.route import Headers
from tokenlane.server.app import SMALL_BODY_BYTES, App

MAX_HEAD_BYTES = 64 * 1024
# How long a request's head may take, unless an idle connection is closed sooner.
HEAD_SECONDS = 30
# How long the rest of a held body may take. After that the application's own deadline applies.
_HOLD_SECONDS = 0.05
# Closing at once would reset the connection, and a client that is still sending would lose the
# refusal.
_LINGER_SECONDS = 2
_JSON_HEAD = b"%bcontent-type: application/json\r\ncontent-length: %d\r\n"


class Connection(HttpToolsProtocol):
    def __init__(self, app: App, **settings: Any) -> None:
        super().__init__(**settings)
        self._app = app
        self.url = b""
        # The body so far, of a request whose head uvicorn has not yet acted on.
        self._held: bytes | None = None
        self._hold_timer: asyncio.TimerHandle | None = None
        self._may_hold = False
        # When to close, unless a request comes. uvicorn would set and cancel a timer for each
        # request. Here one serves many: it looks at this time when it fires.
        self._close_at = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._timer_fires_at = math.inf
        self._is_idle = False
        self._is_refused = False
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
        if self._is_idle:
            self._is_idle = False
            self._close_at = math.inf
        # Once for each read, so that a client who pipelines takes turns with the others.
        self._may_hold = True
        self._unparsed_bytes += len(data)
        self._parse(data)
        if self._unparsed_bytes > MAX_HEAD_BYTES:
            self._refuse(431, f"The request's headers are over {MAX_HEAD_BYTES} bytes. Send less.")
        elif self._held is not None:
            self._hold_timer = self._hold_timer or self.loop.call_later(
                _HOLD_SECONDS, self._hand_over
            )
        elif self._close_at == math.inf and not self._is_answering:
            self._await_head()

    def on_headers_complete(self) -> None:
        if self._unparsed_bytes > MAX_HEAD_BYTES and self._head_bytes() > MAX_HEAD_BYTES:
            raise OverflowError  # This stops the parser, and `data_received` then refuses.
        self._unparsed_bytes = 0
        self._is_idle = False
        self._close_at = math.inf
        parser = self.parser
        if parser.should_upgrade():
            self._plain_head = self._head_without_upgrade()
        elif (
            self._may_hold
            and self.url in self._app.quick_routes
            and not self._is_answering
            and parser.get_method() == b"POST"
            and parser.get_http_version() == "1.1"
            and parser.should_keep_alive()
            and not self.expect_100_continue
        ):
            self._held = b""
        else:
            super().on_headers_complete()
        self._may_hold = False

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        if self._held is not None and len(self._held) + len(body) <= SMALL_BODY_BYTES:
            self._held += body
        else:
            self._hand_over()
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._plain_head is not None:
            return
        if self._held is not None and not self.flow.write_paused:
            answer = self._app.answer_at_once(self.url, self.headers, self._held)
            if answer is not None:
                self._release()
                self._send(*answer)
                self._idle()
                return
        self._hand_over()
        super().on_message_complete()
        if not self._is_answering:  # It was refused before its body had come.
            self._idle()

    def shutdown(self) -> None:
        self._hand_over()
        super().shutdown()

    def connection_lost(self, exc: Exception | None) -> None:
        self._release()
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        if cycle.scope["http_version"] == "1.0":
            app = partial(_without_chunks, cycle, app)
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
                if self._unparsed_bytes > MAX_HEAD_BYTES and self._head_bytes() > MAX_HEAD_BYTES:
                    return
                break
        self._unparsed_bytes = 0
        self._refuse(400, "This is not a valid HTTP/1.1 request.")

    def _head_bytes(self) -> int:
        return len(self.url) + sum(len(name) + len(value) for name, value in self.headers or ())

    def _head_without_upgrade(self) -> bytes:
        """Empty for CONNECT, which is an upgrade by its method alone."""
        method = self.parser.get_method()
        if method == b"CONNECT":
            return b""
        lines = [b"%b %b HTTP/%b" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])

    def _send(self, status: int, headers: Headers, body: bytes) -> None:
        parts = [_JSON_HEAD % (STATUS_LINE[status], len(body))]
        for header in self.server_state.default_headers + headers:
            parts.append(b"%b: %b\r\n" % header)
        self.transport.write(b"".join([*parts, b"\r\n", body]))

    def _refuse(self, status: int, message: str) -> None:
        self._release()
        self._is_refused = True
        if self._is_answering:
            # An answer is under way, and these bytes cannot follow half of it.
            if self.cycle.response_started:
                self.transport.close()
                return
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        body = encode(error_body(HttpError(status, message)))
        self._send(status, [(b"connection", b"close")], body)
        self.transport.write_eof()
        self._close_in(_LINGER_SECONDS)

    def _await_head(self) -> None:
        self._close_in(min(HEAD_SECONDS, self.timeout_keep_alive))

    def _idle(self) -> None:
        self._is_idle = True
        self._close_in(self.timeout_keep_alive)

    def _close_in(self, seconds: float) -> None:
        self._close_at = monotonic() + seconds
        if self._close_at < self._timer_fires_at:
            if self._timer:
                self._timer.cancel()
            self._timer = self.loop.call_later(seconds, self._close_if_due)
            self._timer_fires_at = self._close_at

    def _close_if_due(self) -> None:
        self._timer = None
        self._timer_fires_at = math.inf
        left = self._close_at - monotonic()
        if left <= 0:
            self.transport.close()
        elif left < math.inf:
            self._close_in(left)

    def _hand_over(self) -> None:
        if (held := self._release()) is not None:
            super().on_headers_complete()
            super().on_body(held)

    def _release(self) -> bytes | None:
        if self._hold_timer:
            self._hold_timer.cancel()
            self._hold_timer = None
        held = self._held
        self._held = None
        return held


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
