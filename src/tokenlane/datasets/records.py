"""The shapes in which data sets keep a text, a chat or a preference, each to one `Record`.

A chat's record has the fields of a chat request, which become the arguments of `Renderer.render`.
"""

import json
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from tokenlane.chat.messages.normalise import usual_role
from tokenlane.chat.renderer import Renderer
from tokenlane.errors import InvalidInput
from tokenlane.prompt import Prompt

# A text, or a list of messages.
TextOrChat = str | list[Any]

_USUAL_FIELDS = ("text", "prompt", "messages")
# These hold the content of a record that has none of the usual ones.
_OTHER_FIELDS = ("conversations", "conversation", "instruction", "chosen")
CONTENT_FIELDS = (*_USUAL_FIELDS, *_OTHER_FIELDS)
KNOWN_FIELDS = (
    *CONTENT_FIELDS,
    *("id", "custom_id", "body", "completion", "rejected", "input", "output", "system", "tools"),
    *("response", "context", "history", "label"),
    *("tool_choice", "documents", "reasoning_effort", "chat_template", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "max_prompt_tokens", "overflow"),
)
_ANSWER_FIELDS = {
    "prompt": ("completion", "response"),
    "instruction": ("completion", "output", "response"),
}
_SHAREGPT_ROLES = {"observation": "tool", "function_response": "tool"}


class Record(Struct, frozen=True):
    # It is None for a preference whose answers each hold the prompt too.
    content: TextOrChat | None
    # What follows the content: nothing, a completion, or a chosen and a rejected answer.
    # Only training reads them, so they are not checked yet.
    answers: tuple[object, ...]
    # The record's other fields, such as `tools`.
    fields: dict[str, Any]


def read_record(value: object, field: str | None) -> Record:
    """`field` names the one field to encode, in place of the shapes that we know."""
    if not isinstance(value, dict):
        return Record(as_text_or_chat(value), (), {})
    if "custom_id" in value and isinstance(value.get("body"), dict):
        value = _from_batch_line(value, field)
    if field is None:
        return _known_shape(value)
    if value.get(field) is None:
        raise _no_value(value, (field,))
    return Record(as_text_or_chat(value[field]), (), value)


def _known_shape(record: dict[str, Any]) -> Record:
    found = [name for name in _USUAL_FIELDS if record.get(name) is not None]
    is_preference = record.get("chosen") is not None and record.get("rejected") is not None
    if len(found) > 1 and not is_preference:
        has = " and ".join(map(repr, found))
        raise InvalidInput(f"It has {has}. Name one of {list(record)!r:.200} with --field.")
    found = found or [name for name in _OTHER_FIELDS if record.get(name) is not None]
    if not found:
        raise _no_value(record, _USUAL_FIELDS)
    field = found[0]
    if field == "text":
        return Record(as_text_or_chat(record[field]), (), record)
    answers = (record["chosen"], record["rejected"]) if is_preference else _answer(record, field)
    if field == "instruction":
        return Record(_alpaca_chat(record), answers, record)
    if field == "chosen" and is_preference:
        return Record(None, answers, record)
    return Record(as_text_or_chat(record[field]), answers, record)


def _answer(record: dict[str, Any], field: str) -> tuple[object, ...]:
    """The one answer to the content in `field`, or nothing."""
    for name in _ANSWER_FIELDS.get(field, ("completion",)):
        if record.get(name) is not None:
            return (record[name],)
    return ()


def _no_value(record: dict[str, Any], wanted: tuple[str, ...]) -> InvalidInput:
    if null := next((name for name in wanted if name in record), None):
        return InvalidInput(f"Its {null!r} is null.")
    names = " or ".join(map(repr, wanted))
    return InvalidInput(
        f"It has no value for {names}. Name one of {list(record)!r:.200} with --field."
    )


def as_text_or_chat(value: object) -> TextOrChat:
    if isinstance(value, str):
        return value
    if isinstance(value, dict) and ("role" in value or "from" in value):
        value = [value]
    # A batch's request may hold several texts, or ids.
    if not isinstance(value, list) or (value and isinstance(value[0], str | int)):
        shown = json.dumps(value, default=repr)
        raise InvalidInput(f"Expected a text or a list of messages, not {shown:.40}.")
    return [_from_sharegpt(turn) if _is_sharegpt(turn) else turn for turn in value]


