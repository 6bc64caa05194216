"""An httpx2 transport for streams of tiny chunks.

The default one spends several times as long on a chunk as the rest of the server does on its
token. Here each request has a connection of its own, because closing one cancels an engine.
"""

import asyncio
from collections.abc import AsyncIterator

import httptools
import httpx2

CONNECT_SECONDS = 10.0
_READ_BYTES = 2**16


class Transport(httpx2.AsyncBaseTransport):
    def __init__(self) -> None:
        self._tls = httpx2.create_ssl_context()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        tls = self._tls if url.scheme == "https" else None
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                port = url.port or (443 if tls else 80)
                reader, writer = await asyncio.open_connection(url.host, port, ssl=tls)
        except OSError as error:
            raise httpx2.ConnectError(str(error) or "it timed out") from error
        body = _Body(reader, writer)
        try:
            lines = [b"%b %b HTTP/1.1" % (request.method.encode(), url.raw_path)]
            lines += [b"%b: %b" % header for header in request.headers.raw]
            writer.write(b"\r\n".join([*lines, b"connection: close", b"", request.content]))
            return httpx2.Response(await body.status(), stream=body)
        except BaseException:
            await body.aclose()
            raise


class _Body(httpx2.AsyncByteStream):
    """The `on_` methods are the parser's callbacks."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._parser = httptools.HttpResponseParser(self)
        self._parts: list[bytes] = []
        self._has_head = self._is_framed = self._is_done = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self._is_framed |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self._has_head = True

    def on_body(self, data: bytes) -> None:
        self._parts.append(data)

    def on_message_complete(self) -> None:
        self._is_done = True

    async def status(self) -> int:
        while not self._has_head:
            await self._read()
        return self._parser.get_status_code()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._parts or not self._is_done:
            if not self._parts:
                await self._read()
            data = b"".join(self._parts)
            self._parts.clear()
            yield data

    async def aclose(self) -> None:
        self._writer.transport.abort()

    async def _read(self) -> None:
        try:
            data = await self._reader.read(_READ_BYTES)
            self._parser.feed_data(data)
        except (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise httpx2.ReadError(str(error)) from error
        if not data:
            if self._is_framed or not self._has_head:
                raise httpx2.ReadError("it closed before the answer's end")
            self._is_done = True
