"""Runs jobs on one shared state, inline or on threads."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tokenlane.errors import PoolError

T = TypeVar("T")


class Scheduler:
    def __init__(self, state: object, size: int, max_queue: int) -> None:
        self._state, self._max_queue = state, max_queue
        self._threads = ThreadPoolExecutor(size, "tokenlane") if size else None
        self._closed = False
        # Jobs that are running or waiting.
        self.pending = 0

    async def run(self, job: Callable[..., T], args: tuple[Any, ...], *, small: bool) -> T:
        """`job(state, *args)`. A small job runs at once: a thread would cost more than it does."""
        if self._closed:
            raise PoolError("The pool is closed. Use it inside its `async with` block.")
        if small or self._threads is None:
            return job(self._state, *args)
        if self.pending >= self._max_queue:
            raise PoolError(f"The pool's queue is full ({self._max_queue} calls). Try again later.")
        self.pending += 1
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, job, self._state, *args)
        finally:
            self.pending -= 1

    async def close(self) -> None:
        self._closed = True
        if self._threads:
            await asyncio.to_thread(self._threads.shutdown)