def _is_sharegpt(turn: object) -> bool:
    return isinstance(turn, dict) and "role" not in turn and isinstance(turn.get("from"), str)


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    message = dict(turn)
    speaker = message.pop("from").lower()
    if "value" not in message:
        raise InvalidInput(f'Its turn from {speaker!r:.40} has no "value".')
    said = message.pop("value")
    if speaker != "function_call":
        return message | {
            "role": _SHAREGPT_ROLES.get(speaker, usual_role(speaker)),
            "content": said,
        }
    called = parse_nested_json(said, "function_call")
    functions = called if isinstance(called, list) else [called]
    calls = [{"type": "function", "function": function} for function in functions]
    return message | {"role": "assistant", "content": "", "tool_calls": calls}


def _alpaca_chat(record: dict[str, Any]) -> TextOrChat:
    texts = [record["instruction"], record.get("input") or record.get("context") or ""]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidInput('Its "instruction" and "input" must be texts.')
    history = parse_nested_json(record.get("history"), '"history"') or []
    if not isinstance(history, list) or not all(map(_is_pair, history)):
        raise InvalidInput('Its "history" must be a list of [question, answer] pairs.')
    messages = []
    for question, answer in history:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    return [*messages, {"role": "user", "content": "\n\n".join(filter(None, texts))}]


def _is_pair(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2


def _from_batch_line(line: dict[str, Any], field: str | None) -> dict[str, Any]:
    """A line of OpenAI's batch files. Its request is the record, under the line's id."""
    if field in line or any(name in line for name in _USUAL_FIELDS):
        return line
    url = str(line.get("url"))
    if url.endswith(("/responses", "/messages")):
        raise InvalidInput(f"A request to {url:.40} is rendered by the server. Post it there.")
    request: dict[str, Any] = line["body"] | {"id": line["custom_id"]}
    if url.endswith("/embeddings"):
        request["text"] = request.get("input")
    return request


def parse_nested_json(value: object, name: str) -> object:
    """Data sets often keep a nested value as JSON text. An empty cell is no value."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.strip() or "null")
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"Its {name} is not valid JSON ({error}).") from None


def role_of(message: object) -> object:
    role = message.get("role") if isinstance(message, dict) else None
    return usual_role(role) if isinstance(role, str) else role


def render_request(
    renderer: Renderer, request: Mapping[str, Any], add_generation_prompt: bool
) -> Prompt:
    for flag in ("add_generation_prompt", "continue_final_message"):
        if not isinstance(request.get(flag), bool | None):
            raise InvalidInput(f"{flag} must be true or false.", param=flag)
    return renderer.render(
        messages_of(request),
        add_generation_prompt=add_generation_prompt and request.get("add_generation_prompt"),
        continue_final_message=bool(request.get("continue_final_message")),
        **options_of(request),
    )


def messages_of(request: Mapping[str, Any]) -> Any:
    """Anthropic's requests and ShareGPT's files keep the system text beside the messages."""
    messages = request.get("messages", ())
    system = request.get("system")
    if not system or not isinstance(messages, list) or not messages:
        return messages
    opening = {"role": "system", "content": system}
    # Some data sets have it in both places.
    return messages if messages[0] == opening else [opening, *messages]


def options_of(request: Mapping[str, Any]) -> dict[str, Any]:
    """The options that `render` and `example` share."""
    variables = request.get("chat_template_kwargs")
    if request.get("documents") is not None and isinstance(variables or {}, dict):
        variables = {**(variables or {}), "documents": request["documents"]}
    return {
        "tools": request.get("tools"),
        "tool_choice": request.get("tool_choice"),
        "reasoning_effort": request.get("reasoning_effort"),
        "template_kwargs": variables,
        "chat_template": request.get("chat_template"),
        "max_prompt_tokens": request.get("max_prompt_tokens"),
        "overflow": request.get("overflow") or "error",
    }
