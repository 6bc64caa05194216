"""Running a plan on the engine.

Each update is handed on as soon as it is read, with no queue between. So a client that reads
slowly holds the engine's stream back. However the work ends, the engine's is cancelled with it.
"""

import asyncio
import logging
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import NamedTuple

from msgspec import Struct

from tokenlane.engines.engine import BaseEngine, Sampling, Step, first_ids
from tokenlane.errors import EngineError, InvalidInput, TokenlaneError, Unavailable
from tokenlane.generation.check import JsonCheck
from tokenlane.generation.engine_link import Deadlines
from tokenlane.generation.episodes.tape import Tape
from tokenlane.generation.plan import Plan
from tokenlane.generation.wrappers import Generate, wrapped
from tokenlane.prompt import Prompt, count_ids
from tokenlane.reply.detokenizer import Reason
from tokenlane.reply.events import Event, Finish
from tokenlane.reply.text_readers import Reader

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 60.0)
_TOKENS = tuple(4**power for power in range(2, 11))
# So many ids are read at a time. Then other requests get their turn.
IDS_AT_A_TIME = 64
# The replies of one request work for so long, and then other requests get their turn.
_TURN_SECONDS = 0.002
MAX_GENERATIONS = 4096
_CUT_SHORT = ("length", "abort", "error")
_log = logging.getLogger("tokenlane")


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        # The last count is of values above every bound.
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times


@dataclass
class Counts:
    """Plain numbers that the work adds to, and that metrics read."""

    generated_tokens: int = 0
    engine_failures: int = 0
    prompt_tokens: Histogram = field(default_factory=lambda: Histogram(_TOKENS))
    seconds_to_first_token: Histogram = field(default_factory=lambda: Histogram(_SECONDS))
    seconds_between_tokens: Histogram = field(default_factory=lambda: Histogram(_SECONDS))


class Score(NamedTuple):
    token_id: int
    token: bytes
    logprob: float


# For each id, its own score and then the best.
Scores = Sequence[Sequence[Score]]


class Update(Struct):
    """What is new in one reply."""

    # The reply's place among all those of the request.
    choice: int
    events: list[Event]
    # The ids that the reader took. Those after a stop are not among them.
    ids: list[int]
    scores: Scores = ()
    # The last event, if it ends the reply.
    finish: Finish | None = None
    # Why the reply broke off, if it did.
    error: TokenlaneError | None = None
    # What the engine tells of the prompt, once.
    cached_tokens: int | None = None
    prompt_scores: Scores = ()


class ChoiceReader:
    __slots__ = ("_check", "index", "reader")

    def __init__(self, index: int, reader: Reader, check: JsonCheck | None) -> None:
        self._check = check
        self.index = index
        self.reader = reader

    def read(
        self,
        ids: list[int],
        logprobs: Sequence[Iterable[tuple[int, float]]] = (),
        reason: Reason | None = None,
    ) -> Update:
        """With a `reason`, the reply ends after these ids, unless it ends sooner."""
        reader = self.reader
        before = reader.token_count
        events = reader.read(ids)
        if reason:
            events += reader.end(reason)
        update = Update(self.index, events, ids)
        if events and type(events[-1]) is Finish:
            update.finish = events[-1]
        taken = reader.token_count - before
        if taken < len(ids):
            update.ids = ids[:taken]
        if logprobs:
            update.scores = self.spelled(logprobs[:taken])
        if self._check:
            _end_at_fault(update, self._check)
        return update

    def spelled(self, logprobs: Iterable[Iterable[tuple[int, float]]]) -> Scores:
        spell = self.reader.token_bytes
        return [
            [Score(token_id, spell(token_id), logprob) for token_id, logprob in scores]
            for scores in logprobs
        ]


