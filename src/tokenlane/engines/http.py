"""JSON and server-sent events to and from an engine. Every failure becomes a tokenlane error."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Generic, TypeVar

import httpx2
import msgspec

from tokenlane.engines.engine import Pause
from tokenlane.engines.redaction import Redactor
from tokenlane.engines.transport import Response, transport_to
from tokenlane.errors import EngineError, InvalidInput, TokenlaneError, Unavailable

T = TypeVar("T")
MAX_EVENT_BYTES = 64 * 2**20
MAX_ANSWER_BYTES = 2**30
# How long to wait for what follows a reply's last id. Engines send that at once.
_SOON_SECONDS = 0.5
# So much of an error is searched for secrets, which is far more than is quoted.
_REDACTED_CHARS = 2**16


class Unreachable(EngineError):
    """The connection failed."""


class Refused(EngineError):
    """The engine answered with an error."""

    def __init__(self, message: str, status: int, retry_after: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    def for_client(self) -> TokenlaneError:
        """What this means for the request that was passed on."""
        if self.status in (400, 413, 422):
            return InvalidInput(str(self))
        if self.status in (429, 503):
            wait = self.retry_after
            is_plain = wait and wait.isascii() and wait.isprintable()
            return Unavailable(str(self), self.status, wait if is_plain else None)
        return self


class Http:
    """Callers set the deadlines."""

    def __init__(self, engine: str, url: str, api_key: str | None) -> None:
        url = url.rstrip("/").removesuffix("/v1")
        try:
            parsed = httpx2.URL(url)
        except httpx2.InvalidURL:
            parsed = httpx2.URL()
        has_more = parsed.userinfo or "?" in url or "#" in url
        if parsed.scheme not in ("http", "https") or not parsed.host or has_more:
            raise InvalidInput(
                "--engine-url must look like http://127.0.0.1:8080, with no query. A key goes in "
                "--engine-api-key."
            )
        # Errors reach callers, so they name no address.
        self.name = engine
        self._redact = Redactor(url, api_key)
        # Whether the connections have had a gap since the engine was checked. Whatever answers
        # after a gap may be another process.
        self.was_lost = False
        self._under_way = 0
        self._transport = transport_to(parsed, self._lose)
        self._headers = {"content-type": "application/json"}
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise InvalidInput("--engine-api-key must be printable ASCII. Check for a newline.")
            self._headers["authorization"] = f"Bearer {api_key}"

    @property
    def may_be_another(self) -> bool:
        """Whether the next request could reach another process than the one that was checked."""
        return self.was_lost or not (self._under_way or self._transport.has_idle_connection())

    async def call(
        self, path: str, body: object, kind: type[T], headers: Mapping[str, str] | None = None
    ) -> T:
        """A POST, or with no body a GET."""
        async with self._open(path, body, headers) as response:
            data = await self._read_all(response)
        try:
            return msgspec.json.decode(data, type=kind)
        except ValueError:
            raise self._not_understood(data) from None

    @asynccontextmanager
    async def events(
        self,
        path: str,
        body: object,
        decoder: msgspec.json.Decoder[T],
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator["Events[T]"]:
        """The server-sent events of a POST."""
        async with self._open(path, body, headers) as response:
            yield Events(response, decoder.decode, self._not_understood)

    async def aclose(self) -> None:
        await self._transport.aclose()

    def _lose(self) -> None:
        self.was_lost = True

    @asynccontextmanager
    async def _open(
        self, path: str, body: object, headers: Mapping[str, str] | None
    ) -> AsyncIterator[Response]:
        json = None if body is None else msgspec.json.encode(body)
        self.was_lost = self.may_be_another
        self._under_way += 1
        try:
            response = await self._transport.send(path, {**self._headers, **(headers or {})}, json)
            try:
                if response.status != 200:
                    # So a proxy answers for an engine that is down.
                    self.was_lost |= response.status in (502, 503, 504)
                    data = await self._read_all(response)
                    raise self._refusal(data, response.status, response.retry_after)
                yield response
            finally:
                await response.aclose()
        except OSError as error:
            self.was_lost = True
            raise Unreachable(
                f"The connection to {self.name} failed ({self._redact(str(error))}). Check that it "
                "is running at --engine-url."
            ) from None
        finally:
            self._under_way -= 1

    async def _read_all(self, response: Response) -> bytearray:
        data = bytearray()

        def add(more: bytes) -> None:
            data.extend(more)
            if len(data) > MAX_ANSWER_BYTES:
                raise EngineError(f"{self.name} sent an answer with no end. Check its log.")

        await response.read_until(add)
        return data

    def _not_understood(self, data: bytes | bytearray) -> EngineError:
        # Engines find some faults only after they have answered 200.
        status = _error_field(data, "code")
        if type(status) is int:
            return self._refusal(data, status, None)
        return EngineError(f"{self.name} failed, or is another program: {self._cause(data)}")

    def _refusal(self, data: bytes | bytearray, status: int, retry_after: str | None) -> Refused:
        # Its words about a wrong key may hold any part of that key.
        cause = "It wants another key." if status == 401 else self._cause(data)
        return Refused(f"{self.name} answered {status}: {cause}", status, retry_after)

    def _cause(self, body: bytes | bytearray) -> str:
        """The message of an error in any engine's shape, or else the start of the body."""
        message = _error_field(body, "message")
        if type(message) is str:
            return self._redact(message[:_REDACTED_CHARS])[:500]
        return self._redact(body[:_REDACTED_CHARS].decode(errors="replace"))[:200].strip()


