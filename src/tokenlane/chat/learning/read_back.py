"""Whether a format reads sample turns as what they were made from."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tokenlane.chat.learning.markup import MARKER
from tokenlane.chat.learning.samples import (
    AWKWARD,
    KEY,
    MANY_CALLS,
    NAME,
    ONE_CALL,
    OTHER_KEY,
    OTHER_NAME,
    PLAIN,
    REASONED,
    THOUGHT,
    THREE_CALLS,
    TWO_CALLS,
    TYPED,
    VALUE,
    Call,
    Samples,
    Turn,
    calling,
)
from tokenlane.chat.templates.probe import REPLY, Traits
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.reply.machine import Machine
from tokenlane.reply.parser import Parser
from tokenlane.reply.scanner import Sentinels
from tokenlane.tools import type_name

_ARGUMENTS = {KEY: VALUE, OTHER_KEY: VALUE, **TYPED}
_PARAMETERS = {"properties": {key: {"type": type_name(value)} for key, value in _ARGUMENTS.items()}}
_TOOLS = [{"function": {"name": name, "parameters": _PARAMETERS}} for name in (NAME, OTHER_NAME)]


def reads_calls(form: ReplyFormat, samples: Samples, traits: Traits) -> bool:
    if not form.calls:
        return False
    turns = [ONE_CALL, calling(_ARGUMENTS)]
    if traits.parallel_calls:
        turns.append(TWO_CALLS)
    # A template that escapes nothing cannot say where such a string ends, and nor can its model.
    awkward = calling({KEY: AWKWARD})
    if samples.written(awkward) != samples.written(ONE_CALL).replace(VALUE, AWKWARD):
        turns.append(awkward)
    return all(_left_over(form, samples, turn) is not None for turn in turns)


def misread_later_calls(form: ReplyFormat, samples: Samples, traits: Traits) -> str:
    """A sample of more than two calls that the format misreads. It is empty if there is none."""
    if not traits.parallel_calls:
        return ""
    usual = _left_over(form, samples, TWO_CALLS) or set()
    for turn in filter(samples.is_one_reply, (THREE_CALLS, MANY_CALLS)):
        markers = _left_over(form, samples, turn)
        # A marker that only later calls have is no special token, and so a reply would show it.
        if markers is None or markers - usual:
            return samples.written(turn, form.call_id)
    return ""


def _left_over(form: ReplyFormat, samples: Samples, turn: Turn) -> set[str] | None:
    """The markers that stay in a turn's content. It is None if the turn is misread."""
    content, calls, _ = _read(form, samples.written(turn, form.call_id))
    # A marker that is left over is a special token, which no reply shows.
    if calls != turn.calls or any(map(str.isalnum, MARKER.sub("", content))):
        return None
    return set(MARKER.findall(content))


def text_faults(form: ReplyFormat, samples: Samples) -> int:
    """How many of the turns without calls come back wrong."""
    faults = 0
    for turn in (PLAIN, REASONED):
        text = samples.written(turn)
        if REPLY in text and (turn is PLAIN or THOUGHT in text):
            faults += _read(form, text) != turn
    return faults


def _read(form: ReplyFormat, text: str) -> Turn:
    for end in form.ends:
        text = text.partition(end)[0]
    parser = Parser(_machine(form), _TOOLS)
    parser.feed(text, final=True)
    parser.finish(is_complete=True)
    texts = {"content": "", "reasoning": ""}
    calls: list[list[str]] = []
    for kind, piece in parser.pieces:
        if kind == "name":
            calls.append([piece, ""])
        elif kind == "arguments":
            calls[-1][1] += piece
        elif kind in texts:
            texts[kind] += piece
    read = tuple(Call(name, _object(arguments)) for name, arguments in calls)
    return Turn(texts["content"].strip(), read, texts["reasoning"].strip())


@lru_cache(16)
def _machine(form: ReplyFormat) -> Machine:
    """It matches markers as text, so what is learnt does not depend on a vocabulary."""
    return Machine(Sentinels((), ()), form, bool(form.calls), forgives=False)


def _object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}
