"""Workers that are threads, and share their parent's state."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from tokenlane.pool.worker import Outcome, Worker, WorkerLost, attempt

T = TypeVar("T")

# A thread cannot be killed, so one that hangs is left behind. Past this many, none is replaced.
MAX_ABANDONED = 32
# A function to call, and the future for its result.
_Task = tuple[Callable[[], object], asyncio.Future[Any]]
# A job, and the arguments that follow the state.
_Call = tuple[Callable[..., object], tuple[object, ...]]


class Threads:
    """Daemon threads: an executor's would keep the program from exiting when one of them hangs."""

    def __init__(self, count: int) -> None:
        self._inbox: SimpleQueue[_Task | None] = SimpleQueue()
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

    def submit(self, function: Callable[[], T]) -> asyncio.Future[T]:
        """`function` must not raise."""
        future = asyncio.get_running_loop().create_future()
        self._inbox.put((function, future))
        return future

    def stop(self) -> list[threading.Thread]:
        """Ends the idle threads, and returns the busy ones, which end when their work does."""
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

    def _run(self, function: Callable[[], object], future: asyncio.Future[Any]) -> None:
        thread = threading.current_thread()
        self._busy.add(thread)
        result = function()
        self._busy.remove(thread)
        with suppress(RuntimeError):  # The loop has closed, so nobody waits.
            future.get_loop().call_soon_threadsafe(_settle, future, result)


def _settle(future: asyncio.Future[T], result: T) -> None:
    if not future.done():
        future.set_result(result)


class ThreadWorker(Worker):
    """A thread for small jobs and one for large. A pool's workers share `abandoned`."""

    def __init__(self, state: object, abandoned: list[threading.Thread]) -> None:
        super().__init__()
        self._state = state
        self._abandoned = abandoned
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

    async def call(self, batch: list[_Call]) -> list[Outcome]:
        if not batch:
            return []
        return await self._threads.submit(
            lambda: [attempt(job, self._state, *args) for job, args in batch]
        )

    def stop(self) -> None:
        self._abandoned += self._threads.stop()
