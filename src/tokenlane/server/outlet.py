"""How an answer's bytes reach a client's socket, in as few writes as may be.

Each write is a system call, and wakes the client. That costs as much as a short prompt does.
"""

import asyncio

from uvicorn.protocols.http.flow_control import FlowControl

# Our own connections put the `Outlet` of a POST into its scope, under this key.
OUTLET = "tokenlane.outlet"
_CHUNK = b"%x\r\n%b\r\n"


class Outbox:
    """What all streams have added in this pass of the event loop. It leaves when the pass ends."""

    def __init__(self) -> None:
        self.chunks: dict[asyncio.Transport, bytes] = {}

    def flush(self) -> None:
        chunks = self.chunks
        self.chunks = {}
        for transport, data in chunks.items():
            try:
                if not transport.is_closing():
                    transport.write(_CHUNK % (len(data), data))
            except RuntimeError:  # One connection's fault must not cost the others their tokens.
                transport.abort()


class Outlet:
    """One answer's transport. uvicorn calls `write`, and a stream can `add` with no task."""

    def __init__(self, transport: asyncio.Transport, flow: FlowControl, outbox: Outbox) -> None:
        self._transport = transport
        self._flow = flow
        self._outbox = outbox
        self._head = b""
        self._has_begun = False
        self.close = transport.close
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        """The head of a whole answer waits for its body, and what was added goes first."""
        if self._head:
            self._transport.writelines([self._head, data])
            self._head = b""
        elif added := self._outbox.chunks.pop(self._transport, b""):
            self._transport.writelines([_CHUNK % (len(added), added), data])
        elif self._has_begun or b"\r\ncontent-length: " not in data:
            self._transport.write(data)
        else:
            self._head = data
        self._has_begun = True

    def is_full(self) -> bool:
        """Whether the client has yet to read what it was sent."""
        return self._flow.write_paused

    def add(self, data: bytes) -> None:
        """More of a stream whose head has been written."""
        chunks = self._outbox.chunks
        if not chunks:
            asyncio.get_running_loop().call_soon(self._outbox.flush)
        chunks[self._transport] = chunks.get(self._transport, b"") + data