def _end_at_fault(update: Update, check: JsonCheck) -> None:
    """The event that shows a fault is not sent, so no client takes its block for whole."""
    events = update.events
    is_cut = update.finish is not None and update.finish.reason in _CUT_SHORT
    for index, event in enumerate(events):
        if fault := check.fault(event, is_cut_short=is_cut and index >= len(events) - 2):
            update.error = EngineError(fault)
            update.finish = Finish("error", fault)
            events[index:] = [update.finish]
            return


def finish_as(update: Update, reason: str, stop_reason: str | int | None) -> None:
    """Give an update that ends its reply other reasons than the reader's."""
    assert update.finish
    update.finish = Finish(reason, stop_reason, update.finish.reasoning_tokens)
    update.events[-1] = update.finish


# It must have taken the update even if it is cancelled while it waits.
Deliver = Callable[[Update], Awaitable[None]]


class Turn:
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


class Generation:
    """All the replies of one plan. Making it raises what can be refused beforehand."""

    def __init__(
        self,
        engine: BaseEngine,
        plan: Plan,
        counts: Counts,
        deadlines: Deadlines,
        headers: Mapping[str, str],
    ) -> None:
        plan.check_can_generate()
        request = plan.request
        if request.sampling.prompt_logprobs is not None and not engine.scores_prompts:
            raise InvalidInput(
                "This server's engine cannot honour logprobs of the prompt. Leave them out, or "
                "change engines.",
                param="prompt_logprobs",
            )
        self._engine = engine
        self._plan = plan
        self._deadlines = deadlines
        self._replies: list[_Reply] = []
        for rendered in plan.prompts:
            prompt = rendered.prompt
            for index in range(request.n):
                reader = plan.reader(prompt, request.stops)
                generate = wrapped(engine, plan, reader) if plan.is_steered else engine.generate
                choice = ChoiceReader(len(self._replies), reader, plan.json_check())
                sampling = plan.sampling(prompt, index, headers)
                reply = _Reply(choice, generate, prompt, sampling, counts)
                if plan.turn:
                    reply.tape = plan.turn.tape(request, headers["x-request-id"], index)
                    reply.hides_scores = request.sampling.logprobs is None
                self._replies.append(reply)

    async def run(self, deliver: Deliver) -> None:
        """Exactly one update ends each reply. If one reply fails, the others go on."""
        running = len(self._deadlines)
        if running + len(self._replies) > MAX_GENERATIONS:
            raise Unavailable(f"{running} replies are being generated. Try again later.")
        if len(self._replies) == 1:
            await self._run_one(self._replies[0], deliver)
            return
        turn = Turn()
        try:
            async with asyncio.TaskGroup() as tasks:
                for reply in self._replies:
                    tasks.create_task(self._run_one(reply, deliver, turn))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _run_one(self, reply: "_Reply", deliver: Deliver, turn: Turn | None = None) -> None:
        if self._plan.turn:
            self._plan.turn.begin()
        try:
            self._engine.check_request(reply.prompt, reply.sampling)
            async with self._deadlines.watch():
                await reply.relay(deliver, turn)
        except Exception as error:
            if reply.last is None:
                reply.fail(self._explained(error))
        finally:
            # The client may send its next turn as soon as it has the last update.
            if self._plan.turn:
                self._plan.turn.end()
                reply.end_tape()
        assert reply.last
        await deliver(reply.last)

    def _explained(self, error: Exception) -> TokenlaneError:
        if not isinstance(error, TokenlaneError):
            _log.error("The engine failed.", exc_info=error)
            return EngineError(f"The engine failed: {error!r:.300}. The server's log has more.")
        if isinstance(error, EngineError):
            _log.error("A reply failed: %r", str(error))
        grammar = self._plan.constraint.grammar
        matcher = self._plan.constraint.matcher
        # An engine names a kind of grammar, where a client knows only its own field.
        if isinstance(error, InvalidInput) and grammar and matcher and error.param == matcher.kind:
            error.param = grammar.param
        return error


