"""Several server processes on one port, whose parent replaces them and sums their metrics.

uvicorn's own supervisor lacks what `tests/pool/test_children.py` shows, and has no channel by which
to sum metrics or to report why a process cannot start.
"""

import asyncio
import logging
import pickle
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress

from prometheus_client.core import Metric

from tokenlane.errors import TokenlaneError
from tokenlane.pool.children import Channel, Hangup, how_it_ended, join_parent, kill, spawn
from tokenlane.pool.pool import one_cluster_for_copies
from tokenlane.server import uvicorn_server
from tokenlane.server.chat_model import model_of
from tokenlane.server.metrics import gauge, summed
from tokenlane.server.parts import ServerParts

# Pools and engines have shorter deadlines of their own, which name the cause.
_START_SECONDS = 900
_SCRAPE_SECONDS = 5
_PAUSE_SECONDS = 1
# After its requests have ended, a process has this long to close its pool and its engine.
_CLOSE_SECONDS = 30
_log = logging.getLogger("tokenlane")


def serve(parts: ServerParts, announce: Callable[[str], None]) -> None:
    """As `uvicorn_server.serve`, in as many processes as the settings ask for."""
    count = parts.http.api_server_count
    if count == 1:
        uvicorn_server.serve(model_of(parts), parts.http, announce)
        return

    async def supervise(listener: socket.socket) -> None:
        async with one_cluster_for_copies(parts.pool) if parts.pool else nullcontext():
            await _Supervisor(parts, listener).run(count, announce)

    with uvicorn_server.bind(parts.http) as listener:
        asyncio.run(supervise(listener))


class _Supervisor:
    def __init__(self, parts: ServerParts, listener: socket.socket) -> None:
        self._listener = listener
        self._url = uvicorn_server.url_of(parts.http, listener)
        self._shutdown_seconds = parts.http.shutdown_timeout
        self._first_message = pickle.dumps((parts, listener.fileno()))
        # Those that serve, with the metrics that each last gave.
        self._children: dict[Channel, list[Metric]] = {}
        # The counters of those that are gone, so that no sum goes down.
        self._past: list[Metric] = []
        self._started = 0

    async def run(self, count: int, announce: Callable[[str], None]) -> None:
        def on_ready() -> None:
            self._started += 1
            if self._started == count:
                announce(self._url)

        stopped = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
        tasks = [asyncio.create_task(self._keep_running(on_ready, count)) for _ in range(count)]
        waiting = asyncio.create_task(stopped.wait())
        done, _ = await asyncio.wait([waiting, *tasks], return_when=asyncio.FIRST_COMPLETED)
        self._listener.close()
        for task in (waiting, *tasks):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if waiting not in done:
            done.pop().result()

    async def _keep_running(self, on_ready: Callable[[], None], count: int) -> None:
        """Keeps one process running. A failure to start is fatal, unless others are serving."""
        while True:
            try:
                ending = await self._run_child(on_ready)
                _log.warning("A server process %s, and is replaced.", ending)
            except TokenlaneError as error:
                if self._started < count or not self._children:
                    raise
                _log.warning("%s", error)
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _run_child(self, on_ready: Callable[[], None]) -> str:
        """The life of one process. The result says how it ended."""
        try:
            process, end = spawn(main, share=(self._listener.fileno(),))
        except OSError as error:
            raise TokenlaneError(f"A server process cannot be spawned ({error}).") from error
        channel = await Channel.over(end)

        async def scrape(_: None) -> list[Metric]:
            return await self._scrape(channel)

        listening = asyncio.create_task(channel.listen(scrape))
        try:
            try:
                failure = await asyncio.wait_for(channel.ask(self._first_message), _START_SECONDS)
            except (Hangup, TimeoutError):
                failure = f"A server process {await how_it_ended(process)} while it started."
            if failure:
                raise TokenlaneError(failure)
            self._children[channel] = []
            on_ready()
            await asyncio.shield(listening)
            return await how_it_ended(process)
        finally:
            last = self._children.pop(channel, [])
            self._past = summed([self._past, [m for m in last if m.type != "gauge"]])
            process.terminate()
            try:
                await how_it_ended(process, self._shutdown_seconds + _CLOSE_SECONDS)
            finally:
                kill(process)
                channel.close()

    async def _scrape(self, asker: Channel) -> list[Metric]:
        async def refresh(child: Channel) -> None:
            with suppress(Hangup, TimeoutError):  # Its last metrics are used.
                fresh = await asyncio.wait_for(child.ask(child is asker), _SCRAPE_SECONDS)
                if child in self._children:
                    self._children[child] = fresh

        await asyncio.gather(*map(refresh, self._children))
        servers = gauge("api_servers", "Server processes that are serving.", len(self._children))
        return summed([*self._children.values(), self._past, [servers]])


def main() -> None:
    """What a child runs. The parent first sends what to serve, and then only asks for metrics."""
    end = join_parent()
    with asyncio.Runner(loop_factory=uvicorn_server.loop_factory()) as runner:
        sys.exit(runner.run(_serve_as_child(end)))


async def _serve_as_child(end: socket.socket) -> int:
    channel, loop = await Channel.over(end), asyncio.get_running_loop()
    first_message: asyncio.Future[bytes] = loop.create_future()
    failure: asyncio.Future[str | None] = loop.create_future()

    async def answer(question: bytes | bool) -> object:
        if isinstance(question, bool):
            return server.metrics.own(is_scraped=question)
        first_message.set_result(question)
        return await failure

    listening = asyncio.create_task(channel.listen(answer))
    try:
        parts, descriptor = pickle.loads(await first_message)
        server = uvicorn_server.Server(model_of(parts), parts.http)
        server.metrics.of_all = lambda: channel.ask(None)
        with socket.socket(fileno=descriptor) as listener:
            listener.set_inheritable(False)
            await server.run_on(listener, lambda: failure.set_result(None))
    except TokenlaneError as error:
        failure.set_result(str(error))
        await listening  # The parent reports it, and ends this process.
        return 1
    return 0
