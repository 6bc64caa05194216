"""Several server processes on one port, whose parent replaces them and sums their metrics."""

import asyncio
import logging
import pickle
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import NamedTuple

from prometheus_client.core import Metric

from tokenlane.chat.renderer import Renderer
from tokenlane.errors import TokenlaneError
from tokenlane.generation.model import ServedModel
from tokenlane.generation.settings import Settings
from tokenlane.pool.children import Channel, Hangup, how_it_ended, join_parent, kill, spawn
from tokenlane.pool.pool import TokenizerPool, one_cluster_for_copies
from tokenlane.server import run
from tokenlane.server.metrics import gauge, summed
from tokenlane.server.settings import HttpSettings

# Pools and engines have shorter deadlines of their own, which name the cause.
_START_SECONDS = 900
_SCRAPE_SECONDS = 5
_PAUSE_SECONDS = 1
# After its requests have ended, a process has this long to close its pool and its engine.
_CLOSE_SECONDS = 30
_log = logging.getLogger("tokenlane")


class Setup(NamedTuple):
    """All that a server needs. It pickles whole, so no process reads the model's files again."""

    renderer: Renderer | None
    pool: TokenizerPool | None
    settings: Settings
    http: HttpSettings

    def model(self) -> ServedModel:
        return ServedModel(self.renderer, self.pool, self.settings)


def serve(setup: Setup, count: int, announce: Callable[[str], None]) -> None:
    """As `run.serve`, in `count` processes."""
    if count == 1:
        run.serve(setup.model(), setup.http, announce)
        return

    async def supervise(listener: socket.socket) -> None:
        async with one_cluster_for_copies(setup.pool) if setup.pool else nullcontext():
            await _Supervisor(setup, listener).run(count, announce)

    with run.bind(setup.http) as listener:
        asyncio.run(supervise(listener))


class _Supervisor:
    def __init__(self, setup: Setup, listener: socket.socket) -> None:
        self._listener = listener
        self._url = run.url_of(setup.http, listener)
        self._shutdown_seconds = setup.http.shutdown_seconds
        self._orders = pickle.dumps((setup, listener.fileno()))
        # Those that serve, with the metrics that each last gave.
        self._members: dict[Channel, list[Metric]] = {}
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
        tasks = [asyncio.create_task(self._keep(on_ready, count)) for _ in range(count)]
        waiting = asyncio.create_task(stopped.wait())
        done, _ = await asyncio.wait([waiting, *tasks], return_when=asyncio.FIRST_COMPLETED)
        self._listener.close()
        for task in (waiting, *tasks):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if waiting not in done:
            done.pop().result()

    async def _keep(self, on_ready: Callable[[], None], count: int) -> None:
        """Keeps one process running. A failure to start is fatal, unless others are serving."""
        while True:
            try:
                _log.warning("A server process %s, and is replaced.", await self._one(on_ready))
            except TokenlaneError as error:
                if self._started < count or not self._members:
                    raise
                _log.warning("%s", error)
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _one(self, on_ready: Callable[[], None]) -> str:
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
                failure = await asyncio.wait_for(channel.ask(self._orders), _START_SECONDS)
            except (Hangup, TimeoutError):
                failure = f"A server process {await how_it_ended(process)} while it started."
            if failure:
                raise TokenlaneError(failure)
            self._members[channel] = []
            on_ready()
            await asyncio.shield(listening)
            return await how_it_ended(process)
        finally:
            last = self._members.pop(channel, [])
            self._past = summed([self._past, [m for m in last if m.type != "gauge"]])
            process.terminate()
            try:
                await how_it_ended(process, self._shutdown_seconds + _CLOSE_SECONDS)
            finally:
                kill(process)
                channel.close()

    async def _scrape(self, asker: Channel) -> list[Metric]:
        async def refresh(member: Channel) -> None:
            with suppress(Hangup, TimeoutError):  # Its last metrics stand in.
                fresh = await asyncio.wait_for(member.ask(member is asker), _SCRAPE_SECONDS)
                if member in self._members:
                    self._members[member] = fresh

        await asyncio.gather(*map(refresh, self._members))
        servers = gauge("api_servers", "Server processes that are serving.", len(self._members))
        return summed([*self._members.values(), self._past, [servers]])


def main() -> None:
    """A member. Its parent's first question is the orders, and all later ones ask for metrics."""
    end = join_parent()
    with asyncio.Runner(loop_factory=run.loop_factory()) as runner:
        sys.exit(runner.run(_member(end)))


async def _member(end: socket.socket) -> int:
    channel, loop = await Channel.over(end), asyncio.get_running_loop()
    orders: asyncio.Future[bytes] = loop.create_future()
    failure: asyncio.Future[str | None] = loop.create_future()

    async def answer(question: bytes | bool) -> object:
        if isinstance(question, bool):
            return server.metrics.own(is_scraped=question)
        orders.set_result(question)
        return await failure

    listening = asyncio.create_task(channel.listen(answer))
    try:
        setup, descriptor = pickle.loads(await orders)
        server = run.Server(setup.model(), setup.http)
        server.metrics.of_all = lambda: channel.ask(None)
        with socket.socket(fileno=descriptor) as listener:
            listener.set_inheritable(False)
            await server.run_on(listener, lambda: failure.set_result(None))
    except TokenlaneError as error:
        failure.set_result(str(error))
        await listening  # The parent reports it, and ends this process.
        return 1
    return 0
