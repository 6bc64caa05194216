"""What tokenlane supplies around any engine's steps, by stopping a reply and resuming it.

Each wrapper makes one `Generate` of another. It sees each step before it passes that on, and stops
the engine by raising an exception of its own. A resumed reply's prompt is the first one plus the
ids so far, which the engine has in its cache. Nothing runs after a reply's last step, since the
reader raises at that.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tokenlane.engines.engine import (
    BaseEngine,
    Generate,
    Sampling,
    Sink,
    Step,
    banning,
    first_ids,
    later_ids,
)
from tokenlane.errors import EngineError
from tokenlane.generation.check import matched
from tokenlane.generation.plan import Plan
from tokenlane.grammar.sources import Reasoning
from tokenlane.prompt import Prompt, continued
from tokenlane.reply.ends import reply_end_ids
from tokenlane.reply.formats.patterns import split
from tokenlane.reply.reader import ReplyReader
from tokenlane.reply.text_readers import Reader
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.tokenizer import core_of


class _SampleAgain(Exception):
    """The ids to ban at the next place have changed."""


class _ReasoningOver(Exception):
    """The model has closed its reasoning, or has begun none."""


class _BudgetSpent(Exception):
    """The reasoning has as many ids as it may."""


def wrapped(generate: Generate, engine: BaseEngine, plan: Plan, reader: Reader) -> Generate:
    """The engine's `generate` inside all that the plan needs. `reader` will read its steps."""
    assert plan.facts.tokenizer
    core = core_of(plan.facts.tokenizer)
    constraint = plan.constraint
    if matcher := constraint.matcher:
        generate = partial(_with_own_matcher, generate)
        # Our matcher reads some recursive GBNF more narrowly than an engine whose notation it is.
        if not (constraint.promise or matcher.kind == engine.call_grammar == "gbnf"):
            generate = partial(matched, generate, core)
    if plan.bad_words:
        generate = partial(_without_words, generate, engine.whole_steps)
    begin = generate
    if constraint.reasoning:
        begin = partial(_after_reasoning, generate, core, constraint.reasoning)
    budget = plan.request.thinking_budget
    if budget is None or not isinstance(reader, ReplyReader) or not constraint.allows_reasoning:
        return begin
    if not (patterns := reader.reply_format.reasoning):
        return begin
    closer = split(patterns[0]).tail
    # Before forced calls, a format may close its reasoning otherwise than before content.
    if constraint.reasoning and constraint.reasoning.closer != closer.strip():
        closer = constraint.reasoning.closer
    return _Budget(budget, core.encode(closer), reader, begin, generate).generate


async def _with_own_matcher(
    generate: Generate, prompt: Prompt, sampling: Sampling, sink: Sink
) -> None:
    """An engine may move its matcher along, and a reply may ask it more than once."""
    own = replace(sampling, grammar=sampling.grammar and sampling.grammar.copy())
    await generate(prompt, own, sink)


async def _resumed(
    generate: Generate, prompt: Prompt, sampling: Sampling, sampled: Sequence[int], sink: Sink
) -> None:
    """The rest of a reply that begins with `sampled`."""
    count = len(sampled)
    if not count:
        await generate(prompt, sampling, sink)
        return
    if sampling.max_tokens and count >= sampling.max_tokens:
        sink.take(Step([], (), "length"))
        return
    sampling = replace(
        sampling,
        max_tokens=sampling.max_tokens and sampling.max_tokens - count,
        min_tokens=max(sampling.min_tokens - count, 0),
        # With the same seed, the engine would make the same draws again.
        seed=None if sampling.seed is None else sampling.seed ^ count,
        prompt_logprobs=None,
    )

    def take_later(step: Step) -> None:
        if step.weight_versions or step.cached_tokens is not None:
            spans = [(name, count + at, count + end) for name, at, end in step.weight_versions]
            # What the engine had cached is now no longer about the client's prompt.
            step = step._replace(cached_tokens=None, weight_versions=spans)
        sink.take(step)

    await generate(continued(prompt, sampled), sampling, Sink(take_later, sink.take_id))


def _written(ids: list[int], sampling: Sampling) -> Step:
    """A step of ids that tokenlane writes in the model's place. They are certain."""
    if sampling.logprobs is None:
        return Step(ids, supplied=len(ids))
    return Step(ids, [[(token_id, 0.0)] for token_id in ids], supplied=len(ids))


async def _without_words(
    generate: Generate, whole_steps: bool, prompt: Prompt, sampling: Sampling, sink: Sink
) -> None:
    """When an id completes a bad word, drop it and have that place sampled again without it.

    With `whole_steps`, all of its step goes, since the engine could not go on from inside one.
    """
    words = sampling.bad_words
    assert words
    sampled: list[int] = []
    # The ids that the engine has tried at this place.
    banned: list[int] = []

    def watch(step: Step) -> None:
        kept = 0
        while kept < len(step.ids) and step.ids[kept] not in words.banned_after(sampled):
            sampled.append(step.ids[kept])
            kept += 1
        if kept == len(step.ids):
            sink.take(step)
            if banned and kept:
                banned.clear()  # They were for that one place.
                raise _SampleAgain
            return
        if sampling.grammar:  # Resuming would begin the grammar again.
            raise EngineError("The engine wrote one of bad_words under a grammar.")
        if whole_steps:
            del sampled[len(sampled) - kept :]
            kept = 0
        if kept:
            sink.take(first_ids(step, kept))
            banned.clear()
        if step.ids[kept] in banned:
            raise EngineError("The engine sampled a banned token. Check its logit_bias.")
        banned.append(step.ids[kept])
        raise _SampleAgain

    while True:
        with suppress(_SampleAgain):
            return await _resumed(generate, prompt, banning(sampling, banned), sampled, Sink(watch))


