"""Running the application under uvicorn until a signal ends it."""

import asyncio
import ctypes
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import uvicorn

from tokenlane.errors import TokenlaneError
from tokenlane.generation.run import MAX_GENERATIONS
from tokenlane.server.access import listening_address
from tokenlane.server.chat_model import ChatModel, insides_of
from tokenlane.server.connection import Connection
from tokenlane.server.settings import HttpSettings

# After the shutdown timeout, clients have this long to read their errors.
_READ_ERRORS_SECONDS = 5
# A reply can hold two connections: its client's, and one to the engine.
_NEEDED_FILES = 2 * MAX_GENERATIONS + 1024
# Idle clients hold connections too. The hard limit can be infinite, which the soft one cannot.
_WANTED_FILES = 65_536
# The event loop waits so long for a busy thread after each read or write. Python's default is 5 ms.
_SWITCH_SECONDS = 0.0002
_log = logging.getLogger("tokenlane")


def serve(model: ChatModel, http: HttpSettings, announce: Callable[[str], None]) -> None:
    """Returns after SIGTERM or SIGINT, once the requests in flight are answered."""
    server = Server(model, http)
    with bind(http) as listener, asyncio.Runner(loop_factory=loop_factory()) as runner:
        runner.run(server.run_on(listener, lambda: announce(url_of(http, listener))))


class Server(uvicorn.Server):
    def __init__(self, model: ChatModel, http: HttpSettings) -> None:
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        _log.setLevel(http.log_level.upper())
        self._served, app, routes = insides_of(model)
        self._model = model
        self._http = http
        self.metrics = app.metrics
        config = uvicorn.Config(
            routes,
            http=Connection,
            lifespan="off",
            ws="none",
            log_level=http.log_level,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=http.keep_alive_timeout,
            timeout_graceful_shutdown=int(http.shutdown_timeout) + _READ_ERRORS_SECONDS,
            ssl_certfile=http.ssl_certfile,
            ssl_keyfile=http.ssl_keyfile,
            ssl_cert_reqs=http.ssl_cert_reqs,
            ssl_ca_certs=http.ssl_ca_certs,
            ssl_ciphers=http.ssl_ciphers,
        )
        try:
            config.load()
        except OSError as error:
            raise TokenlaneError(
                f"Cannot set up TLS ({error}). Check --ssl-certfile and the other --ssl flags. "
                "Their files must be PEM, and the key must be the certificate's."
            ) from None
        super().__init__(config)

    async def run_on(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        if (files := _raise_file_limit()) < _NEEDED_FILES and self._served.link:
            _log.warning(
                "This process may open only %d files, so it may fail with fewer than %d replies "
                "under way. Raise the hard limit (ulimit -Hn) to %d.",
                files,
                MAX_GENERATIONS,
                _NEEDED_FILES,
            )
        async with self._model:
            _settle_memory()
            sys.setswitchinterval(_SWITCH_SECONDS)
            with _as_flag_error(self._http):  # Another server may have bound the port too.
                listener.listen(self.config.backlog)
            with self._stopped_by_signals():
                on_ready()
                await self.serve([listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._served.deadlines.shut_down_in(self._http.shutdown_timeout)
        await super().shutdown(sockets)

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


def _raise_file_limit() -> int:
    """Give the number of files that may now be open. Many systems start a process with 1,024."""
    if sys.platform == "win32":
        return _WANTED_FILES
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _WANTED_FILES
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
    with suppress(OSError, ValueError):  # macOS has a lower ceiling of its own.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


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
    scheme = "https" if http.ssl_certfile else "http"
    return f"{scheme}://{host}:{listener.getsockname()[1]}"


def bind(http: HttpSettings) -> socket.socket:
    with _as_flag_error(http), ExitStack() as on_failure:
        family = socket.AF_INET6 if ":" in http.host else socket.AF_INET
        address = listening_address(http, family)
        listener = on_failure.enter_context(socket.socket(family))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        on_failure.pop_all()
    return listener


@contextmanager
def _as_flag_error(http: HttpSettings) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, UnicodeError) as error:
        raise TokenlaneError(
            f"Cannot listen on {http.host}:{http.port} ({error}). Choose another --host or --port."
        ) from error
