"""Constraints that an engine lacks, met by stopping its reply and resuming it.

A resumed reply's prompt is the first one plus the ids so far, which the engine has in its cache.
"""

from collections.abc import Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace

from tokenlane.engines.engine import Generate, ReportingStep, Sampling, Step, Steps, with_report
from tokenlane.errors import EngineError
from tokenlane.grammar.bad_words import BadWords
from tokenlane.grammar.sources import Reasoning
from tokenlane.prompt import Prompt, continued
from tokenlane.tokenizer.core import Core

BANNED = float("-inf")


async def resumed(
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
            # What the engine reports now is not about the client's prompt.
            yield Step(*step) if count else step


def written(ids: list[int], sampling: Sampling) -> Step:
    """A step of ids that tokenlane writes in the model's place. They are certain."""
    if sampling.logprobs is None:
        return Step(ids)
    return Step(ids, [[(token_id, 0.0)] for token_id in ids])


def first_ids(step: Step, count: int) -> Step:
    head = Step(step.ids[:count], step.logprobs[:count])
    return with_report(head, step.report) if isinstance(step, ReportingStep) else head


def banning(sampling: Sampling, ids: Iterable[int], max_biases: int | None = None) -> Sampling:
    """Once there are `max_biases`, the later ids are left out."""
    biases = dict(sampling.logit_bias)
    for token_id in ids:
        if max_biases is None or len(biases) < max_biases or token_id in biases:
            biases[token_id] = BANNED
    return replace(sampling, logit_bias=biases)


async def without_words(
    generate: Generate,
    prompt: Prompt,
    sampling: Sampling,
    words: BadWords,
    *,
    whole_steps: bool,
    max_biases: int | None,
) -> Steps:
    """When an id completes a bad word, drop it and have that place sampled again without it.

    With `whole_steps`, a step is one character, and all of it goes: the engine could not go on
    from inside one.
    """
    sampled: list[int] = []
    # The ids that the engine has tried at this place.
    banned: list[int] = []
    while True:
        bans = [*banned, *words.banned_after(sampled if banned else [])]
        rest = resumed(generate, prompt, banning(sampling, bans, max_biases), sampled[:])
        async with aclosing(rest) as steps:
            async for step in steps:
                kept = _extend_until_banned(sampled, step.ids, words)
                if kept == len(step.ids):
                    yield step
                    if step.finish_reason:
                        return
                    if banned and kept:
                        banned = []  # They were for that one place.
                        break
                    continue
                culprit = step.ids[kept]
                if whole_steps:
                    del sampled[len(sampled) - kept :]
                    culprit = step.ids[0]
                elif kept:
                    yield first_ids(step, kept)
                    banned = []
                if culprit in banned:
                    raise EngineError("The engine sampled a banned token. Check its logit_bias.")
                banned.append(culprit)
                break
            else:
                return


async def after_reasoning(
    generate: Generate, prompt: Prompt, sampling: Sampling, reasoning: Reasoning, core: Core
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
    unending = banning(replace(sampling, grammar=None), sorted(core.end_ids - {first}))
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
        yield written(forced_ids, sampling)
    async with aclosing(resumed(generate, prompt, sampling, sampled)) as steps:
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


def _extend_until_banned(sampled: list[int], ids: list[int], words: BadWords) -> int:
    """How many of the ids were added."""
    for count, token_id in enumerate(ids):
        if token_id in words.banned_after(sampled):
            return count
        sampled.append(token_id)
    return len(ids)
