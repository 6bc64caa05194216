"""uvicorn's HTTP protocol, sending a response's head and body in one packet.

Two writes wake the client twice, and on a short request that costs as much as its template.
"""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class Protocol(HttpToolsProtocol):
    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        if self.cycle is not None and self.scope["method"] == "POST":
            self.cycle.transport = _JoinedWrites(self.transport)


class _JoinedWrites(asyncio.Transport):
    """Holds back a head that announces a length: the application sends that body at once."""

    __slots__ = ("_head", "_transport")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        # None before the head, and empty once nothing more will be held.
        self._head: bytes | None = None

    def write(self, data: Any) -> None:
        if self._head:
            self._transport.writelines((self._head, data))
        elif self._head is None and b"\r\ncontent-length: " in data:
            self._head = data
            return
        else:
            self._transport.write(data)
        self._head = b""

    def close(self) -> None:
        self._transport.close()

    def is_closing(self) -> bool:
        return self._transport.is_closing()
