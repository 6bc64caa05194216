"""Connections to an engine.

httpx2 wakes a task for each read, which costs more than all else that a token needs, as the
`generate` benchmark shows. So a direct connection is our own, and httpx2 serves for proxies.
Either raises `OSError` for any failure.
"""

import asyncio
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any, Protocol, TypeVar

import httptools
import httpx2

from tokenlane.errors import InvalidInput

T = TypeVar("T")
CONNECT_SECONDS = 10.0
# vLLM, SGLang and llama.cpp close a connection that has been idle for five seconds.
IDLE_SECONDS = 4.0
MAX_IDLE_CONNECTIONS = 256
# With so much waiting to be read, the socket is left alone, which holds the engine back.
_MAX_UNREAD_BYTES = 2**16
_LONG_ANSWER_SECONDS = 0.5


class Response(Protocol):
    status: int
    retry_after: str | None

    async def read_until(self, take: Callable[[bytes], T | None]) -> T | None:
        """Call `take` with each part of the body, until it gives a value. At the end, give None.

        It may be called from the socket's callback, while this waits. What it raises comes here.
        """

    async def aclose(self) -> None:
        """Before the body's end this closes the connection, which cancels an engine's work."""


class Transport(Protocol):
    async def send(self, path: str, headers: Mapping[str, str], body: bytes | None) -> Response:
        """A POST, or with no body a GET."""

    def has_idle_connection(self) -> bool: ...

    async def aclose(self) -> None: ...


def transport_to(url: httpx2.URL, on_lost: Callable[[], None]) -> Transport:
    """`on_lost` is called when the engine drops a connection that it would have kept."""
    proxy = _proxy_for(url)
    if proxy is None:
        return Direct(url, on_lost)
    try:
        return Proxied(url, proxy)
    except (ImportError, ValueError, httpx2.InvalidURL) as error:
        fix = "Install httpx2[socks]" if isinstance(error, ImportError) else "Mend that variable"
        raise InvalidInput(
            f"The proxy in {url.scheme}_proxy or all_proxy cannot be used. {fix}, or put the "
            "engine's host in no_proxy."
        ) from None


def _proxy_for(url: httpx2.URL) -> str | None:
    """The choice that an httpx2 client would make, for which it has no public name."""
    from httpx2._utils import URLPattern, get_environment_proxies

    proxies = {URLPattern(pattern): proxy for pattern, proxy in get_environment_proxies().items()}
    return next((proxies[pattern] for pattern in sorted(proxies) if pattern.matches(url)), None)


class Direct:
    def __init__(self, url: httpx2.URL, on_lost: Callable[[], None]) -> None:
        self._url = url
        self._on_lost = on_lost
        self._prefix = url.raw_path.rstrip(b"/")
        self._tls = httpx2.create_ssl_context() if url.scheme == "https" else None
        # The newest is last.
        self._idle: list[_Connection] = []

    async def send(self, path: str, headers: Mapping[str, str], body: bytes | None) -> Response:
        method = b"GET" if body is None else b"POST"
        lines = [
            b"%b %b%b HTTP/1.1" % (method, self._prefix, path.encode()),
            b"host: %b" % self._url.netloc,
            *(f"{name}: {value}".encode() for name, value in headers.items()),
        ]
        if body is not None:
            lines.append(b"content-length: %d" % len(body))
        request = b"\r\n".join([*lines, b"", body or b""])
        if connection := self._take_idle():
            try:
                return await connection.exchange(request)
            except OSError:
                # The engine may have closed it just as the request left.
                if connection.has_answered:
                    raise
                self._on_lost()
        return await (await self._connect()).exchange(request)

    def has_idle_connection(self) -> bool:
        return bool(self._idle) and self._idle[-1].is_fresh()

    async def aclose(self) -> None:
        while self._idle:
            self._idle.pop().abort()

    def _take_idle(self) -> "_Connection | None":
        while self._idle:
            connection = self._idle.pop()
            if connection.is_fresh():
                return connection
            connection.abort()
        return None

    async def _connect(self) -> "_Connection":
        port = self._url.port or (443 if self._tls else 80)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: _Connection(self._idle, self._on_lost),
                    self._url.host,
                    port,
                    ssl=self._tls,
                )
        except TimeoutError:
            raise ConnectionError("it timed out") from None
        return connection


