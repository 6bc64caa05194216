"""`doctor --against`: the first difference of each kind between two models."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple, TypeVar

from tokenlane.chat.renderer import Renderer
from tokenlane.chat.templates.probe import SIMPLE_TOOL
from tokenlane.diagnosis.chats import (
    ASKED,
    INSTRUCTED,
    NEXT,
    THOUGHT,
    WITH_TOOLS,
    Chat,
    call,
    reply,
    result,
    system,
    user,
)
from tokenlane.diagnosis.compare_ids import compare_ids, compare_vocabularies, quote_ids_apart
from tokenlane.diagnosis.findings import Finding, quote_difference, quote_tokens
from tokenlane.diagnosis.stops import declaration, end_of_turn, stops_in
from tokenlane.errors import InvalidInput
from tokenlane.model.load import holds_gguf, locate
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of

T = TypeVar("T")
# Templates differ in what they trim and what they escape.
_AWKWARD = ' é <b> & "q"\n\n'
_PROPERTIES = {
    "key": {"type": "string", "description": _AWKWARD, "enum": ["a", "b"]},
    "count": {"type": "integer", "description": "A count.", "default": 1},
    "items": {"type": "array", "description": "Some items.", "items": {"type": "number"}},
}
_OTHER_TOOL = {
    "type": "function",
    "function": {
        "name": "other",
        "description": _AWKWARD,
        "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["key"]},
    },
}
_SETTINGS: tuple[Mapping[str, object], ...] = (
    *({name: value} for name in ("enable_thinking", "thinking") for value in (True, False)),
    *({"reasoning_effort": effort} for effort in ("low", "high")),
)
_FIX = "Give both the same chat template, and the same bos_token and eos_token."


class Side(NamedTuple):
    renderer: Renderer
    is_gguf: bool

    @property
    def tokenizer(self) -> Tokenizer:
        return self.renderer.tokenizer


def side_of(renderer: Renderer, source: str, revision: str | None) -> Side:
    _, file = locate(source, revision)
    return Side(renderer, bool(file and holds_gguf(file)))


def compare(ours: Side, theirs: Side) -> Iterator[Finding]:
    converted = None
    if ours.is_gguf != theirs.is_gguf:
        converted = ours.tokenizer if ours.is_gguf else theirs.tokenizer
    yield compare_vocabularies(ours.tokenizer, theirs.tokenizer, converted)
    yield compare_ids(ours.tokenizer, theirs.tokenizer, converted is not None)
    yield _compare_stops(ours, theirs)
    yield _compare_chats("prompts", partial(_prompt_difference, ours.renderer, theirs.renderer))
    yield _compare_chats("masks", partial(_mask_difference, ours.renderer, theirs.renderer))


def _compare_stops(ours: Side, theirs: Side) -> Finding:
    if _stops_agree(ours, theirs):
        return Finding("ok", "stop ids", "Both stop at the same ids.")
    return Finding(
        "problem",
        "stop ids",
        f"Here {_describe_stops(ours)}. In the other {_describe_stops(theirs)}.",
        "Declare the same ones. A GGUF file has eos_token_id, eot_token_id and eom_token_id.",
    )


def _stops_agree(ours: Side, theirs: Side) -> bool:
    for one, other in ((ours, theirs), (theirs, ours)):
        if not _declared_stops(one) <= _all_stops(other):
            return False
    endings = end_of_turn(ours.renderer) + end_of_turn(theirs.renderer)
    here, there = (
        stops_in(endings, side.tokenizer, declaration(side.tokenizer).ids)
        for side in (ours, theirs)
    )
    has_same_eos = ours.tokenizer.eos_token_id == theirs.tokenizer.eos_token_id
    if ours.is_gguf != theirs.is_gguf:
        # A converter may take another EOS from config.json, if that one ends a turn.
        return has_same_eos or here == there
    return has_same_eos and here == there


def _declared_stops(side: Side) -> frozenset[int]:
    eos = side.tokenizer.eos_token_id
    return declaration(side.tokenizer).ids.union([] if eos is None else [eos])


def _all_stops(side: Side) -> frozenset[int]:
    """A GGUF file has no room for a list, so its readers know further stops by their spelling."""
    by_spelling = core_of(side.tokenizer).info.end_ids if side.is_gguf else []
    return _declared_stops(side).union(by_spelling)


def _describe_stops(side: Side) -> str:
    tokenizer = side.tokenizer
    eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    stops = quote_tokens(tokenizer, sorted(declaration(tokenizer).ids))
    return f"the EOS is {quote_tokens(tokenizer, eos)}, and generation stops at {stops}"


def _chats() -> Iterator[Chat]:
    """The simplest come first."""
    reasoned = reply(reasoning=THOUGHT)
    dialogue = ASKED.then(reasoned, user(NEXT), reasoned)
    yield ASKED
    yield INSTRUCTED
    yield INSTRUCTED.then(reply(), user(NEXT), reply())
    yield dialogue
    yield ASKED.then(reply(f"<think>\n{THOUGHT}\n</think>\n\nQreply"), user(NEXT), reply())
    yield Chat([system(_AWKWARD), user(_AWKWARD), reply(_AWKWARD), user(_AWKWARD), reply()])
    yield Chat([{"role": "developer", "content": "Qdeveloper"}, user(), reply(), system(), user()])
    yield Chat([{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}])
    yield WITH_TOOLS
    yield replace(INSTRUCTED, tools=[SIMPLE_TOOL, _OTHER_TOOL])
    yield WITH_TOOLS.then(call(), result(), reply(), user(NEXT), reply())
    yield WITH_TOOLS.then(call() | reasoned, result(), reasoned, user(NEXT))
    yield WITH_TOOLS.then(call(_AWKWARD), result(_AWKWARD), reply())
    yield WITH_TOOLS.then(call(True, [1, {"a": None}]), result(), result('{"a": 1}', 1), reply())
    yield ASKED.then(*[reply(), user(NEXT * 200)] * 12, reply())
    for variables in _SETTINGS:
        yield replace(dialogue, variables=variables)


def _compare_chats(topic: str, difference: Callable[[Chat], str | None]) -> Finding:
    for whole in _chats():
        for count in range(1, len(whole.messages) + 1):
            chat = replace(whole, messages=whole.messages[:count])
            if difference(chat):
                chat = _shrunk(chat, difference)
                text = f"{difference(chat)} The input is {_as_request(chat)}"
                return Finding("problem", topic, text, _FIX)
    return Finding("ok", topic, "Both give the same for each sample conversation that they take.")


def _shrunk(chat: Chat, difference: Callable[[Chat], str | None]) -> Chat:
    """Leaves out one message after another, for as long as the difference stays."""
    for index in reversed(range(len(chat.messages))):
        shorter = replace(chat, messages=chat.messages[:index] + chat.messages[index + 1 :])
        if difference(shorter):
            chat = shorter
    return chat


def _as_request(chat: Chat) -> str:
    """In the form that `tokenlane render` takes."""
    fields = {
        "messages": chat.messages,
        "tools": chat.tools,
        "chat_template_kwargs": chat.variables,
    }
    request = {name: value for name, value in fields.items() if value}
    return f"{json.dumps(request, ensure_ascii=False):.800}"


def _prompt_difference(ours: Renderer, theirs: Renderer, chat: Chat) -> str | None:
    for_reply = bool(chat.messages) and chat.messages[-1]["role"] != "assistant"
    here = _attempt(partial(chat.prompt, ours, for_reply))
    there = _attempt(partial(chat.prompt, theirs, for_reply))
    if isinstance(here, InvalidInput) or isinstance(there, InvalidInput):
        return _refusal(here, there)
    if here.text != there.text:
        our_text, their_text = quote_difference(here.text, there.text)
        return f"A prompt has {our_text} here, and {their_text} in the other."
    if here.ids != there.ids:
        ids = quote_ids_apart(ours.tokenizer, list(here.ids), theirs.tokenizer, list(there.ids))
        return f"A prompt has the same text, but the ids {ids}."
    return None


def _mask_difference(ours: Renderer, theirs: Renderer, chat: Chat) -> str | None:
    here = _attempt(partial(_trained_ids, ours, chat))
    there = _attempt(partial(_trained_ids, theirs, chat))
    if isinstance(here, InvalidInput) or isinstance(there, InvalidInput):
        return _refusal(here, there)
    if here != there:
        return f"The loss is on {quote_ids_apart(ours.tokenizer, here, theirs.tokenizer, there)}."
    return None


def _trained_ids(renderer: Renderer, chat: Chat) -> list[int]:
    examples = renderer.examples(chat.messages, chat.tools, template_kwargs=chat.variables)
    return [token_id for each in examples for token_id in compress(each.ids, each.mask)]


def _attempt(work: Callable[[], T]) -> T | InvalidInput:
    try:
        return work()
    except InvalidInput as error:
        return error


def _refusal(here: object, there: object) -> str | None:
    """It is no difference if both refuse."""
    if not isinstance(there, InvalidInput):
        return f"A conversation is refused only here: {here}"
    if not isinstance(here, InvalidInput):
        return f"A conversation is refused only in the other: {there}"
    return None
