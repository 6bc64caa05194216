"""Workers that are threads, and share their parent's state."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from tokenlane.pool.worker import Worker, WorkerLost, attempt

# A thread cannot be killed, so one that hangs is left behind. Past this many, none is replaced.
MAX_ABANDONED = 32


class Threads:
    """Daemon threads: an executor's would keep the program from exiting when one of them hangs."""

    def __init__(self, count: int) -> None:
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._busy: set[threading.Thread] = set()
        self._threads: list[threading.Thread] = []
        try:
            for _ in range(count):
                thread = threading.Thread(target=self._work, name="tokenlane", daemon=True)
                thread.start()
                self._threads.append(thread)
        except RuntimeError:
            self.stop()
            raise

    def submit(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        """`function` must not raise."""
        future = asyncio.get_running_loop().create_future()
        self._inbox.put((function, future))
        return future

    def stop(self) -> list[threading.Thread]:
        """The threads that are still at work. They end when that does."""
        for _ in self._threads:
            self._inbox.put(None)
        for thread in self._threads:
            while thread.is_alive() and thread not in self._busy:
                thread.join(0.01)
        return [thread for thread in self._threads if thread.is_alive()]

    def _work(self) -> None:
        while item := self._inbox.get():
            self._run(*item)
            del item  # An idle thread must not keep a huge input alive.

    def _run(self, function: Callable[[], Any], future: asyncio.Future[Any]) -> None:
        self._busy.add(me := threading.current_thread())
        result = function()
        self._busy.remove(me)
        with suppress(RuntimeError):  # The loop has closed, so nobody waits.
            future.get_loop().call_soon_threadsafe(_settle, future, result)


def _settle(future: asyncio.Future[Any], result: Any) -> None:
    if not future.done():
        future.set_result(result)


class ThreadWorker(Worker):
    """A thread for small jobs and one for large. A pool's workers share `abandoned`."""

    def __init__(self, state: object, abandoned: list[threading.Thread]) -> None:
        super().__init__()
        self._state, self._abandoned = state, abandoned
        self._threads = Threads(0)

    async def start(self) -> None:
        self._abandoned[:] = [thread for thread in self._abandoned if thread.is_alive()]
        if len(self._abandoned) >= MAX_ABANDONED:
            raise WorkerLost(
                f"is not replaced, because {MAX_ABANDONED} threads hang already. Use "
                'kind="process", whose workers can be killed.'
            )
        try:
            self._threads = Threads(2)
        except RuntimeError as error:
            raise WorkerLost(f"cannot start ({error}). Use a smaller size.") from error

    async def call(self, batch: list[Any]) -> list[Any]:
        if not batch:
            return []
        outcomes: list[Any] = await self._threads.submit(
            lambda: [attempt(job, self._state, *args) for job, args in batch]
        )
        return outcomes

    def stop(self) -> None:
        self._abandoned += self._threads.stop()