class _Connection(asyncio.Protocol):
    """It is also the `Response` to its latest request. The parser calls the `on_` methods."""

    _transport: asyncio.Transport
    _timer: asyncio.TimerHandle

    def __init__(self, idle: list["_Connection"], on_lost: Callable[[], None]) -> None:
        self._on_lost = on_lost
        self._idle = idle
        self._loop = asyncio.get_running_loop()
        self._idle_since = 0.0
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[Any] | None = None
        # What takes the body for the task that waits, which then need not wake.
        self._take: Callable[[bytes], object] | None = None
        self._failure: OSError | None = None
        self._is_paused = False
        self._reset()

    def _reset(self) -> None:
        self.status = 0
        self.retry_after: str | None = None
        self.has_answered = False
        self._unread = b""
        # Whether the headers tell where the body ends. If not, the connection's end does.
        self._is_framed = False
        self._is_done = False
        self._may_reuse = False

    async def exchange(self, request: bytes) -> "_Connection":
        self._reset()
        try:
            self._transport.write(request)
            while not self.status:
                await self._more()
        except BaseException:
            self.abort()
            raise
        self._timer = self._loop.call_later(_LONG_ANSWER_SECONDS, self._delay_acknowledgements)
        return self

    async def read_until(self, take: Callable[[bytes], T | None]) -> T | None:
        # What came before a failure is still given.
        while self._unread or not self._is_done:
            if self._unread:
                found = take(self._read())
            else:
                found = await self._more(take)
            if found:
                return found
        return None

    async def aclose(self) -> None:
        self._timer.cancel()
        is_clean = self._may_reuse and not (self._failure or self._is_paused)
        if is_clean and len(self._idle) < MAX_IDLE_CONNECTIONS:
            self._idle_since = monotonic()
            self._idle.append(self)
        else:
            self.abort()

    def is_fresh(self) -> bool:
        return not self._failure and monotonic() - self._idle_since < IDLE_SECONDS

    def abort(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.has_answered = True
            self._failure = ConnectionError(str(error.__context__ or error))
            self.abort()
            self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        if self.status and not (self._is_framed or error or self._failure):
            self._is_done = True
        if self in self._idle:
            self._idle.remove(self)
            if self.is_fresh() or not self._idle:
                self._on_lost()
        self._failure = self._failure or ConnectionError("it closed before the answer's end")
        self._is_paused = False
        self._wake()

    def on_message_begin(self) -> None:
        self.has_answered = True
        if self._is_done:
            raise ConnectionError("it sent more than its answer")

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in (b"content-length", b"transfer-encoding"):
            self._is_framed = True
        elif name == b"retry-after":
            self.retry_after = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        # An answer of 1xx only says that the real one will follow.
        if status >= 200:
            self.status = status
            self._wake()

    def on_body(self, data: bytes) -> None:
        if self._take is None:
            self._unread += data
            if len(self._unread) > _MAX_UNREAD_BYTES and not self._is_paused:
                self._is_paused = True
                self._transport.pause_reading()
            return
        try:
            if found := self._take(data):
                self._wake(found)
        except Exception as error:
            self._wake(error)

    def on_message_complete(self) -> None:
        if self.status:
            self._is_done = True
            self._may_reuse = self._parser.should_keep_alive()
            self._wake()

    def _delay_acknowledgements(self) -> None:
        """Acknowledging each event costs more than reading it, so Linux is asked to skip some.

        It stops that by itself once an acknowledgement has waited for 40 ms. So an engine that
        holds its next event back until then is held up once at most, and only in a long answer.
        """
        if sys.platform == "linux" and not self._transport.is_closing():
            with suppress(OSError):
                raw = self._transport.get_extra_info("socket")
                raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)

    def _read(self) -> bytes:
        data = self._unread
        self._unread = b""
        if self._is_paused:
            self._is_paused = False
            self._transport.resume_reading()
        return data

    async def _more(self, take: Callable[[bytes], T | None] | None = None) -> T | None:
        """Wait for news from the socket. With `take`, a part of the body is news if it says so."""
        if self._failure:
            raise self._failure
        self._take = take
        self._waiter = self._loop.create_future()
        try:
            found: T | None = await self._waiter
            return found
        finally:
            self._take = self._waiter = None

    def _wake(self, outcome: object = None) -> None:
        self._take = None
        if self._waiter is None or self._waiter.done():
            return
        if isinstance(outcome, Exception):
            self._waiter.set_exception(outcome)
        else:
            self._waiter.set_result(outcome)


class Proxied:
    def __init__(self, url: httpx2.URL, proxy: str) -> None:
        self._client = httpx2.AsyncClient(
            base_url=url,
            proxy=proxy,
            headers={"accept-encoding": "identity"},
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=IDLE_SECONDS),
        )

    async def send(self, path: str, headers: Mapping[str, str], body: bytes | None) -> Response:
        method = "GET" if body is None else "POST"
        request = self._client.build_request(method, path, headers=headers, content=body)
        try:
            return _ProxiedResponse(await self._client.send(request, stream=True))
        except httpx2.HTTPError as error:
            raise ConnectionError(f"through the proxy: {error!r}") from error

    def has_idle_connection(self) -> bool:
        """A connection to a proxy says nothing of the engine behind it."""
        return False

    async def aclose(self) -> None:
        await self._client.aclose()


class _ProxiedResponse:
    def __init__(self, response: httpx2.Response) -> None:
        self._response = response
        self._chunks = response.aiter_bytes()
        self.status = response.status_code
        self.retry_after: str | None = response.headers.get("retry-after")

    async def read_until(self, take: Callable[[bytes], T | None]) -> T | None:
        try:
            async for chunk in self._chunks:
                if found := take(chunk):
                    return found
            return None
        except httpx2.HTTPError as error:
            raise ConnectionError(f"through the proxy: {error!r}") from error

    async def aclose(self) -> None:
        await self._response.aclose()
