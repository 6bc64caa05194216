"""Constraints that an engine lacks, met by asking it for one reply in several legs.

A later leg's prompt is the first one's plus the ids so far, which the engine has in its cache.
"""

import math
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace

from tokenlane.constraints.bad_words import BadWords
from tokenlane.constraints.grammar import Reasoning
from tokenlane.engines.engine import Sampling, Step
from tokenlane.errors import EngineError
from tokenlane.tokenizer.core import Core

Steps = AsyncGenerator[Step, None]
Leg = Callable[[list[int], Sampling], Steps]
BANNED = float("-inf")


def banning(sampling: Sampling, ids: Iterable[int], max_biases: int | None = None) -> Sampling:
    """Once there are `max_biases`, the later ids are left out."""
    biases = dict(sampling.logit_bias)
    for token_id in ids:
        if max_biases is None or len(biases) < max_biases or token_id in biases:
            biases[token_id] = BANNED
    return replace(sampling, logit_bias=biases)


async def without_words(
    leg: Leg,
    prompt: list[int],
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
    while len(sampled) != sampling.max_tokens:
        bans = [*banned, *words.banned_after(sampled if banned else [])]
        rest = banning(_after(sampling, len(sampled)), bans, max_biases)
        async with aclosing(leg(prompt + sampled, rest)) as steps:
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
                if whole_steps:
                    del sampled[len(sampled) - kept :]
                elif kept:
                    yield _head(step, kept)
                    step, banned = Step(step.ids[kept:]), []
                if step.ids[0] in banned:
                    raise EngineError("The engine sampled a banned token. Check its logit_bias.")
                banned.append(step.ids[0])
                break
            else:
                return
    yield Step([], (), "length")


async def after_reasoning(
    leg: Leg, prompt: list[int], sampling: Sampling, reasoning: Reasoning, core: Core
) -> Steps:
    """A free leg for the reasoning, if the model begins any, and then one under the grammar."""
    # A closer of several tokens can lead elsewhere after its first, so the rest is written here.
    first, *rest = core.encode(reasoning.closer)
    closer, rest = (core.spelling(first), rest) if first in core.added else (reasoning.closer, [])
    opener = "" if reasoning.is_open else reasoning.opener
    # A reply that ended inside its reasoning would have no answer.
    unending = banning(replace(sampling, grammar=None), sorted(core.end_ids - {first}))
    free, sampled = leg(prompt, unending), list[int]()
    table = core.vocabulary().bytes
    async with aclosing(_between(free, opener.encode(), closer.encode(), table)) as steps:
        async for step in steps:
            sampled += step.ids
            yield step
            if step.finish_reason:
                return
    if rest := rest if sampled else core.encode(reasoning.bypass):
        sampled += rest
        yield Step(rest, () if sampling.logprobs is None else [[(i, math.nan)] for i in rest])
    if sampling.max_tokens and len(sampled) >= sampling.max_tokens:
        yield Step([], (), "length")
        return
    async with aclosing(leg(prompt + sampled, _after(sampling, len(sampled)))) as steps:
        async for step in steps:
            yield step


async def _between(steps: Steps, opener: bytes, closer: bytes, table: Sequence[bytes]) -> Steps:
    """The steps up to the closer's last id, or none if they do not begin with the opener."""
    text, held = bytearray(), []
    async with aclosing(steps):
        async for step in steps:
            is_closed = False
            for count, token_id in enumerate(step.ids, 1):
                size = len(text)
                text += table[token_id] if token_id < len(table) else b""
                if is_closed := text.find(closer, max(size - len(closer), 0)) >= 0:
                    step = _head(step, count)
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


def _head(step: Step, count: int) -> Step:
    return Step(step.ids[:count], step.logprobs[:count])


def _after(sampling: Sampling, count: int) -> Sampling:
    return replace(
        sampling,
        max_tokens=sampling.max_tokens and sampling.max_tokens - count,
        min_tokens=max(sampling.min_tokens - count, 0),
        # With one seed, every leg would make the same draws.
        seed=None if sampling.seed is None else sampling.seed ^ count,
    )
