"""A short cut through uvicorn, for small requests that need to wait for nothing.

On a short chat, ASGI's task and messages cost more than the template and the tokenizer together.
So such a request is held back from uvicorn while it arrives, and answered in one write. As soon as
anything about it is unusual, uvicorn is given what was held, and goes on as if it had all along.
"""

import asyncio
from time import monotonic
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from tokenlane.server.app import SMALL_BODY_BYTES, App

# How long the rest of a body may take. After that the application's own deadline applies.
_HOLD_SECONDS = 0.05
_HEAD = b"%bcontent-type: application/json\r\ncontent-length: %d\r\n"


class Protocol(HttpToolsProtocol):
    def __init__(self, app: App, **settings: Any) -> None:
        super().__init__(**settings)
        self._app = app
        # The body so far, of a request whose head uvicorn has not yet acted on.
        self._held: bytes | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._may_hold = False
        # uvicorn would set and cancel a keep-alive timer for each request. One serves many here.
        self._idle_since: float | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        # Once for each read, so that a client who pipelines takes turns with the others.
        self._may_hold, self._idle_since = True, None
        super().data_received(data)
        if self._held is not None and self._timer is None:
            self._timer = self.loop.call_later(_HOLD_SECONDS, self._hand_over)

    def on_headers_complete(self) -> None:
        parser, may_hold, self._may_hold = self.parser, self._may_hold, False
        if (
            may_hold
            and self.url in self._app.quick_routes
            and (self.cycle is None or self.cycle.response_complete)
            and (parser.get_method(), parser.get_http_version()) == (b"POST", "1.1")
            and parser.should_keep_alive()
            and not (self.expect_100_continue or parser.should_upgrade())
        ):
            self._held = b""
        else:
            self._begin()

    def on_body(self, body: bytes) -> None:
        if self._held is not None and len(self._held) + len(body) <= SMALL_BODY_BYTES:
            self._held += body
        else:
            self._hand_over()
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._held is not None and not self.flow.write_paused:
            answer = self._app.answer_at_once(self.url, self.headers, self._held)
            if answer is not None:
                self._release()
                self._send(*answer)
                return
        self._hand_over()
        super().on_message_complete()

    def shutdown(self) -> None:
        self._hand_over()
        super().shutdown()

    def connection_lost(self, exc: Exception | None) -> None:
        self._release()
        if self._idle_timer:
            self._idle_timer.cancel()
        super().connection_lost(exc)

    def _send(self, status: int, body: bytes) -> None:
        parts = [_HEAD % (STATUS_LINE[status], len(body))]
        for header in self.server_state.default_headers:
            parts.append(b"%b: %b\r\n" % header)
        self.transport.write(b"".join([*parts, b"\r\n", body]))
        self._idle_since = monotonic()
        if self._idle_timer is None:
            self._watch_idleness()

    def _watch_idleness(self) -> None:
        self._idle_timer = None
        if self._idle_since is None:
            return
        if (left := self._idle_since + self.timeout_keep_alive - monotonic()) > 0:
            self._idle_timer = self.loop.call_later(left, self._watch_idleness)
        else:
            self.transport.close()

    def _begin(self) -> None:
        self._idle_since = None  # An answer earlier in this read has set it.
        super().on_headers_complete()

    def _hand_over(self) -> None:
        if (held := self._release()) is not None:
            self._begin()
            super().on_body(held)

    def _release(self) -> bytes | None:
        if self._timer:
            self._timer.cancel()
        held, self._held, self._timer = self._held, None, None
        return held
