"""When an engine's steps may go on: as they come, unless somebody else has to catch up.

That is a client that reads slowly, or any other request while this one has much to do at once.
"""

import asyncio
from collections.abc import Iterable, Iterator
from functools import partial
from time import perf_counter

from tokenlane.engines.engine import BaseEngine, Pause, Sampling, Step, Take, first_ids
from tokenlane.generation.updates import Receiver
from tokenlane.prompt import Prompt

# So many ids are read at a time. Then other requests get their turn.
IDS_AT_A_TIME = 64
# The replies of one request work for so long, and then other requests get their turn.
_TURN_SECONDS = 0.002


class Pace:
    """The first link in the chain of each of one request's replies."""

    def __init__(self, engine: BaseEngine, receiver: Receiver, reply_count: int) -> None:
        self._engine = engine
        self._receiver = receiver
        self._turn = _Turn() if reply_count > 1 else None

    async def generate(self, prompt: Prompt, sampling: Sampling, take: Take) -> None:
        receiver = self._receiver
        turn = self._turn
        # A bad word's step is dropped whole, if the engine cannot go on from inside one.
        keeps_steps = bool(sampling.bad_words) and self._engine.whole_steps
        ids_in_a_row = 0

        def push(step: Step) -> Pause | None:
            nonlocal ids_in_a_row
            ids_in_a_row += len(step.ids) or 1
            if ids_in_a_row > IDS_AT_A_TIME or (turn and turn.is_over()):
                ids_in_a_row = 0
                return partial(self._by_turns, [step] if keeps_steps else _portions(step), take)
            take(step)
            return receiver.catch_up if receiver.is_behind else None

        # A reply that is resumed may have ids from before, which should not wait for the engine.
        if receiver.is_behind:
            await receiver.catch_up()
        await self._engine.push_steps(prompt, sampling, push)

    async def _by_turns(self, steps: Iterable[Step], take: Take) -> None:
        for step in steps:
            # An engine whose steps are all ready never waits, and would starve others.
            await asyncio.sleep(0)
            if self._turn and self._turn.is_over():
                await self._turn.wait_for_next()
            take(step)
            if self._receiver.is_behind:
                await self._receiver.catch_up()


class _Turn:
    """The time that a request's replies share in each pass of the event loop."""

    def __init__(self) -> None:
        self._ends: float | None = None
        self._queue = asyncio.Lock()

    def is_over(self) -> bool:
        if self._ends is None:
            self._ends = perf_counter() + _TURN_SECONDS
            asyncio.get_running_loop().call_soon(self._begin_anew)
        return perf_counter() > self._ends

    async def wait_for_next(self) -> None:
        async with self._queue:
            while self.is_over():
                await asyncio.sleep(0)

    def _begin_anew(self) -> None:
        self._ends = None


def _portions(step: Step) -> Iterator[Step]:
    """A long step as several. The first tells of the prompt, and the last has the reason."""
    yield first_ids(step, IDS_AT_A_TIME) if len(step.ids) > IDS_AT_A_TIME else step
    for start in range(IDS_AT_A_TIME, len(step.ids), IDS_AT_A_TIME):
        end = start + IDS_AT_A_TIME
        reason = step.finish_reason if end >= len(step.ids) else None
        supplied = max(step.supplied - start, 0)
        yield Step(step.ids[start:end], step.logprobs[start:end], reason, supplied=supplied)
