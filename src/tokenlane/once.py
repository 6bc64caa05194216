"""A value that is built on first use, exactly once, however many threads ask."""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Once(Generic[T]):
    """Call it for the value. A build that raises is tried again by the next call."""

    __slots__ = ("_build", "_locks", "value")

    def __init__(self, build: Callable[[], T]) -> None:
        self._build = build
        # Each process has its own lock. A child that was forked during a build would otherwise wait
        # forever for the lock that its parent held.
        self._locks: dict[int, threading.Lock] = {}
        self.value: T | None = None

    def __call__(self) -> T:
        if self.value is None:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if self.value is None:
                    self.value = self._build()
        return self.value
