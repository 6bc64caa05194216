"""Reading ids that were sampled elsewhere, as generation would have. No state stays here."""

import asyncio
from collections.abc import Callable, Iterator
from itertools import islice

import msgspec
from msgspec import Struct

from tokenlane.generation.pace import IDS_AT_A_TIME
from tokenlane.generation.plan import Plan
from tokenlane.generation.request import Chat
from tokenlane.generation.updates import ChoiceReader, Update, finish_as
from tokenlane.prompt import Prompt, tools_of
from tokenlane.reply.detokenizer import REASONS
from tokenlane.reply.reader import ReplyReader
from tokenlane.reply.text_readers import TextReader
from tokenlane.stored.states import Calls, calls_of, goes_on_as_list, is_undecided, resume, save
from tokenlane.tokenizer.checks import check_ids
from tokenlane.tokenizer.tokenizer import core_of


class Sampled(Struct, kw_only=True):
    """What an engine gave for one reply: all of it, or the next part of a stream."""

    choice: int
    ids: list[int]
    # For each id, (id, logprob) of itself and then of the best. It is read a little at a time.
    logprobs: Iterator[list[tuple[int, float]]]
    finish_reason: str | None
    stop_reason: str | int | None
    # Where the last part left off.
    state: str | None


async def replay(
    plan: Plan, prompt: Prompt, sampled: Sampled, deliver: Callable[[Update], None]
) -> str:
    """Deliver at least one update, and give the state from which the next part goes on."""
    assert plan.facts.tokenizer
    ids = check_ids(sampled.ids, core_of(plan.facts.tokenizer).sampled_limit, "token_ids")
    stops = plan.request.stops
    if isinstance(sampled.stop_reason, int):
        # An id that the engine stopped at is no text, even if the request does not name it.
        stop_ids = [*(stops.stop_token_ids or ()), sampled.stop_reason]
        stops = msgspec.structs.replace(stops, stop_token_ids=stop_ids)
    calls = _calls(plan, prompt, sampled.state)
    as_list = calls == "json_list"
    if calls == "either":
        trial = plan.reader(prompt, stops, as_list=True)
        assert isinstance(trial, ReplyReader)
        as_list = goes_on_as_list(trial, sampled.state or "", ids)
    reader = plan.reader(prompt, stops, as_list=as_list)
    assert isinstance(reader, ReplyReader | TextReader)
    stream = reader.stream if isinstance(reader, TextReader) else reader
    if sampled.state is not None:
        resume(stream, sampled.state)
    # A state holds none of the text that has been sent, so only a whole reply can be checked.
    is_whole = sampled.state is None and sampled.finish_reason is not None
    choice = ChoiceReader(sampled.choice, reader, plan.json_check() if is_whole else None)
    for start in range(0, len(ids) or 1, IDS_AT_A_TIME):
        if start:
            await asyncio.sleep(0)
        part = ids[start : start + IDS_AT_A_TIME]
        deliver(_sound(choice.read(part, list(islice(sampled.logprobs, len(part))))))
        if stream.finish_reason:
            break
    if sampled.finish_reason and not stream.finish_reason:
        deliver(_ending(choice, sampled.finish_reason, sampled.stop_reason))
    if calls == "either" and isinstance(reader, ReplyReader) and not is_undecided(reader):
        calls = "json_list" if as_list else "own"
    return save(stream, calls)


def _calls(plan: Plan, prompt: Prompt, state: str | None) -> Calls:
    """The plan chooses the format of calls for a reply's first ids, and the state then keeps it."""
    if state is None:
        return "json_list" if plan.constraint.calls == "json_list" else "own"
    chat = plan.request.input
    if not (tools_of(prompt) and isinstance(chat, Chat)):
        return "own"
    if not (chat.must_call or plan.request.grammars):
        return "own"
    has_own_format = prompt.reply_format and prompt.reply_format.calls
    return calls_of(state) if has_own_format else "json_list"


def _sound(update: Update) -> Update:
    if update.error:
        raise update.error
    return update


def _ending(choice: ChoiceReader, given: str, stop_reason: str | int | None) -> Update:
    """The engine's reasons stand where the reader has none of its own."""
    known = next((reason for reason in REASONS if reason == given), None)
    update = _sound(choice.read([], reason=known or "abort"))
    assert update.finish
    reason = update.finish.reason if known else given
    finish_as(update, reason, update.finish.stop_reason or stop_reason)
    return update
