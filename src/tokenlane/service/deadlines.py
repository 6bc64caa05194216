"""The time that the engine has for its work."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tokenlane.errors import EngineError, PoolError, TokenlaneError


class DeadlinePassed(EngineError):
    """A reply took longer than the operator allows."""


class Deadlines:
    """One for each piece of work that is under way. Its length is their number."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._running: set[asyncio.Timeout] = set()
        # When the server stops, by the event loop's clock.
        self._shutdown = math.inf

    def __len__(self) -> int:
        return len(self._running)

    @asynccontextmanager
    async def watch(self) -> AsyncIterator[None]:
        """Cancel the block when its time is up, and raise an error that says why."""
        when = min(asyncio.get_running_loop().time() + self.seconds, self._shutdown)
        timeout = asyncio.timeout_at(when)
        self._running.add(timeout)
        try:
            async with timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise self._error(timeout) from None
        finally:
            self._running.discard(timeout)

    def shut_down_in(self, seconds: float) -> None:
        """Bring all deadlines forward, so that each client gets an error before the server ends."""
        self._shutdown = asyncio.get_running_loop().time() + seconds
        for timeout in self._running:
            if not timeout.expired() and (timeout.when() or 0) > self._shutdown:
                timeout.reschedule(self._shutdown)

    def _error(self, timeout: asyncio.Timeout) -> TokenlaneError:
        if timeout.when() == self._shutdown:
            return PoolError(
                "The server shut down before the reply's end. Try again, or raise its "
                "--shutdown-timeout."
            )
        return DeadlinePassed(
            f"The reply took over {self.seconds:g} seconds. Lower max_tokens, or raise the "
            "server's --request-timeout."
        )
