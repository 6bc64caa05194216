"""How an answer's bytes reach a client's socket.

Each write is a system call, and wakes the client. That costs as much as a short prompt does.
"""

import asyncio

from uvicorn.protocols.http.flow_control import FlowControl

# Our own connections put the `Outlet` of a POST into its scope, under this key.
OUTLET = "tokenlane.outlet"


class Outlet:
    """One answer's transport. uvicorn calls `write`, and a stream can `add` with no task."""

    def __init__(self, transport: asyncio.Transport, flow: FlowControl) -> None:
        self._transport = transport
        self._flow = flow
        self._head = b""
        self._has_begun = False
        self.close = transport.close
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        """The head of a whole answer waits for its body."""
        if self._head:
            self._transport.writelines([self._head, data])
            self._head = b""
        elif self._has_begun or b"\r\ncontent-length: " not in data:
            self._transport.write(data)
        else:
            self._head = data
        self._has_begun = True

    def is_full(self) -> bool:
        """Whether the client has yet to read what it was sent."""
        return self._flow.write_paused

    def add(self, data: bytes) -> None:
        """The next chunk of a stream whose head has been written. An empty one would end it."""
        if not self.is_closing():
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