class _Reply:
    def __init__(
        self,
        choice: ChoiceReader,
        generate: Generate,
        prompt: Prompt,
        sampling: Sampling,
        counts: Counts,
    ) -> None:
        self._choice = choice
        self._generate = generate
        self.prompt = prompt
        self.sampling = sampling
        self._counts = counts
        # The update that ends the reply. It is delivered once the engine has been let go.
        self.last: Update | None = None
        # An episode takes the reply down, with logprobs that the client may not have asked for.
        self.tape: Tape | None = None
        self.hides_scores = False

    async def relay(self, deliver: Deliver, turn: Turn | None) -> None:
        """Deliver all updates but the last."""
        sampling = self.sampling
        if sampling.max_tokens == 0:
            if sampling.prompt_logprobs is None:
                self.last = self._choice.read([], reason="length")
                return
            # An engine scores a prompt only on its way to a token, which `_read` then leaves out.
            sampling = replace(sampling, max_tokens=1)
        waits = self._counts.seconds_to_first_token
        since = perf_counter()
        async with aclosing(self._generate(self.prompt, sampling)) as steps:
            async for step in steps:
                if count := len(step.ids):
                    now = perf_counter()
                    is_first = waits is self._counts.seconds_to_first_token
                    shares = 1 if is_first else count
                    waits.observe((now - since) / shares, shares)
                    waits = self._counts.seconds_between_tokens
                    since = now
                for portion in _in_portions(step) if count > IDS_AT_A_TIME else (step,):
                    if turn and turn.is_over():
                        await turn.wait_for_next()
                    update = self._read(portion)
                    if update.finish:
                        self.last = update
                        return
                    await deliver(update)
                    # An engine whose steps are all ready never waits, and would starve others.
                    if self._choice.reader.token_count % IDS_AT_A_TIME < len(portion.ids):
                        await asyncio.sleep(0)
        raise EngineError("The engine broke off before the reply's end. Check its log.")

    def fail(self, error: TokenlaneError) -> None:
        self._counts.engine_failures += isinstance(error, EngineError)
        self.last = self._choice.read([], reason="error")
        self.last.error = error
        finish_as(self.last, "error", str(error))

    def end_tape(self) -> None:
        """A reply whose client has left is recorded as far as it came."""
        assert self.tape
        last = self.last or self._choice.read([], reason="abort")
        self.tape.end(last.events)

    def _read(self, step: Step) -> Update:
        ids = step.ids
        reason: Reason | None = step.finish_reason
        limit = self.sampling.max_tokens
        if limit is not None and len(ids) >= (room := limit - self._choice.reader.token_count):
            if len(ids) > room or not reason:
                reason = "length"
            ids = ids[:room]
        try:
            update = self._choice.read(ids, () if self.hides_scores else step.logprobs, reason)
            if step.prompt_logprobs is not None:
                first = [(self.prompt.ids[0], 0.0)]
                update.prompt_scores = self._choice.spelled([first, *step.prompt_logprobs])
        except InvalidInput as error:
            raise EngineError(f"The engine sampled what this model lacks: {error}") from None
        if step.cached_tokens is not None:
            update.cached_tokens = min(step.cached_tokens, count_ids(self.prompt))
        self._counts.generated_tokens += len(update.ids)
        if self.tape:
            # The events of the last update are added when the tape ends.
            self.tape.add(step, update.ids, [] if update.finish else update.events)
        if update.error:
            _log.error("A reply did not fit its schema.")
            self._counts.engine_failures += 1
        return update


def _in_portions(step: Step) -> Iterator[Step]:
    """A long step as several. The first tells of the prompt, and the last has the reason."""
    yield first_ids(step, IDS_AT_A_TIME)
    for start in range(IDS_AT_A_TIME, len(step.ids), IDS_AT_A_TIME):
        end = start + IDS_AT_A_TIME
        reason = step.finish_reason if end >= len(step.ids) else None
        supplied = max(step.supplied - start, 0)
        yield Step(step.ids[start:end], step.logprobs[start:end], reason, supplied=supplied)
