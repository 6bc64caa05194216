"""A data set's turns as OpenAI's messages.

Data sets write reasoning, calls and results inside a turn's text, in Hermes' tags. Those are taken
out, so that the template can write them in the model's own format.
"""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from tokenlane.chat.chat_format import ChatFormat
from tokenlane.chat.messages.normalise import usual_role
from tokenlane.chat.templates.probe import REASONING_FIELDS
from tokenlane.errors import InvalidInput
from tokenlane.tools import DeclaredTools

_SHAREGPT_ROLES = {"observation": "tool", "function_response": "tool"}
# Where a prompt opens the reasoning, a data set may have only its closer.
_THOUGHT = re.compile(r"\A(?:\s*<think>|(?!.*<think>))(.*?)</think>\s*", re.DOTALL)
_CALL_START = re.compile(r"<tool_call>\s*(?=[{\[])")
_CALL_END = re.compile(r"</tool_call>\s*(?=<tool_call>|\Z)")
_BETWEEN_RESULTS = re.compile(r"</tool_response>\s*<tool_response>")


def role_of(message: object) -> object:
    role = message.get("role") if isinstance(message, dict) else None
    return usual_role(role) if isinstance(role, str) else role


def from_sharegpt(turn: Any) -> Any:
    """Any other kind of turn comes back as it is."""
    if not (isinstance(turn, dict) and "role" not in turn and isinstance(turn.get("from"), str)):
        return turn
    message = dict(turn)
    speaker = message.pop("from").lower()
    if "value" not in message:
        raise InvalidInput(f'Its turn from {speaker!r:.40} has no "value".')
    said = message.pop("value")
    if speaker != "function_call":
        role = _SHAREGPT_ROLES.get(speaker, usual_role(speaker))
        return message | {"role": role, "content": said}
    message |= {"role": "assistant", "content": said}
    if isinstance(said, str):
        message = _with_calls(_with_reasoning(message))
    if "tool_calls" in message:
        return message
    return message | {"content": "", "tool_calls": _calls(message["content"])}


def without_tags(messages: list[Any], chat_format: ChatFormat) -> list[Any]:
    """What the model has no format for stays text, as the data set has it."""
    can_reason = bool(chat_format.reply_format and chat_format.reply_format.reasoning)
    can_call = chat_format.traits.tool_calls and chat_format.traits.tool_results
    found = []
    for message in messages:
        role = role_of(message)
        if role is None or not isinstance(message.get("content"), str):
            found.append(message)
        elif role == "assistant":
            message = _with_reasoning(message) if can_reason else message
            found.append(_with_calls(message) if can_call else message)
        elif role in ("tool", "user") and can_call:
            found += _results(message)
        else:
            found.append(message)
    return found


def _with_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    text = message["content"]
    thought = _THOUGHT.match(text) if "</think>" in text else None
    if thought is None or any(map(message.get, REASONING_FIELDS)):
        return message
    return message | {"reasoning": thought[1].strip(), "content": text[thought.end() :]}


def _with_calls(message: dict[str, Any]) -> dict[str, Any]:
    """The calls end a turn, so a tag that prose follows is only talk about that tag."""
    text = message["content"]
    start = _CALL_START.search(text)
    if start is None or message.get("tool_calls") or not text.rstrip().endswith("</tool_call>"):
        return message
    parts = _CALL_END.split(text[start.start() :])[:-1]
    calls = [call for part in parts for call in _calls(part.removeprefix("<tool_call>"))]
    return message | {"content": text[: start.start()].rstrip(), "tool_calls": calls}


def _calls(written: object) -> list[dict[str, Any]]:
    called = _parsed(written) if isinstance(written, str) else written
    functions: list[Any] = called if isinstance(called, list) else [called]
    for function in functions:
        if not isinstance(function, dict) or function.keys() - {"name", "arguments", "parameters"}:
            raise InvalidInput(f'Its call {function!r:.80} is not a "name" and "arguments".')
    return [
        {
            "type": "function",
            "function": {
                "name": function.get("name"),
                "arguments": function.get("arguments", function.get("parameters")),
            },
        }
        for function in functions
    ]


def _parsed(call: str) -> object:
    """Some data sets have Python's quotes."""
    try:
        return json.loads(call, strict=False)
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(call.strip())
        raise InvalidInput(f"Its function_call is not valid JSON ({error}).") from None


def _results(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    text = message["content"].strip()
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
