"""From a request's prompt and wishes to the jobs of its choices."""

from dataclasses import dataclass, replace
from typing import Any

from tokenlane.chat.renderer import Renderer
from tokenlane.constraints.bad_words import BadWords
from tokenlane.constraints.matcher import Matcher
from tokenlane.engines.engine import Sampling
from tokenlane.errors import InvalidInput
from tokenlane.model.pipeline import MAX_TOKEN_ID
from tokenlane.pool.pool import run
from tokenlane.prompt import Prompt, count_ids
from tokenlane.reply.detokenizer import Detokenizer
from tokenlane.reply.reply_stream import ReplyStream
from tokenlane.service.completion import Job, Reader
from tokenlane.service.ids_only import IdReader
from tokenlane.service.service import Service, needs_tokenizer
from tokenlane.service.structured import may_reason, with_calls
from tokenlane.tokenizer.checks import check_ids
from tokenlane.tokenizer.tokenizer import core_of

MAX_CHOICES = 256


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """What a request asks of each reply."""

    n: int
    # Still without what needs the model: its end ids, the bad words and the grammar.
    sampling: Sampling
    # The options of `Detokenizer` and `ReplyStream`.
    stops: dict[str, Any]
    bad_words: list[str]
    # The options of `GrammarCompiler.compile`.
    grammar: dict[str, Any] | None


async def chat_jobs(
    service: Service,
    prompt: Prompt,
    wishes: Wishes,
    *,
    must_call: bool,
    single_call: bool,
    prefilled: bool,
) -> list[Job]:
    tokenizer, grammar = service.renderer.tokenizer, wishes.grammar
    if prompt.tools and (must_call or grammar):
        if prefilled:
            raise InvalidInput(
                "A grammar for tool calls must hold from the reply's start. Turn "
                "continue_final_message off, or leave the calls free.",
                param="continue_final_message",
            )
        prompt, grammar = with_calls(prompt, grammar, required=must_call, single=single_call)
    readers = [ReplyStream(tokenizer, prompt, **wishes.stops) for _ in range(wishes.n)]
    core, is_open = core_of(tokenizer), readers[0].in_reasoning
    if grammar and (is_open or (not prefilled and may_reason(core, prompt))):
        grammar = grammar | {"reply_format": prompt.reply_format, "in_reasoning": is_open}
    ends = prompt.reply_format.ends if prompt.reply_format else ()
    end_ids = [core.added_ids[end] for end in ends if end in core.added_ids]
    sampling = await _sampling(service, replace(wishes, grammar=grammar), end_ids)
    return _jobs(service, prompt, sampling, [*readers])


async def text_jobs(service: Service, prompts: list[Prompt], wishes: Wishes) -> list[Job]:
    if (count := len(prompts) * wishes.n) > MAX_CHOICES:
        raise InvalidInput(
            f"The prompts and n make {count} choices, and the limit is {MAX_CHOICES}. Send fewer.",
            param="prompt",
        )
    sampling = await _sampling(service, wishes, [])

    def reader(prompt: Prompt) -> Reader:
        if service.tokenizer is None:
            return IdReader(sampling, service.info.end_ids)
        return Detokenizer(service.tokenizer, prompt_ids=prompt.ids, **wishes.stops)

    return [
        job
        for prompt in prompts
        for job in _jobs(service, prompt, sampling, [reader(prompt) for _ in range(wishes.n)])
    ]


def id_limit(service: Service) -> int:
    """One more than the highest id that a request may name."""
    if service.tokenizer:
        return service.tokenizer.vocab_size
    return service.info.logit_width or MAX_TOKEN_ID


async def _sampling(service: Service, wishes: Wishes, more_end_ids: list[int]) -> Sampling:
    sampling, limit = wishes.sampling, id_limit(service)
    if service.tokenizer is None:
        for name, value in (("stop", wishes.stops["stop"]), ("bad_words", wishes.bad_words)):
            if value:
                raise needs_tokenizer(name, name)
    check_ids(list(sampling.logit_bias), limit, "logit_bias")
    check_ids(sampling.allowed_token_ids or [], limit, "allowed_token_ids")
    stop_ids = check_ids(sorted(sampling.stop_ids), limit, "stop_token_ids")
    end_ids = [] if sampling.ignore_eos else [*service.info.end_ids, *more_end_ids]
    words = None
    if wishes.bad_words:
        chars = sum(8 * len(word) + 512 for word in wishes.bad_words)
        words = await run(service.pool, _bad_words, wishes.bad_words, chars=chars)
    return replace(
        sampling,
        stop_ids=frozenset([*stop_ids, *end_ids]),
        bad_words=words,
        grammar=await _matcher(service, wishes.grammar) if wishes.grammar else None,
    )


def _bad_words(renderer: Renderer, words: list[str]) -> BadWords:
    return BadWords(renderer.tokenizer, words)


async def _matcher(service: Service, grammar: dict[str, Any]) -> Matcher:
    if service.tokenizer is None:
        raise needs_tokenizer("Structured output", "response_format")
    return await service.compile_grammar(grammar)


def _jobs(service: Service, prompt: Prompt, sampling: Sampling, readers: list[Reader]) -> list[Job]:
    if not (count := count_ids(prompt)):
        raise InvalidInput("The prompt is empty, so no reply can follow it.", param="prompt")
    limit = sampling.max_tokens
    if context := service.max_model_len:
        limit = min(limit or context, context - count)
    if limit and sampling.min_tokens > limit:
        raise InvalidInput(
            f"min_tokens is {sampling.min_tokens}, but the reply may have only {limit}. Lower it.",
            param="min_tokens",
        )
    seed, grammar = sampling.seed, sampling.grammar
    return [
        Job(
            prompt,
            replace(
                sampling,
                max_tokens=limit,
                seed=None if seed is None else seed ^ (index << 20),
                grammar=grammar and grammar.copy(),
            ),
            reader,
        )
        for index, reader in enumerate(readers)
    ]
