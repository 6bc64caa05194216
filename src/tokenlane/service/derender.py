"""The jobs that turn an engine's ids into replies. No state stays here between two chunks."""

from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgspec

from tokenlane.chat.renderer import Renderer, chat_format_of
from tokenlane.errors import InvalidInput
from tokenlane.id_runs import Run
from tokenlane.prompt import new_prompt
from tokenlane.reply.deltas import Object
from tokenlane.reply.detokenizer import Detokenizer
from tokenlane.reply.reply_stream import ReplyStream, reader_of
from tokenlane.reply.saved import resume, save
from tokenlane.reply.stream import REASONS
from tokenlane.tokenizer.checks import check_ids
from tokenlane.tokenizer.tokenizer import core_of

S = TypeVar("S", Detokenizer, ReplyStream)


class Sampled(msgspec.Struct, kw_only=True):
    """What an engine gave for one choice: all of it, or the next part of a stream."""

    ids: list[int]
    prompt_ids: list[int]
    finish_reason: str | None
    stop_reason: str | int | None
    # The ids whose bytes are wanted, for logprobs.
    scored_ids: list[int]
    state: str | None = None


class Progress(NamedTuple):
    # The reasons are set only by the part that ends the reply.
    finish_reason: str | None
    stop_reason: str | int | None
    # How many of the new ids were taken: those after a stop are not.
    taken: int
    token_bytes: dict[int, bytes]
    state: str


def read_chats(
    renderer: Renderer,
    choices: list[Sampled],
    options: dict[str, Any],
    tools: list[dict[str, Any]] | None,
    chat_template: str | None,
) -> list[tuple[list[Object], Progress]]:
    reply_format = None
    with suppress(InvalidInput):  # A model with no chat template still has replies.
        reply_format = chat_format_of(renderer, chat_template, bool(tools)).reply_format
    results = []
    for sampled in choices:
        ids = _prompt_ids(renderer, sampled)
        runs = [Run(ids, b"", len(ids))]  # Its JSON is never asked for.
        prompt = new_prompt(runs, _tools=tools, reply_format=reply_format)
        reply = ReplyStream(renderer.tokenizer, prompt, **_with_engines_stop(options, sampled))
        (pushed, flushed), progress = _advance(renderer, reply, sampled)
        results.append((pushed + (flushed or []), progress))
    return results


def read_texts(
    renderer: Renderer, choices: list[Sampled], options: dict[str, Any], echo: bool
) -> list[tuple[str, str, Progress]]:
    """For each choice, the echo of its prompt and its new text."""
    tokenizer, results = renderer.tokenizer, []
    for sampled in choices:
        prompt_ids, own = _prompt_ids(renderer, sampled), _with_engines_stop(options, sampled)
        stream = Detokenizer(tokenizer, prompt_ids=prompt_ids, **own)
        (pushed, flushed), progress = _advance(renderer, stream, sampled)
        echoed = prompt_ids if echo and sampled.state is None else []
        start = tokenizer.decode(echoed, skip_special_tokens=own.get("skip_special_tokens", True))
        results.append((start, pushed + (flushed or ""), progress))
    return results


def _advance(renderer: Renderer, stream: S, sampled: Sampled) -> tuple[tuple[Any, Any], Progress]:
    """What `push` gave, and what `finish` gave if the engine has finished."""
    inner = reader_of(stream) if isinstance(stream, ReplyStream) else stream
    if sampled.state is not None:
        resume(inner, sampled.state)
        stream.finish_reason = inner.finish_reason
    was_open, count = stream.finish_reason is None, stream.token_count
    limit = core_of(renderer.tokenizer).sampled_limit
    pushed, flushed = stream.push(check_ids(sampled.ids, limit, "token_ids")), None
    reasons = stream.finish_reason, stream.stop_reason
    if (given := sampled.finish_reason) and not stream.finish_reason:
        known = next((reason for reason in REASONS if reason == given), None)
        flushed = stream.finish(known or "abort")
        reasons = (
            stream.finish_reason if known else given,
            stream.stop_reason or sampled.stop_reason,
        )
    return (pushed, flushed), Progress(
        *(reasons if was_open else (None, None)),
        taken=stream.token_count - count,
        token_bytes={token_id: stream.token_bytes(token_id) for token_id in sampled.scored_ids},
        state=save(inner),
    )


def _prompt_ids(renderer: Renderer, sampled: Sampled) -> list[int]:
    if sampled.state is not None:
        return []
    return check_ids(sampled.prompt_ids, renderer.tokenizer.vocab_size, "prompt_token_ids")


def _with_engines_stop(options: dict[str, Any], sampled: Sampled) -> dict[str, Any]:
    """An id that the engine stopped at is no text, even if the request does not name it."""
    if not isinstance(sampled.stop_reason, int):
        return options
    return options | {
        "stop_token_ids": [*(options.get("stop_token_ids") or ()), sampled.stop_reason]
    }