class Events(Generic[T]):
    """The decoded data of a stream's events."""

    def __init__(
        self,
        response: Response,
        decode: Callable[[bytes], T],
        not_understood: Callable[[bytes], EngineError],
    ) -> None:
        self._response = response
        self._decode = decode
        self._not_understood = not_understood
        self._ready: deque[bytes] = deque()
        self._unfinished_line = b""

    async def push_to(self, take: Callable[[T], Pause | None]) -> None:
        """Give each event to `take` as it comes. The task wakes only for a pause and the end."""
        hand_on = partial(self._hand_on, take)
        while pause := self._hand_on_ready(take) or await self._response.read_until(hand_on):
            await pause()

    async def peek_soon(self) -> T | None:
        """The next event without taking it, or None if the stream ends, fails or is quiet."""
        with suppress(OSError, ValueError, EngineError):
            async with asyncio.timeout(_SOON_SECONDS):
                if not self._ready:
                    await self._response.read_until(self._split)
            return self._decode(self._ready[0]) if self._ready else None
        return None

    async def finish(self) -> T | None:
        """Give the event that follows the reply's end, and read on, to reuse the connection."""
        last = await self.peek_soon()
        if last is not None:
            self._ready.popleft()
            await self.peek_soon()
        return last

    def _hand_on(self, take: Callable[[T], Pause | None], data: bytes) -> Pause | None:
        # Nearly always, the data is one whole event, and need not be split into lines.
        if not self._unfinished_line and data[:5] == b"data:":
            try:
                event = self._decode(data[5:])
            except ValueError:
                pass
            else:
                return take(event)
        self._split(data)
        return self._hand_on_ready(take)

    def _hand_on_ready(self, take: Callable[[T], Pause | None]) -> Pause | None:
        while self._ready:
            json = self._ready.popleft()
            try:
                event = self._decode(json)
            except ValueError:
                raise self._not_understood(json) from None
            if pause := take(event):
                return pause
        return None

    def _split(self, data: bytes) -> bool:
        """Say whether an event is ready."""
        lines = (self._unfinished_line + data).split(b"\n")
        self._unfinished_line = lines.pop()
        if len(self._unfinished_line) > MAX_EVENT_BYTES:
            raise self._not_understood(self._unfinished_line[:_REDACTED_CHARS])
        for line in lines:
            if line.startswith(b"data:") and (value := line[5:].strip()) and value != b"[DONE]":
                self._ready.append(value)
        return bool(self._ready)


def _error_field(body: bytes | bytearray, name: str) -> object:
    """SGLang has some errors' fields at the top."""
    try:
        fields = msgspec.json.decode(body)
        return fields.get("error", fields)[name]
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
