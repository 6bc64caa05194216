"""Running a generation for as long as its client is there, whatever the protocol."""

import asyncio
from contextlib import suppress

from starlette.types import Message, Receive, Scope, Send

from tokenlane.api.errors import Disconnected, http_error
from tokenlane.api.route import Answer, Call, Writer
from tokenlane.generation.updates import Receiver, TakeText, Update
from tokenlane.reply.events import Block
from tokenlane.server.outlet import OUTLET, Outlet

# How long after the request's deadline a client may still read how it ended.
LAST_READ_SECONDS = 30.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Without this, nginx holds a stream's events back until its buffer is full.
    (b"x-accel-buffering", b"no"),
]


class Relay:
    def __init__(self, call: Call, answer: Answer, quiet_seconds: float) -> None:
        """A stream that has sent nothing for `quiet_seconds` gets a ping. With 0, none does."""
        self._call = call
        self._answer = answer
        self._quiet_seconds = quiet_seconds
        self._stream: _Stream | None = None

    @property
    def has_begun(self) -> bool:
        return self._stream is not None and self._stream.has_begun

    async def run(self, scope: Scope, receive: Receive, send: Send) -> object:
        """Send a stream and give None, or give the whole answer for the caller to send."""
        loop = asyncio.get_running_loop()
        patience = asyncio.timeout(self._call.model.deadlines.seconds + LAST_READ_SECONDS)
        writer = self._answer.writer
        is_running = True

        def give_up(_: object) -> None:
            if is_running and not patience.expired():
                patience.reschedule(loop.time())

        # The body has been read, so the one message left is the disconnect.
        leaving = asyncio.ensure_future(receive())
        try:
            async with patience:
                leaving.add_done_callback(give_up)
                if not self._answer.is_stream:
                    await self._generate(_Whole(self._call, writer))
                    return writer.whole()
                self._stream = _Stream(self._call, writer, send, scope.get(OUTLET))
                await self._run_stream(self._stream)
                return None
        except TimeoutError:
            raise Disconnected from None
        finally:
            is_running = False
            leaving.cancel()

    async def _generate(self, receiver: Receiver) -> None:
        call = self._call
        await call.model.generation(self._answer.plan, call.trace_headers(), receiver).run()

    async def _run_stream(self, stream: "_Stream") -> None:
        seconds = self._quiet_seconds
        pinging = asyncio.create_task(stream.keep_open(seconds)) if seconds else None
        try:
            await self._generate(stream)
        finally:
            if pinging:
                pinging.cancel()
        await stream.end()


class _Whole(Receiver):
    def __init__(self, call: Call, writer: Writer) -> None:
        self._usage = call.usage
        self._writer = writer

    def take(self, update: Update) -> None:
        if update.error:
            raise update.error
        self._usage.add(update)
        self._writer.add(update)


class _Stream(Receiver):
    """It begins with the engine's first step, so that a refusal is still an error status."""

    is_streaming = True

    def __init__(self, call: Call, writer: Writer, send: Send, outlet: Outlet | None) -> None:
        """With no outlet, as under another ASGI server, the task sends each event."""
        self._call = call
        self._writer = writer
        self._send = send
        self._outlet = outlet
        self.has_begun = False
        self._has_head = False
        # Whether anything was sent since `keep_open` last looked.
        self._has_sent = False
        # The events that wait for `catch_up`. All the replies of the request share them.
        self._unsent = b""
        self._sending = asyncio.Lock()

    def take(self, update: Update) -> None:
        if not self.has_begun:
            if update.error:
                raise update.error
            self.has_begun = self.is_behind = True
        if update.error:
            self._call.failed_with = http_error(update.error).status
        self._call.usage.add(update)
        if events := self._writer.stream(update):
            self._has_sent = True
            if outlet := self._open_outlet():
                outlet.add(events)
            else:
                self._unsent += events
                self.is_behind = True

    def text_taker(self, block: Block) -> TakeText | None:
        usage = self._call.usage
        outlet = self._open_outlet()
        write = self._writer.text_writer(block)
        if not (outlet and write):
            return None

        def take_text(text: str) -> None:
            usage.completion_tokens += 1
            if events := write(text):
                self._has_sent = True
                outlet.add(events)

        return take_text

    async def catch_up(self) -> None:
        async with self._sending:
            if not self._has_head:
                self._has_head = True
                headers = _STREAM_HEADERS + self._call.reply_headers
                await self._pass({"type": "http.response.start", "status": 200, "headers": headers})
            # They stay in `_unsent` until they have gone, since a deadline may cancel this.
            while events := self._unsent:
                await self._pass({"type": "http.response.body", "body": events, "more_body": True})
                self._unsent = self._unsent[len(events) :]
            self.is_behind = False

    async def keep_open(self, quiet_seconds: float) -> None:
        """A proxy cuts a stream that stays quiet, so that gets a ping, which may begin it.

        This looks twice in each interval, so that no token has to read a clock or set a timer.
        """
        while True:
            self._has_sent = True  # The request, or the last ping, counts as a sign of life.
            await asyncio.sleep(quiet_seconds / 2)
            while self._has_sent:
                self._has_sent = False
                await asyncio.sleep(quiet_seconds / 2)
            self.has_begun = self.is_behind = True
            self._unsent += self._writer.ping()
            await self.catch_up()

    async def end(self) -> None:
        last = self._unsent + self._writer.end_stream()
        await self._pass({"type": "http.response.body", "body": last})

    def _open_outlet(self) -> Outlet | None:
        outlet = self._outlet
        return None if self.is_behind or not outlet or outlet.is_full() else outlet

    async def _pass(self, message: Message) -> None:
        # Some servers raise this once the client has left, which `Relay` learns of by itself.
        with suppress(OSError):
            await self._send(message)
