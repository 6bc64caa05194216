"""Running the application under uvicorn until a signal ends it."""

import asyncio
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import uvicorn

from tokenlane.errors import TokenlaneError
from tokenlane.server.app import DEFAULT_MAX_BODY_BYTES, App
from tokenlane.server.routes import ROUTES
from tokenlane.service.service import Service

DRAIN_SECONDS = 30


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES


def serve(service: Service, http: HttpSettings, announce: Callable[[str], None]) -> None:
    """Returns after SIGTERM or SIGINT, once the requests in flight are answered."""
    config = uvicorn.Config(
        App(service, ROUTES, api_key=http.api_key, max_body_bytes=http.max_body_bytes),
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )

    async def run(listener: socket.socket) -> None:
        async with service:
            listener.listen(config.backlog)
            host = f"[{http.host}]" if ":" in http.host else http.host
            server = _Server(config)
            with server.stopped_by_signals():
                announce(f"http://{host}:{listener.getsockname()[1]}")
                await server.serve([listener])

    with _bind(http) as listener, asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(run(listener))


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own raises the signal again at the end, before the pool can close."""
        yield

    @contextmanager
    def stopped_by_signals(self) -> Iterator[None]:
        signals = (signal.SIGINT, signal.SIGTERM)
        before = [signal.signal(number, self.handle_exit) for number in signals]
        try:
            yield
        finally:
            for number, handler in zip(signals, before, strict=True):
                signal.signal(number, handler)


def _bind(http: HttpSettings) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in http.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((http.host, http.port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise TokenlaneError(
            f"Cannot listen on {http.host}:{http.port} ({error}). Choose another --host or --port."
        ) from error
    return listener
