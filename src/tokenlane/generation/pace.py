"""When an engine's steps may go on: as they come, unless somebody else has to catch up.

That is a client that reads slowly, or any other request while this one has much to do at once.
"""

import asyncio
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from time import perf_counter

from tokenlane.engines.engine import BaseEngine, Pause, Sampling, Sink, Step, first_ids
from tokenlane.generation.updates import Receiver
from tokenlane.prompt import Prompt

# A longer step is read in portions of so many ids.
IDS_AT_A_TIME = 64
# A request works for so long, and then other requests get their turn.
_TURN_SECONDS = 0.002


class Pace:
    """The first link in the chain of each of one request's replies, which share its time."""

    def __init__(self, engine: BaseEngine, receiver: Receiver, shows_scores: bool) -> None:
        self._engine = engine
        self._receiver = receiver
        # A score goes with its id's text, and the ids of one step may be in several blocks.
        self._portion_size = 1 if shows_scores else IDS_AT_A_TIME
        # When the request's turn ends, once it has begun to work in this pass of the event loop.
        self._turn_ends: float | None = None
        self._queue = asyncio.Lock()

    async def generate(self, prompt: Prompt, sampling: Sampling, sink: Sink) -> None:
        receiver = self._receiver
        size = self._portion_size
        # A bad word's step is dropped whole, if the engine cannot go on from inside one.
        if sampling.bad_words and self._engine.whole_steps:
            size = sys.maxsize

        def take(step: Step) -> Pause | None:
            if len(step.ids) > size:
                return partial(self._take_by_turns, _portions(step, size), sink)
            if self._is_turn_over():
                return partial(self._take_by_turns, [step], sink)
            sink.take(step)
            return receiver.catch_up if receiver.is_behind else None

        # A reply that is resumed may have ids from before, which should not wait for the engine.
        if receiver.is_behind:
            await receiver.catch_up()
        await self._engine.push_steps(prompt, sampling, Sink(take, sink.take_id))

    async def _take_by_turns(self, steps: Iterable[Step], sink: Sink) -> None:
        for step in steps:
            async with self._queue:
                while self._is_turn_over():
                    await asyncio.sleep(0)
            sink.take(step)
            if self._receiver.is_behind:
                await self._receiver.catch_up()

    def _is_turn_over(self) -> bool:
        if self._turn_ends is not None:
            return perf_counter() > self._turn_ends
        self._turn_ends = perf_counter() + _TURN_SECONDS
        asyncio.get_running_loop().call_soon(self._end_turn)
        return False

    def _end_turn(self) -> None:
        self._turn_ends = None


def _portions(step: Step, size: int) -> Iterator[Step]:
    """A long step as several. The first tells of the prompt, and the last has the reason."""
    yield first_ids(step, size)
    for start in range(size, len(step.ids), size):
        end = start + size
        reason = step.finish_reason if end >= len(step.ids) else None
        supplied = max(step.supplied - start, 0)
        yield Step(step.ids[start:end], step.logprobs[start:end], reason, supplied=supplied)
