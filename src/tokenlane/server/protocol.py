"""Two short cuts through uvicorn, for a request that arrives whole and a response that is ready.

On a short request, ASGI's messages, the wait for the body and a second write cost more than the
chat template does. Whenever a short cut does not apply, the application uses plain ASGI.
"""

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

_CYCLE = "tokenlane.cycle"
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n%b\r\n"


class Protocol(HttpToolsProtocol):
    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        if self.scope["method"] == "POST":
            self.scope[_CYCLE] = self.cycle  # type: ignore[literal-required]


def take_cycle(scope: Scope) -> RequestResponseCycle | None:
    """It is taken out, because the cycle refers to the scope, and would keep itself alive."""
    cycle: RequestResponseCycle | None = scope.pop(_CYCLE, None)
    return cycle


def take_whole_body(cycle: RequestResponseCycle) -> bytes | None:
    """The body, if all of it has arrived. A later `receive` waits for the disconnect, as usual."""
    if cycle.more_body or cycle.disconnected:
        return None
    body, cycle.body = cycle.body, type(cycle.body)()
    cycle.message_event.clear()
    cycle.flow.resume_reading()
    return bytes(body)


def send_whole_json(cycle: RequestResponseCycle, body: bytes) -> bool:
    """A 200 response in one write. False if the connection needs uvicorn's care."""
    if cycle.disconnected or cycle.flow.write_paused or not cycle.keep_alive:
        return False
    headers = b"".join([b"%b: %b\r\n" % header for header in cycle.default_headers])
    cycle.transport.writelines((_HEAD % (len(body), headers), body))
    cycle.response_started = cycle.response_complete = True
    cycle.on_response()
    return True
