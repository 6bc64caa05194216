"""A data set's turns as OpenAI's messages.

Data sets write reasoning, calls and results inside a turn's text, in Hermes' tags. Those are taken
out, so that the template can write them in the model's own format.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tokenlane.chat.chat_format import ChatFormat
from tokenlane.chat.masks.example import check_parts_are_unmarked
from tokenlane.chat.masks.sampled import inline_reasoning
from tokenlane.chat.messages.normalise import usual_role
from tokenlane.chat.templates.probe import REASONING_FIELDS
from tokenlane.datasets.calls import calls_of, tagged_calls
from tokenlane.errors import InvalidInput
from tokenlane.plain import plain_copy
from tokenlane.tokenizer.core import Core
from tokenlane.tools import DeclaredTools, Tool

# What trainers call the speaker of a call, and that of its result.
_CALLERS = ("function_call", "tool_call")
_RESPONDERS = ("observation", "function_response", "tool_response", "function")
# A tag that none of these follows is only talk about that tag.
_CALL_START = re.compile(r"<tool_call>(?=\s*(\\n)?([{\[]|<function=|[\w.-]+\s*<arg_key>))")
# A closer that other words follow on its line may be a part of a string.
_CALL_END = re.compile(r"</tool_call>(?=[ \t\r]*(?:<tool_call>|$))", re.MULTILINE)
_BETWEEN_RESULTS = re.compile(r"</tool_response>\s*<tool_response>")


def role_of(message: object) -> object:
    role = message.get("role") if isinstance(message, dict) else None
    return usual_role(role) if isinstance(role, str) else role


def is_message(value: object) -> bool:
    """Whether a value is plainly a message, and not some other JSON that an answer may be."""
    if not isinstance(value, dict) or value.keys().isdisjoint(("content", "value", "tool_calls")):
        return False
    speaker = usual_role(str(value.get("role", value.get("from"))))
    return speaker in ("system", "developer", "user", "assistant", *_CALLERS)


def is_reply(message: object) -> bool:
    return role_of(message) == "assistant" or is_caller(message)


def is_caller(message: object) -> bool:
    return role_of(message) in _CALLERS


def from_sharegpt(turn: Any) -> Any:
    """Any other kind of turn comes back as it is."""
    if not (isinstance(turn, dict) and "role" not in turn and isinstance(turn.get("from"), str)):
        return turn
    message = dict(turn)
    speaker = message.pop("from").lower()
    if "value" not in message:
        raise InvalidInput(f'Its turn from {speaker!r:.40} has no "value".')
    said = message.pop("value")
    role = "tool" if speaker in _RESPONDERS else usual_role(speaker)
    return message | {"role": role, "content": said}


def in_openais_shape(
    messages: list[Any], chat_format: ChatFormat, tools: list[Tool] | None
) -> list[Any]:
    """Tags that the model has no format for stay text, as the data set has them."""
    can_reason = bool(chat_format.reply_format and chat_format.reply_format.reasoning)
    can_call = chat_format.traits.tool_calls and chat_format.traits.tool_results
    found: list[Any] = []
    for given in messages:
        role = role_of(given)
        if role is None:
            found.append(given)
            continue
        if role == "assistant":
            check_parts_are_unmarked(given.get("content"))
        message = _with_one_text(given)
        if is_caller(message):
            _add_calls(found, _from_caller(message, chat_format.core, tools))
        elif role == "assistant":
            message = _with_listed_calls(message)
            if isinstance(message.get("content"), str):
                message = _with_reasoning(message) if can_reason else message
                message = _with_calls(message, chat_format.core, tools) if can_call else message
            found.append(message)
        elif can_call and role in ("user", "tool", *_RESPONDERS):
            found += _results(message if role == "user" else message | {"role": "tool"})
        else:
            found.append(message)
    return found


def _with_one_text(message: dict[str, Any]) -> dict[str, Any]:
    """A lone text part with a closing tag becomes a text, so that its tags are found."""
    match message.get("content"):
        case [{"type": "text", "text": str(text)}] if "</think>" in text or "</tool_" in text:
            return message | {"content": text}
    return message


def _from_caller(message: dict[str, Any], core: Core, tools: list[Tool] | None) -> dict[str, Any]:
    """Its content is the calls, with or without their tags."""
    message = message | {"role": "assistant"}
    if isinstance(message.get("content"), str):
        message = _with_calls(_with_reasoning(message), core, tools)
    if message.get("tool_calls"):
        return message
    return message | {"content": "", "tool_calls": calls_of(message.get("content"))}


def _add_calls(messages: list[Any], caller: dict[str, Any]) -> None:
    """A model writes its text and its calls in one reply, so bare calls join the turn before."""
    is_bare = not any(map(caller.get, ("content", *REASONING_FIELDS)))
    follows_reply = bool(messages) and role_of(messages[-1]) == "assistant"
    if is_bare and follows_reply and _marks(messages[-1]) == _marks(caller):
        calls = [*(messages[-1].get("tool_calls") or ()), *caller["tool_calls"]]
        caller = messages.pop() | {"tool_calls": calls}
    messages.append(caller)


def _marks(message: dict[str, Any]) -> dict[str, Any]:
    """All that a message has beside what it says, such as a weight."""
    said = ("role", "content", "tool_calls", *REASONING_FIELDS)
    return {key: value for key, value in message.items() if key not in said and value is not None}


def _with_listed_calls(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's older files have one `function_call` in the place of `tool_calls`."""
    field = "tool_calls" if message.get("tool_calls") else "function_call"
    if not message.get(field):
        return message
    rest = {key: value for key, value in message.items() if key != field}
    # A table has these where a turn has no calls.
    return (
        rest
        if message[field] in ("[]", "null")
        else rest | {"tool_calls": calls_of(message[field])}
    )


