"""Running the application under uvicorn until a signal ends it."""

import asyncio
import ctypes
import gc
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import cast

import uvicorn

from tokenlane.errors import TokenlaneError
from tokenlane.server.app import App
from tokenlane.server.protocol import Protocol
from tokenlane.server.routes import ROUTES
from tokenlane.service.service import Service
from tokenlane.service.settings import DEFAULT_KEEP_ALIVE_SECONDS, DEFAULT_MAX_BODY_BYTES

DRAIN_SECONDS = 30


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES
    keep_alive_seconds: int = DEFAULT_KEEP_ALIVE_SECONDS


def serve(service: Service, http: HttpSettings, announce: Callable[[str], None]) -> None:
    """Returns after SIGTERM or SIGINT, once the requests in flight are answered."""
    server = Server(service, http)
    with bind(http) as listener, asyncio.Runner(loop_factory=loop_factory()) as runner:
        runner.run(server.run_on(listener, lambda: announce(url_of(http, listener))))


class Server(uvicorn.Server):
    def __init__(self, service: Service, http: HttpSettings) -> None:
        app = App(service, ROUTES, api_key=http.api_key, max_body_bytes=http.max_body_bytes)
        self._service, self._http, self.metrics = service, http, app.metrics
        config = uvicorn.Config(
            app,
            http=cast(type[Protocol], partial(Protocol, app)),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=http.keep_alive_seconds,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        super().__init__(config)

    async def run_on(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        async with self._service:
            _settle_memory()
            with _as_flag_error(self._http):  # Another server may have bound the port too.
                listener.listen(self.config.backlog)
            with self._stopped_by_signals():
                on_ready()
                await self.serve([listener])

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own raises the signal again at the end, before the pool can close."""
        yield

    @contextmanager
    def _stopped_by_signals(self) -> Iterator[None]:
        signals = (signal.SIGINT, signal.SIGTERM)
        before = [signal.signal(number, self.handle_exit) for number in signals]
        try:
            yield
        finally:
            for number, handler in zip(signals, before, strict=True):
                signal.signal(number, handler)


def _settle_memory() -> None:
    gc.freeze()  # A full collection would walk the vocabulary while requests wait.
    gc.set_threshold(10_000)  # Requests leave no cycles, but each makes hundreds of objects.
    with suppress(OSError, AttributeError, TypeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)  # Loading leaves a third of the heap free.


def loop_factory() -> Callable[[], asyncio.AbstractEventLoop] | None:
    """uvloop's, where that is installed."""
    return uvicorn.Config("", log_config=None).get_loop_factory()


def url_of(http: HttpSettings, listener: socket.socket) -> str:
    host = f"[{http.host}]" if ":" in http.host else http.host
    return f"http://{host}:{listener.getsockname()[1]}"


def bind(http: HttpSettings) -> socket.socket:
    with _as_flag_error(http), ExitStack() as on_failure:
        family = socket.AF_INET6 if ":" in http.host else socket.AF_INET
        listener = on_failure.enter_context(socket.socket(family))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((http.host, http.port))
        on_failure.pop_all()
    return listener


@contextmanager
def _as_flag_error(http: HttpSettings) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError) as error:
        raise TokenlaneError(
            f"Cannot listen on {http.host}:{http.port} ({error}). Choose another --host or --port."
        ) from error
