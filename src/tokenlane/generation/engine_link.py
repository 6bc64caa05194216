"""The engine of a server, which may start later than it, and the time that it has for its work."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from tokenlane.engines.engine import BaseEngine
from tokenlane.errors import DeadlinePassed, EngineError, TokenlaneError, Unavailable
from tokenlane.tokenizer.tokenizer import Tokenizer

RETRY_SECONDS = 1.0
PROBE_SECONDS = 5.0
_log = logging.getLogger("tokenlane")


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

    def reopen(self) -> None:
        self._shutdown = math.inf

    def _error(self, timeout: asyncio.Timeout) -> TokenlaneError:
        if timeout.when() == self._shutdown:
            return Unavailable(
                "The server shut down before the reply's end. Try again, or raise its "
                "--shutdown-timeout."
            )
        return DeadlinePassed(
            f"The reply took over {self.seconds:g} seconds. Lower max_tokens, or raise the "
            "server's --request-timeout."
        )


class EngineLink:
    """`on_context` is told the engine's context length, each time that it is learned."""

    def __init__(
        self,
        make_engine: Callable[[], BaseEngine],
        tokenizer: Tokenizer | None,
        on_context: Callable[[int | None], None],
    ) -> None:
        self.engine = make_engine()
        self._make_engine = make_engine
        self._is_closed = False
        self._tokenizer = tokenizer
        self._on_context = on_context
        # Why the engine has not started. It is None once it has.
        self._obstacle: str | None = "It is starting."
        self._starting: asyncio.Task[None] | None = None
        self._probing: asyncio.Task[str | None] | None = None

    async def start(self) -> None:
        if self._is_closed:  # A program has entered its model again.
            self.engine = self._make_engine()
            self._is_closed = False
        self._on_context(await self.engine.start(self._tokenizer))
        self._obstacle = None

    def start_when_it_can(self) -> None:
        self._starting = asyncio.create_task(self._keep_trying())

    async def close(self) -> None:
        self._obstacle = "It has been closed."
        for task in filter(None, [self._starting, self._probing]):
            task.cancel()
            await asyncio.wait([task])
        self._starting = self._probing = None
        self._is_closed = True
        await self.engine.close()

    def started(self) -> BaseEngine:
        if self._obstacle is not None:
            raise Unavailable(f"The engine is not ready. {self._obstacle}")
        return self.engine

    async def probe(self) -> None:
        """Raise unless the engine can generate now. That also brings what we know up to date."""
        self.started()
        # Requests that come together share one probe.
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._find_obstacle())
        if obstacle := await asyncio.shield(self._probing):
            raise Unavailable(obstacle)

    async def _find_obstacle(self) -> str | None:
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                if context := await self.engine.probe():
                    self._on_context(context)
        except TimeoutError:
            return f"The engine did not answer in {PROBE_SECONDS:g} seconds."
        except EngineError as error:
            return f"The engine is not ready. {error}"
        return None

    async def _keep_trying(self) -> None:
        while True:
            try:
                return await self.start()
            except Exception as error:
                if str(error) != self._obstacle:
                    _log.warning("Waiting for the engine: %r", str(error))
                self._obstacle = str(error)
            await asyncio.sleep(RETRY_SECONDS)
