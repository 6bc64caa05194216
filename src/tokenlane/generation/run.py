"""Running a plan on the engine.

Each step goes down one chain of plain calls: `Pace`, any wrappers, the reply's reader, and the
receiver. A remote engine makes those calls from its socket's callback, so a reply's task wakes
only at the start, at the end and for a pause. There is no queue, so a client that reads slowly
holds the engine's stream back. However the work ends, the engine's is cancelled with it.
"""

import asyncio
import logging
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from time import perf_counter

from tokenlane.engines.engine import BaseEngine, Generate, Sampling, Sink, Step
from tokenlane.errors import EngineError, InvalidInput, TokenlaneError, Unavailable
from tokenlane.generation.counts import Counts
from tokenlane.generation.engine_link import Deadlines
from tokenlane.generation.episodes.tape import Tape
from tokenlane.generation.pace import Pace
from tokenlane.generation.plan import Plan
from tokenlane.generation.updates import ChoiceReader, Receiver, TakeText, Update, finish_as
from tokenlane.generation.wrappers import wrapped
from tokenlane.prompt import Prompt, count_ids
from tokenlane.reply.detokenizer import Reason
from tokenlane.reply.events import Delta

MAX_GENERATIONS = 4096
# After so many ids on the shortcut, one passes `Pace`, which looks at the clock and at the client.
_PLAIN_IDS_IN_A_ROW = 256
_log = logging.getLogger("tokenlane")


class Generation:
    """All the replies of one plan. Making it raises what can be refused beforehand."""

    def __init__(
        self,
        engine: BaseEngine,
        plan: Plan,
        counts: Counts,
        deadlines: Deadlines,
        headers: Mapping[str, str],
        receiver: Receiver,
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
        self._receiver = receiver
        self._replies: list[_Reply] = []
        paced = Pace(engine, receiver, request.sampling.logprobs is not None).generate
        for rendered in plan.prompts:
            prompt = rendered.prompt
            for index in range(request.n):
                reader = plan.reader(prompt, request.stops)
                generate = wrapped(paced, engine, plan, reader) if plan.is_steered else paced
                choice = ChoiceReader(len(self._replies), reader, plan.json_check())
                sampling = plan.sampling(prompt, index, headers, receiver.is_streaming)
                reply = _Reply(choice, generate, prompt, sampling, counts, receiver)
                if plan.turn:
                    reply.tape = plan.turn.tape(request, headers["x-request-id"], index)
                    reply.hides_scores = request.sampling.logprobs is None
                self._replies.append(reply)
        # Several replies take no shortcut, so that each sees when their shared turn is over.
        first = self._replies[0]
        first.has_shortcut = len(self._replies) == 1 and first.sampling.logprobs is None

    async def run(self) -> None:
        """Exactly one update ends each reply. If one reply fails, the others go on."""
        running = len(self._deadlines)
        if running + len(self._replies) > MAX_GENERATIONS:
            raise Unavailable(f"{running} replies are being generated. Try again later.")
        if len(self._replies) == 1:
            await self._run_one(self._replies[0])
            return
        try:
            async with asyncio.TaskGroup() as tasks:
                for reply in self._replies:
                    tasks.create_task(self._run_one(reply))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _run_one(self, reply: "_Reply") -> None:
        if self._plan.turn:
            self._plan.turn.begin()
        try:
            self._engine.check_request(reply.prompt, reply.sampling)
            async with self._deadlines.watch():
                await reply.relay()
        except Exception as error:
            if reply.last is None:
                reply.fail(self._explained(error))
        finally:
            # The client may send its next turn as soon as it has the last update.
            if self._plan.turn:
                self._plan.turn.end()
                reply.end_tape()
        assert reply.last
        self._receiver.take(reply.last)
        if self._receiver.is_behind:
            await self._receiver.catch_up()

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


class _Ended(Exception):
    """The reply's reader wants no more steps."""


class _Reply:
    def __init__(
        self,
        choice: ChoiceReader,
        generate: Generate,
        prompt: Prompt,
        sampling: Sampling,
        counts: Counts,
        receiver: Receiver,
    ) -> None:
        self._choice = choice
        self._generate = generate
        self.prompt = prompt
        self.sampling = sampling
        self._counts = counts
        self._receiver = receiver
        # When the reply began, and then when its latest ids came.
        self._since = 0.0
        # The shortcut of `_take_id`, and how many more ids may take it before the next full step.
        self._take_text: TakeText | None = None
        self._plain_ids_left = 0
        self._take_plain = choice.reader.take_plain
        # The update that ends the reply. It is delivered once the engine has been let go.
        self.last: Update | None = None
        # An episode takes the reply down, with logprobs that the client may not have asked for.
        self.tape: Tape | None = None
        self.hides_scores = False
        self.has_shortcut = False

    async def relay(self) -> None:
        """Deliver all updates but the last."""
        sampling = self.sampling
        if sampling.max_tokens == 0:
            if sampling.prompt_logprobs is None:
                self.last = self._choice.read([], reason="length")
                return
            # An engine scores a prompt only on its way to a token, which `_take` then leaves out.
            sampling = replace(sampling, max_tokens=1)
        self._since = perf_counter()
        with suppress(_Ended):
            await self._generate(self.prompt, sampling, Sink(self._take, self._take_id))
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

    def _take(self, step: Step) -> None:
        ids = step.ids
        counts = self._counts
        taken = self._choice.reader.token_count
        if ids:
            now = perf_counter()
            if taken:
                counts.seconds_between_tokens.observe((now - self._since) / len(ids), len(ids))
            else:
                counts.seconds_to_first_token.observe(now - self._since)
            self._since = now
        reason: Reason | None = step.finish_reason
        limit = self.sampling.max_tokens
        if limit is not None and len(ids) >= (room := limit - taken):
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
        counts.generated_tokens += len(update.ids)
        if self.tape:
            # The events of the last update are added when the tape ends.
            self.tape.add(step, update.ids, [] if update.finish else update.events)
        if update.error:
            _log.error("A reply did not fit its schema.")
            counts.engine_failures += 1
        if update.finish:
            self.last = update
            raise _Ended
        self._receiver.take(update)
        self._choose_shortcut(update)

    def _take_id(self, token_id: int) -> bool:
        """The shortcut for most ids, which only add their text to a stream's open block."""
        if not (self._plain_ids_left and self._take_text and (text := self._take_plain(token_id))):
            return False
        self._plain_ids_left -= 1
        now = perf_counter()
        self._counts.seconds_between_tokens.observe(now - self._since)
        self._counts.generated_tokens += 1
        self._since = now
        self._take_text(text)
        return True

    def _choose_shortcut(self, update: Update) -> None:
        last = update.events[-1] if update.events else None
        take_text = None
        if type(last) is Delta and self.has_shortcut:
            take_text = self._receiver.text_taker(last.block)
            take_text = take_text and self._choice.checking(last.block, take_text)
        self._take_text = take_text
        # The id that reaches the limit ends the reply, so it needs a full step.
        limit = self.sampling.max_tokens or sys.maxsize
        self._plain_ids_left = min(_PLAIN_IDS_IN_A_ROW, limit - self._choice.reader.token_count - 1)