async def _after_reasoning(
    generate: Generate,
    core: Core,
    reasoning: Reasoning,
    prompt: Prompt,
    sampling: Sampling,
    sink: Sink,
) -> None:
    """Free reasoning, if the model begins any, and then the answer under the grammar."""
    first, *rest = core.encode(reasoning.closer)
    if first in core.added:
        # A closer of several tokens can lead elsewhere after its first. So the engine is stopped
        # at that id, and we write the rest of the closer ourselves.
        stop_at = core.spelling(first)
        forced_ids = rest
    else:
        stop_at = reasoning.closer
        forced_ids = []
    opener = "" if reasoning.is_open else reasoning.opener
    # A reply that ended inside its reasoning would have no answer.
    end_ids = reply_end_ids(core, prompt.reply_format)
    free = banning(replace(sampling, grammar=None, stream_interval=1), sorted(end_ids - {first}))
    watch = _ReasoningWatch(opener.encode(), stop_at.encode(), core.vocabulary().bytes, sink)
    with suppress(_ReasoningOver):
        await generate(prompt, free, Sink(watch.take, watch.take_id))
        raise EngineError("The engine broke off inside the reasoning. Check its log.")
    if not watch.passed:
        forced_ids = core.encode(reasoning.bypass)
    if forced_ids:
        sink.take(_written(forced_ids, sampling))
    await _resumed(generate, prompt, sampling, watch.passed + forced_ids, sink)


class _ReasoningWatch:
    """It passes steps on up to the closer's last id, or none unless they begin with the opener."""

    def __init__(self, opener: bytes, closer: bytes, table: Sequence[bytes], sink: Sink) -> None:
        self._opener = opener
        self._closer = closer
        self._table = table
        self._sink = sink
        self._text = bytearray()
        self._held: list[Step] = []
        self.passed: list[int] = []

    def take(self, step: Step) -> None:
        text = self._text
        is_closed = False
        for count, token_id in enumerate(step.ids, 1):
            size = len(text)
            text += self._table[token_id] if token_id < len(self._table) else b""
            is_closed = text.find(self._closer, max(size - len(self._closer), 0)) >= 0
            if is_closed:
                step = first_ids(step, count)
                break
        self._held.append(step)
        if text.startswith(self._opener):
            for held in self._held:
                self.passed += held.ids
                self._sink.take(held)
            self._held.clear()
        if is_closed or step.finish_reason or not (self.passed or self._opener.startswith(text)):
            raise _ReasoningOver

    def take_id(self, token_id: int) -> bool:
        """An id without the closer's last byte cannot close the reasoning."""
        data = self._table[token_id] if token_id < len(self._table) else b""
        if self.passed and self._closer[-1] not in data and self._sink.take_id(token_id):
            self._text += data
            self.passed.append(token_id)
            return True
        return False


class _Budget:
    """Once the reasoning has so many ids, this writes its closer and asks for the rest.

    The reply's own reader has read a step as soon as that is passed on. So it tells how far
    the reasoning has come.
    """

    def __init__(
        self, budget: int, closer: list[int], reader: ReplyReader, begin: Generate, go_on: Generate
    ) -> None:
        """`begin` starts the reply, and `go_on` continues it once its reasoning is closed."""
        self._budget = budget
        self._closer = closer
        self._reader = reader
        self._begin = begin
        self._go_on = go_on

    async def generate(self, prompt: Prompt, sampling: Sampling, sink: Sink) -> None:
        generate = self._begin
        sampled: list[int] = []

        def watch(step: Step) -> None:
            for portion in self._portions(step):
                sampled.extend(portion.ids)
                sink.take(portion)
                if self._is_spent():
                    raise _BudgetSpent

        # A model can open its reasoning again, and it is then closed at once.
        while True:
            if self._is_spent():
                sampled += self._closer
                sink.take(_written(self._closer, sampling))
                generate = self._go_on
            with suppress(_BudgetSpent):
                return await _resumed(generate, prompt, sampling, sampled, Sink(watch))

    def _is_spent(self) -> bool:
        reader = self._reader
        return reader.in_reasoning and reader.reasoning_tokens >= self._budget and reader.can_be_cut

    def _portions(self, step: Step) -> Iterator[Step]:
        """The step in portions, none of which can pass the place where the budget is spent."""
        while len(step.ids) > (room := max(self._budget - self._reader.reasoning_tokens, 1)):
            yield first_ids(step, room)
            step = later_ids(step, room)
        yield step
