"""The engine of a server, which may start later than it, or start again."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from tokenlane.engines.engine import Engine
from tokenlane.errors import EngineError, PoolError
from tokenlane.tokenizer.tokenizer import Tokenizer

RETRY_SECONDS = 1.0
PROBE_SECONDS = 5.0
_log = logging.getLogger("tokenlane")


class EngineLink:
    """`on_context` is told the engine's context length, each time that it is learned."""

    def __init__(
        self, engine: Engine, tokenizer: Tokenizer | None, on_context: Callable[[int | None], None]
    ) -> None:
        self.engine = engine
        self._tokenizer = tokenizer
        self._on_context = on_context
        # Why the engine has not started. It is None once it has.
        self._obstacle: str | None = "It is starting."
        self._starting: asyncio.Task[None] | None = None

    @property
    def adapters(self) -> Sequence[str]:
        """The names of the engine's LoRA adapters."""
        return getattr(self.engine, "adapters", ())

    async def start(self) -> None:
        self._on_context(await self.engine.start(self._tokenizer))
        self._obstacle = None

    def start_when_it_can(self) -> None:
        self._starting = asyncio.create_task(self._keep_trying())

    async def close(self) -> None:
        if self._starting:
            self._starting.cancel()
            await asyncio.wait([self._starting])
        await self.engine.close()

    def started(self) -> Engine:
        if self._obstacle is not None:
            raise PoolError(f"The engine is not ready. {self._obstacle}")
        return self.engine

    async def probe(self) -> None:
        """Raise unless the engine can generate now. That also brings what we know up to date."""
        probe = getattr(self.started(), "probe", None)
        if probe is None:
            return
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                self._on_context(await probe())
        except TimeoutError:
            raise PoolError(f"The engine did not answer in {PROBE_SECONDS:g} seconds.") from None
        except EngineError as error:
            raise PoolError(f"The engine is not ready. {error}") from None

    async def _keep_trying(self) -> None:
        while True:
            try:
                return await self.start()
            except Exception as error:
                if str(error) != self._obstacle:
                    _log.warning("Waiting for the engine: %r", str(error))
                self._obstacle = str(error)
            await asyncio.sleep(RETRY_SECONDS)
