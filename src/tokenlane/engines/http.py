"""HTTP to an engine. Every failure comes out as a tokenlane error."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

import httpx2
import msgspec

from tokenlane.engines.transport import Transport
from tokenlane.errors import EngineError, InvalidInput

T = TypeVar("T")
MAX_EVENT_BYTES = 64 * 2**20


class Unreachable(EngineError):
    """The connection failed, so whatever answers next may be another process."""


class Refused(EngineError):
    """The engine answered with an error status."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Http:
    """Callers set the deadlines."""

    def __init__(self, engine: str, url: str, api_key: str | None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        try:
            parsed = httpx2.URL(self._url)
        except httpx2.InvalidURL:
            parsed = httpx2.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host or parsed.userinfo:
            raise InvalidInput(
                "--engine-url must look like http://127.0.0.1:8080. A key goes in --engine-api-key."
            )
        self.name = f"{engine} at {self._url}"
        self._transport = Transport()
        self._headers = {"content-type": "application/json"}
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise InvalidInput("--engine-api-key must be printable ASCII. Check for a newline.")
            self._headers["authorization"] = f"Bearer {api_key}"

    async def call(self, path: str, body: Any, kind: type[T]) -> T:
        """A POST, or with no body a GET."""
        async with self._open(path, body) as response:
            return self._decode(await response.aread(), msgspec.json.Decoder(kind))

    async def events(
        self, path: str, body: Any, decoder: msgspec.json.Decoder[T]
    ) -> AsyncGenerator[T, None]:
        """The server-sent events of a POST."""
        async with self._open(path, body) as response:
            rest = b""
            async for data in response.aiter_raw():
                *lines, rest = (rest + data).split(b"\n")
                if len(rest) > MAX_EVENT_BYTES:
                    raise EngineError(f"{self.name} sent an event with no end. Check its log.")
                for line in lines:
                    if line.startswith(b"data:") and b"[DONE]" not in line[:12]:
                        yield self._decode(line[5:], decoder)

    @asynccontextmanager
    async def _open(self, path: str, body: Any) -> AsyncIterator[httpx2.Response]:
        request = httpx2.Request(
            "GET" if body is None else "POST",
            self._url + path,
            headers=self._headers,
            content=None if body is None else msgspec.json.encode(body),
        )
        try:
            async with aclosing(await self._transport.handle_async_request(request)) as response:
                if (status := response.status_code) != 200:
                    cause = _cause(await response.aread())
                    raise Refused(f"{self.name} answered {status}: {cause}", status)
                yield response
        except httpx2.HTTPError as error:
            raise Unreachable(
                f"The connection to {self.name} failed ({error}). Check that it is running."
            ) from error

    def _decode(self, data: bytes, decoder: msgspec.json.Decoder[T]) -> T:
        try:
            return decoder.decode(data)
        except ValueError:
            # vLLM finds some faults of a request only after it has answered 200.
            if _error_field(data, "code") == 400:
                raise Refused(f"{self.name} answered 400: {_cause(data)}", 400) from None
            raise EngineError(
                f"{self.name} failed, or is another program: {_cause(data)}"
            ) from None


def _cause(body: bytes) -> str:
    """The message of an error in either engine's shape, or else the start of the body."""
    message = _error_field(body, "message")
    return message[:500] if type(message) is str else body[:200].decode(errors="replace").strip()


def _error_field(body: bytes, name: str) -> object:
    try:
        return msgspec.json.decode(body)["error"][name]
    except (ValueError, LookupError, TypeError):
        return None
