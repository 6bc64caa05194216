"""A budget for reasoning, on any engine."""

from contextlib import aclosing
from dataclasses import replace

from tokenlane.engines.engine import Generate, Sampling, Steps
from tokenlane.engines.resume import first_ids, resumed, written
from tokenlane.grammar.matcher import Matcher, reasoning_of
from tokenlane.prompt import Prompt
from tokenlane.reply.detokenizer import Stops
from tokenlane.reply.formats.patterns import split
from tokenlane.reply.reader import ReplyReader, ReplyRules
from tokenlane.tokenizer.core import Core


async def within_budget(
    generate: Generate,
    prompt: Prompt,
    sampling: Sampling,
    *,
    budget: int,
    answer_grammar: Matcher | None,
    core: Core,
) -> Steps:
    """Once the reasoning has `budget` ids, write its closer and ask the engine for the rest.

    The prompt's format must have reasoning. `answer_grammar` is the reply's grammar without it.
    """
    assert prompt.reply_format
    closer_text = split(prompt.reply_format.reasoning[0]).tail
    reasoning = sampling.grammar and reasoning_of(sampling.grammar)
    # Before forced calls, a format may close its reasoning otherwise than before content.
    if reasoning and reasoning.closer != closer_text.strip():
        closer_text = reasoning.closer
    closer = core.encode(closer_text)
    reader = ReplyReader(core, prompt, Stops(ignore_eos=True), ReplyRules())
    sampled: list[int] = []

    def is_spent() -> bool:
        return reader.in_reasoning and reader.reasoning_tokens >= budget and reader.can_be_cut

    def take(ids: list[int]) -> int:
        """Read ids until the budget is spent, and say how many that took."""
        for count, token_id in enumerate(ids, 1):
            sampled.append(token_id)
            reader.read([token_id])
            if is_spent():
                return count
        return len(ids)

    # A model can open its reasoning again, and it is then closed at once.
    while True:
        if is_spent():
            sampled += closer
            reader.read(closer)
            yield written(closer, sampling)
            sampling = replace(sampling, grammar=answer_grammar and answer_grammar.copy())
        async with aclosing(resumed(generate, prompt, sampling, sampled[:])) as steps:
            async for step in steps:
                count = take(step.ids)
                if count < len(step.ids):
                    step = first_ids(step, count)
                yield step
                if step.finish_reason:
                    return
                if is_spent():
                    break
            else:
                return