def _with_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """Some data sets have the reasoning both in its field and in the text."""
    split = inline_reasoning(message["content"], "<think>", "</think>")
    if split is None:
        return message
    reasoning, answer = split[0].strip(), split[1].lstrip()
    given = next(filter(None, map(message.get, REASONING_FIELDS)), None)
    if given is None:
        return message | {"reasoning": reasoning, "content": answer}
    return message | {"content": answer} if reasoning in str(given) else message


def _with_calls(message: dict[str, Any], core: Core, tools: list[Tool] | None) -> dict[str, Any]:
    """A call inside a sentence or a block of code is only talk about calls."""
    text = message["content"]
    if message.get("tool_calls"):
        return message
    said = []
    calls = []
    at = 0
    while (start := _CALL_START.search(text, at)) and (end := _CALL_END.search(text, start.end())):
        before = text[at : start.start()]
        if before.count("```") % 2:
            break
        said.append(before)
        try:
            calls += tagged_calls(text[start.end() : end.start()], core, tools)
        except InvalidInput:
            if text.rstrip().endswith("</tool_call>"):
                raise
            return message  # It only shows what a call looks like.
        at = end.end()
    if not calls:
        return message
    content = "\n".join(filter(None, (said[0].rstrip(), *map(str.strip, [*said[1:], text[at:]]))))
    return message | {"content": content, "tool_calls": calls}


def _results(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    content = message.get("content")
    if message["role"] == "tool" and isinstance(content, dict):
        message = message | {
            "content": json.dumps(plain_copy(content, "messages"), ensure_ascii=False)
        }
    text = content.strip() if isinstance(content, str) else ""
    if not (text.startswith("<tool_response>") and text.endswith("</tool_response>")):
        yield message
        return
    inside = text.removeprefix("<tool_response>").removesuffix("</tool_response>")
    for result in _BETWEEN_RESULTS.split(inside):
        yield message | {"role": "tool", "content": result.strip("\n")}


def with_whole_numbers(messages: list[Any], tools: Sequence[Any]) -> list[Any]:
    """A table widens 2 to 2.0 if another record has a fraction there. The schema undoes that."""
    declared = DeclaredTools(tools)

    def narrowed(value: Any, name: str, path: tuple[str | int, ...]) -> Any:
        if isinstance(value, dict):
            return {key: narrowed(item, name, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [narrowed(item, name, (*path, at)) for at, item in enumerate(value)]
        if isinstance(value, float) and value.is_integer() and declared.wants_integer(name, path):
            return int(value)
        return value

    def with_narrowed(call: Any) -> Any:
        function = call.get("function") if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            return call
        arguments = narrowed(function.get("arguments"), function["name"], ())
        return call | {"function": function | {"arguments": arguments}}

    return [
        message | {"tool_calls": list(map(with_narrowed, message["tool_calls"]))}
        if role_of(message) == "assistant" and isinstance(message.get("tool_calls"), list)
        else message
        for message in messages
    ]
