"""What tokenlane supplies around any engine's steps, by stopping a reply and resuming it.

Each wrapper takes a `Generate`, and gives the steps of one reply. A resumed reply's prompt is the
first one plus the ids so far, which the engine has in its cache.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from tokenlane.engines.engine import (
    BaseEngine,
    Sampling,
    Step,
    Steps,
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

Generate = Callable[[Prompt, Sampling], Steps]


def wrapped(engine: BaseEngine, plan: Plan, reader: Reader) -> Generate:
    """The engine's `generate` inside all that the plan needs. `reader` will read its steps."""
    assert plan.facts.tokenizer
    core = core_of(plan.facts.tokenizer)
    constraint = plan.constraint
    generate: Generate = engine.generate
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


def _with_own_matcher(generate: Generate, prompt: Prompt, sampling: Sampling) -> Steps:
    """An engine may move its matcher along, and a reply may ask it more than once."""
    return generate(prompt, replace(sampling, grammar=sampling.grammar and sampling.grammar.copy()))


async def _resumed(
    generate: Generate, prompt: Prompt, sampling: Sampling, sampled: Sequence[int]
) -> Steps:
    """The rest of a reply that begins with `sampled`."""
    count = len(sampled)
    if sampling.max_tokens and count >= sampling.max_tokens:
        yield Step([], (), "length")
        return
    if count:
        sampling = replace(
            sampling,
            max_tokens=sampling.max_tokens and sampling.max_tokens - count,
            min_tokens=max(sampling.min_tokens - count, 0),
            # With the same seed, the engine would make the same draws again.
            seed=None if sampling.seed is None else sampling.seed ^ count,
            prompt_logprobs=None,
        )
    async with aclosing(generate(continued(prompt, sampled), sampling)) as steps:
        async for step in steps:
            yield _after_earlier_ids(step, count) if count else step


def _after_earlier_ids(step: Step, count: int) -> Step:
    versions = [(name, count + start, count + end) for name, start, end in step.weight_versions]
    # What the engine had cached is now no longer about the client's prompt.
    return step._replace(cached_tokens=None, weight_versions=versions)


def _written(ids: list[int], sampling: Sampling) -> Step:
    """A step of ids that tokenlane writes in the model's place. They are certain."""
    if sampling.logprobs is None:
        return Step(ids, supplied=len(ids))
    return Step(ids, [[(token_id, 0.0)] for token_id in ids], supplied=len(ids))


async def _without_words(
    generate: Generate, whole_steps: bool, prompt: Prompt, sampling: Sampling
) -> Steps:
    """When an id completes a bad word, drop it and have that place sampled again without it.

    With `whole_steps`, all of its step goes, since the engine could not go on from inside one.
    """
    words = sampling.bad_words
    assert words
    sampled: list[int] = []
    # The ids that the engine has tried at this place.
    banned: list[int] = []
    while True:
        rest = _resumed(generate, prompt, banning(sampling, banned), sampled[:])
        async with aclosing(rest) as steps:
            async for step in steps:
                kept = 0
                while kept < len(step.ids) and step.ids[kept] not in words.banned_after(sampled):
                    sampled.append(step.ids[kept])
                    kept += 1
                if kept == len(step.ids):
                    yield step
                    if step.finish_reason:
                        return
                    if banned and kept:
                        banned = []  # They were for that one place.
                        break
                    continue
                if sampling.grammar:  # Resuming would begin the grammar again.
                    raise EngineError("The engine wrote one of bad_words under a grammar.")
                if whole_steps:
                    del sampled[len(sampled) - kept :]
                    kept = 0
                if kept:
                    yield first_ids(step, kept)
                    banned = []
                if step.ids[kept] in banned:
                    raise EngineError("The engine sampled a banned token. Check its logit_bias.")
                banned.append(step.ids[kept])
                break
            else:
                return


async def _after_reasoning(
    generate: Generate, core: Core, reasoning: Reasoning, prompt: Prompt, sampling: Sampling
) -> Steps:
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
    unending = banning(replace(sampling, grammar=None), sorted(end_ids - {first}))
    free = generate(prompt, unending)
    table = core.vocabulary().bytes
    sampled: list[int] = []
    async with aclosing(_between(free, opener.encode(), stop_at.encode(), table)) as steps:
        async for step in steps:
            sampled += step.ids
            yield step
            if step.finish_reason:
                return
    if not sampled:
        forced_ids = core.encode(reasoning.bypass)
    if forced_ids:
        sampled += forced_ids
        yield _written(forced_ids, sampling)
    async with aclosing(_resumed(generate, prompt, sampling, sampled)) as steps:
        async for step in steps:
            yield step


async def _between(steps: Steps, opener: bytes, closer: bytes, table: Sequence[bytes]) -> Steps:
    """The steps up to the closer's last id, or none if they do not begin with the opener."""
    text = bytearray()
    held: list[Step] = []
    async with aclosing(steps):
        async for step in steps:
            is_closed = False
            for count, token_id in enumerate(step.ids, 1):
                size = len(text)
                text += table[token_id] if token_id < len(table) else b""
                is_closed = text.find(closer, max(size - len(closer), 0)) >= 0
                if is_closed:
                    step = first_ids(step, count)
                    break
            held.append(step)
            if text.startswith(opener):
                while held:
                    yield held.pop(0)
            if is_closed or step.finish_reason or not opener.startswith(text[: len(opener)]):
                return
    raise EngineError("The engine broke off inside the reasoning. Check its log.")


class _Budget:
    """Once the reasoning has so many ids, this writes its closer and asks for the rest.

    The reply's own reader has read each step by the time that the next is asked for. So it tells
    how far the reasoning has come.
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

    async def generate(self, prompt: Prompt, sampling: Sampling) -> Steps:
        generate = self._begin
        sampled: list[int] = []
        # A model can open its reasoning again, and it is then closed at once.
        while True:
            if self._is_spent():
                sampled += self._closer
                yield _written(self._closer, sampling)
                generate = self._go_on
            async with aclosing(_resumed(generate, prompt, sampling, sampled[:])) as steps:
                async for step in steps:
                    for portion in self._portions(step):
                        sampled += portion.ids
                        yield portion
                    if self._is_spent():
                        break
                else:
                    return

    def _is_spent(self) -> bool:
        reader = self._reader
        return reader.in_reasoning and reader.reasoning_tokens >= self._budget and reader.can_be_cut

    def _portions(self, step: Step) -> Iterator[Step]:
        """The step up to where the budget is spent, in portions that cannot pass that place."""
        while len(step.ids) > (room := max(self._budget - self._reader.reasoning_tokens, 1)):
            yield first_ids(step, room)
            if self._is_spent():
                return
            step = later_ids(step, room)
        yield step
