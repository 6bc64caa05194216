"""A completion: the engine's ids, read as they come, for each choice of a request.

Each choice has a task, so its deadline holds even while nobody reads. However the generator
ends, its `finally` cancels those tasks, and with them the engine's work.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple, Protocol

from tokenlane.engines.engine import Engine, Sampling, Step
from tokenlane.errors import EngineError, InvalidInput, PoolError, TokenlaneError
from tokenlane.prompt import Prompt
from tokenlane.reply.stream import Reason
from tokenlane.service.service import Counts, Service

MAX_GENERATIONS = 4096
# When so many updates wait for a slow reader, the engine is no longer read.
MAX_WAITING_UPDATES = 64
_log = logging.getLogger("tokenlane")


class DeadlinePassed(EngineError):
    """A completion took longer than the operator allows."""


class Reader(Protocol):
    """A `ReplyStream`, a `Detokenizer` or an `IdReader`."""

    finish_reason: str | None
    stop_reason: str | int | None

    @property
    def token_count(self) -> int: ...

    def push(self, ids: list[int]) -> Any: ...
    def finish(self, reason: Reason) -> Any: ...
    def token_bytes(self, token_id: int) -> bytes: ...


class Job(NamedTuple):
    """One choice."""

    prompt: Prompt
    sampling: Sampling
    reader: Reader


class Update(NamedTuple):
    choice: int
    # Text, or a list of chat deltas.
    output: Any
    ids: list[int]
    # For each id, (bytes, logprob) of itself and then of the best.
    scores: Sequence[Sequence[tuple[bytes, float]]] = ()
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    error: TokenlaneError | None = None


def engine_of(service: Service) -> Engine:
    if service.engine is None:
        raise InvalidInput(
            "This server has no engine, so it cannot generate. Start it with --engine local, or "
            "with --engine vllm or --engine llama.cpp and --engine-url."
        )
    return service.engine


async def complete(service: Service, jobs: Sequence[Job]) -> AsyncGenerator[list[Update], None]:
    """All the updates that are ready, again and again. Exactly one ends each choice."""
    engine, counts, seconds = engine_of(service), service.counts, service.settings.request_seconds
    if counts.generating + len(jobs) > MAX_GENERATIONS:
        raise PoolError(f"{counts.generating} replies are being generated. Try again later.")
    updates: asyncio.Queue[Update] = asyncio.Queue(MAX_WAITING_UPDATES)
    tasks = [
        asyncio.create_task(_Choice(index, job, counts).run(engine, updates, seconds))
        for index, job in enumerate(jobs)
    ]
    try:
        unfinished = len(jobs)
        while unfinished:
            ready = [await updates.get()]
            while not updates.empty():
                ready.append(updates.get_nowait())
            for update in ready:
                unfinished -= update.finish_reason is not None
            yield ready
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


class _Choice:
    def __init__(self, index: int, job: Job, counts: Counts) -> None:
        self._index, self._job, self._counts = index, job, counts
        # What has been read, and is waiting for room in the queue.
        self._unsent: Update | None = None

    async def run(self, engine: Engine, updates: asyncio.Queue[Update], seconds: float) -> None:
        self._counts.generating += 1
        try:
            async with asyncio.timeout(seconds) as deadline:
                await self._pump(engine, updates)
        except Exception as error:
            if not (self._unsent and self._unsent.finish_reason):
                self._fail(_explained(error, seconds if deadline.expired() else None))
        finally:
            self._counts.generating -= 1
        assert self._unsent
        await updates.put(self._unsent)

    async def _pump(self, engine: Engine, updates: asyncio.Queue[Update]) -> None:
        """Send all updates but the last, which waits until the engine has been let go."""
        async with aclosing(engine.generate(self._job.prompt, self._job.sampling)) as steps:
            async for step in steps:
                self._unsent = update = self._read(step)
                if update.finish_reason:
                    return
                await updates.put(update)
                self._unsent = None
        raise EngineError("The engine broke off before the reply's end. Check its log.")

    def _read(self, step: Step) -> Update:
        _, sampling, reader = self._job
        before, limit = reader.token_count, sampling.max_tokens
        ids, reason = step.ids, step.finish_reason
        if limit and before + len(ids) >= limit:
            is_whole = before + len(ids) == limit
            ids, reason = ids[: limit - before], (is_whole and reason) or "length"
        try:
            output = reader.push(ids)
            taken = reader.token_count - before
            scores = [self._spelled(each) for each in step.logprobs[:taken]]
        except InvalidInput as error:
            raise EngineError(f"The engine sampled what this model lacks: {error}") from None
        if reason:
            output += reader.finish(reason)
        self._counts.generated_tokens += taken
        return Update(
            self._index, output, ids[:taken], scores, reader.finish_reason, reader.stop_reason
        )

    def _spelled(self, scores: Iterable[tuple[int, float]]) -> list[tuple[bytes, float]]:
        return [(self._job.reader.token_bytes(token_id), logprob) for token_id, logprob in scores]

    def _fail(self, error: TokenlaneError) -> None:
        self._counts.engine_failures += isinstance(error, EngineError)
        held = self._job.reader.finish("error")
        last = self._unsent or Update(self._index, held[:0], [])
        self._unsent = last._replace(
            output=last.output + held, finish_reason="error", stop_reason=str(error), error=error
        )


def _explained(error: Exception, expired_after: float | None) -> TokenlaneError:
    if expired_after:
        return DeadlinePassed(
            f"The reply took over {expired_after:g} seconds. Lower max_tokens, or raise the "
            "server's --request-timeout."
        )
    if isinstance(error, TokenlaneError):
        return error
    _log.error("The engine failed.", exc_info=error)
    return EngineError(f"The engine failed: {error!r:.300}. The server's log has the details.")
