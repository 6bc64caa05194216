"""What the scheduler asks of a worker, whichever kind it is."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from tokenlane.errors import PoolError

# A worker runs one batch of small jobs, one large job and one heartbeat at the same time.
LANES = 3


class WorkerLost(Exception):
    """A worker died, hangs or cannot start. The text completes "The worker ..."."""


class Worker(ABC):
    """It is started once and stopped once. A replacement is a new object."""

    def __init__(self) -> None:
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        # The latest counts of its own segment cache. A thread has none, as it shares the pool's.
        self.counts: dict[str, int] = {}

    @abstractmethod
    async def start(self) -> None:
        """Raises `WorkerLost` with the cause."""

    @abstractmethod
    async def call(self, batch: list[Any]) -> list[Any]:
        """An outcome for each job, or `WorkerLost`. An empty batch is a heartbeat."""

    @abstractmethod
    def stop(self) -> None:
        """It does not await, so no cancellation can leave it half done."""

    def lose(self, reason: str) -> None:
        if not self.lost.done():
            self.lost.set_result(reason)

    async def why_late(self) -> str:
        """A sentence to follow the news that `start` passed its deadline."""
        return "If the machine is only slow, raise start_timeout."


class Outcome(NamedTuple):
    value: Any
    error: Exception | None = None

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


def attempt(job: Callable[..., object], *args: object) -> Outcome:
    try:
        return Outcome(job(*args))
    except Exception as error:
        return Outcome(None, error)
    except BaseException as error:  # A Rust panic must not end the thread, or the caller's loop.
        return Outcome(None, PoolError(f"The call broke off with {describe(error)}."))


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".rstrip(".: ")
