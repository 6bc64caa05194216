"""Running a generation for as long as its client is there, whatever the protocol."""

import asyncio

from starlette.types import Receive, Send

from tokenlane.api.errors import Disconnected, http_error
from tokenlane.api.route import Answer, Call
from tokenlane.generation.run import Update

# How long after the request's deadline a client may still read how it ended.
LAST_READ_SECONDS = 30.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Without this, nginx holds a stream's events back until its buffer is full.
    (b"x-accel-buffering", b"no"),
]


class Relay:
    """A stream begins with the engine's first step, so that a refusal is still an error status.

    A proxy cuts a stream that stays quiet. So one that has sent nothing for `quiet_seconds` gets a
    ping, which begins it if need be. With 0, there are no pings.
    """

    def __init__(self, call: Call, answer: Answer, quiet_seconds: float) -> None:
        self._call = call
        self._quiet_seconds = quiet_seconds
        # Whether anything was sent since `_keep_open` last looked.
        self._has_sent = False
        self._generation = call.model.generation(answer.plan, call.trace_headers())
        self._writer = answer.writer
        self._is_stream = answer.is_stream
        self.has_begun = False
        # Events whose sending was cancelled by a deadline. They go out with the error.
        self._unsent = b""

    async def run(self, receive: Receive, send: Send) -> object:
        """Send a stream and give None, or give the whole answer for the caller to send."""
        self._send = send
        loop = asyncio.get_running_loop()
        patience = asyncio.timeout(self._call.model.deadlines.seconds + LAST_READ_SECONDS)
        is_running = True

        def give_up(_: object) -> None:
            if is_running and not patience.expired():
                patience.reschedule(loop.time())

        # The body has been read, so the one message left is the disconnect.
        leaving = asyncio.ensure_future(receive())
        try:
            async with patience:
                leaving.add_done_callback(give_up)
                if self._is_stream:
                    await self._stream()
                    return None
                await self._generation.run(self._fold)
                return self._writer.whole()
        except TimeoutError:
            raise Disconnected from None
        finally:
            is_running = False
            leaving.cancel()

    async def _fold(self, update: Update) -> None:
        if update.error:
            raise update.error
        self._call.usage.add(update)
        self._writer.add(update)

    async def _stream(self) -> None:
        pinging = asyncio.create_task(self._keep_open()) if self._quiet_seconds else None
        try:
            await self._generation.run(self._relay)
        finally:
            if pinging:
                pinging.cancel()
        end = self._unsent + self._writer.end_stream()
        await self._send({"type": "http.response.body", "body": end})

    async def _relay(self, update: Update) -> None:
        if not self.has_begun:
            if update.error:
                raise update.error
            await self._begin()
        if update.error:
            self._call.failed_with = http_error(update.error).status
        self._call.usage.add(update)
        events = self._writer.stream(update)
        if self._unsent:
            events = self._unsent + events
            self._unsent = b""
        if not events:
            return
        self._has_sent = True
        try:
            await self._send({"type": "http.response.body", "body": events, "more_body": True})
        except asyncio.CancelledError:
            self._unsent += events
            raise

    async def _keep_open(self) -> None:
        """It looks twice in each interval, so that no token has to read a clock or set a timer."""
        while True:
            self._has_sent = True  # The request, or the last ping, counts as a sign of life.
            await asyncio.sleep(self._quiet_seconds / 2)
            while self._has_sent:
                self._has_sent = False
                await asyncio.sleep(self._quiet_seconds / 2)
            if not self.has_begun:
                await self._begin()
            ping = self._writer.ping()
            await self._send({"type": "http.response.body", "body": ping, "more_body": True})

    async def _begin(self) -> None:
        self.has_begun = True
        headers = _STREAM_HEADERS + self._call.reply_headers
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
