"""From a message as OpenAI clients send it, to that message as one template reads it.

Everything here works in place, on a private copy. What a template would drop is refused, unless
`repairs.py` can repair it by looking at the whole conversation.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from tokenlane.chat.templates.probe import REASONING_FIELDS, REPLY, USER, Message, Traits
from tokenlane.errors import InvalidInput
from tokenlane.plain import MAX_NESTING, is_too_deep

INSTRUCTING_ROLES = ("system", "developer")
Content = str | list[Message]
_PLAIN_ROLES = ("user", "assistant", "system")
_USUAL_ROLES = ("tool", "system", "developer", "user", "assistant")
# What clients and data sets call the usual roles, in lower case.
_ROLE_NAMES = {
    **{role: role for role in _USUAL_ROLES},
    "human": "user",
    **dict.fromkeys(
        ("gpt", "chatgpt", "bing", "bard", "bot", "chatbot", "ai", "model"), "assistant"
    ),
}
# Fields that say something about a message, and are not what it says.
_LABELS = ("role", "name", "id", "type", "tool_call_id")
# Templates read these keys of a content part. On a message they are a caller's mistake.
_PART_KEYS = ("text", "image", "images", "image_url", "message")
# Arguments that are no JSON object go under this key, for a template that needs an object.
_INVALID_ARGUMENTS = "invalid_arguments"
IMAGE_PARTS = ("image_url", "image", "input_image")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")
_SHORT_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")
_parse_json = msgspec.json.Decoder().decode


def normalise(
    messages: object, traits: Traits, param: str = "messages", first_index: int = 0
) -> list[Message]:
    """Each message stays at its index. An error counts them from `first_index`."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidInput(f"{param} must be a list of at least one message.", param=param)
    call_names: dict[object, str] = {}
    for index, message in enumerate(messages, first_index):
        if traits.string_content and is_plain_text(message):
            continue
        try:
            _normalise(message, traits, call_names)
        except _Problem as problem:
            raise InvalidInput(f"{param}[{index}] {problem}", param=param) from None
    return list(messages)


def tools_for_template(tools: list[Message] | None, traits: Traits) -> list[Message] | None:
    if tools is None:
        return [] if traits.needs_tool_list else None
    if not traits.tools:
        raise InvalidInput(
            "This chat template lacks tools: it would ignore them. Leave them out, or use a "
            "template that takes them.",
            param="tools",
        )
    return tools


def is_plain_text(message: object) -> bool:
    """Whether a message is only a usual role and a text, as most are."""
    return (
        type(message) is dict
        and len(message) == 2
        and message.get("role") in _PLAIN_ROLES
        and type(message.get("content")) is str
    )


def usual_role(role: str) -> str:
    """The role that a name such as "Human" or "gpt" stands for. An unknown one stays as it is."""
    return _ROLE_NAMES.get(role.strip().lower(), role)


def image_url_of(part: Message) -> object:
    source = part.get("image_url") or part.get("image") or part.get("url")
    return source.get("url") if type(source) is dict else source


def as_parts(content: Content) -> list[Message]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return content


def as_content(text: str, traits: Traits) -> Content:
    return text if traits.string_content else as_parts(text)


def count_instructions(messages: Sequence[object]) -> int:
    """How many system and developer messages open a conversation."""
    for index, message in enumerate(messages):
        if type(message) is not dict or message.get("role") not in INSTRUCTING_ROLES:
            return index
    return len(messages)


class _Problem(Exception):
    """The rest of a sentence about one message."""


def _lacks(what: str, fix: str) -> _Problem:
    return _Problem(f"cannot be rendered: this chat template lacks {what}. {fix}.")


def _normalise(message: object, traits: Traits, call_names: dict[object, str]) -> None:
    if type(message) is not dict:
        raise _Problem('must be an object with a "role" and a "content".')
    if "content" not in message:
        _check_nothing_is_lost(message, traits)
    if None in message.values():
        for key in [key for key, value in message.items() if value is None]:
            del message[key]
    role = message.get("role")
    if role != "user" and role != "assistant":
        role = message["role"] = _role(role, traits)
    if type(message.get("content")) is not str or not traits.string_content:
        message["content"] = _content(message, traits)
    if role == "tool" and traits.results_as_json:
        message["content"] = _as_json(message["content"])
    if len(message) == 2:  # It has only a role and a content.
        return
    for field in REASONING_FIELDS:
        if field in message:
            _normalise_reasoning(message, traits)
            break
    if "function_call" in message:
        raise _Problem('has the retired field "function_call". Send "tool_calls".')
    if message.get("tool_calls"):
        _normalise_calls(message, traits, call_names)
    else:
        message.pop("tool_calls", None)
    if "tool_call_id" in message:
        call_id = _call_id(message["tool_call_id"], traits)
        message["tool_call_id"] = call_id
        if traits.results_need_name and call_id in call_names:
            message.setdefault("name", call_names[call_id])


def _normalise_reasoning(message: Message, traits: Traits) -> None:
    reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), "")
    if type(reasoning) is not str:
        raise _Problem("has reasoning that is not a string.")
    content = message["content"]
    has_both = reasoning and content and type(content) is str and message.get("tool_calls")
    if has_both and not traits.reasoning_beside_text:
        reasoning = f"{reasoning}\n\n{content}"
        message["content"] = ""
    message |= dict.fromkeys(REASONING_FIELDS, reasoning)


def _check_nothing_is_lost(message: Message, traits: Traits) -> None:
    """A message whose words are under another key than "content" would be an empty turn."""
    if any(map(message.get, ("tool_calls", "function_call", "refusal", *REASONING_FIELDS))):
        return
    for key, value in message.items():
        is_read = key in _LABELS or (key in traits.keys and key not in _PART_KEYS)
        if value and isinstance(value, str | list | dict) and not is_read:
            raise _Problem(f'has no "content", and its {key!r:.40} would be lost. Rename it.')


def _role(role: object, traits: Traits) -> str:
    if type(role) is not str or not role:
        raise _Problem('needs a "role", such as "user".')
    if role not in _USUAL_ROLES and not _is_templates_own(role, traits):
        role = usual_role(role)
    if role == "developer" and not traits.developer:
        role = "system"
    if role == "tool":
        if not traits.tool_results:
            raise _lacks("tool results", "Send the result as a user message")
    elif not (role in _USUAL_ROLES or traits.other_roles or role in traits.extra_roles):
        raise _lacks(f"the role {role!r:.60}", "Use system, user, assistant or tool")
    return role


def _is_templates_own(role: str, traits: Traits) -> bool:
    """Whether the template names this role, and cannot write a user's and an assistant's turn."""
    return role in traits.keys and not (USER in traits.dialogue and REPLY in traits.finished)


def _content(message: Message, traits: Traits) -> Content:
    content = message.get("content", message.get("refusal", ""))
    if type(content) is str:
        content = [content] if content else []
    if not isinstance(content, list | tuple):
        raise _Problem('has a "content" that is not a string, a list of parts or null.')
    parts = [part for item in content if (part := _part(item, message, traits))]
    may_have_parts = message["role"] == "user" or traits.parts_in_any_role
    keeps_parts = traits.text_parts and may_have_parts and parts
    if keeps_parts or not traits.string_content or any(part["type"] == "image" for part in parts):
        return parts
    return "\n".join(part["text"] for part in parts)


def _part(part: Any, message: Message, traits: Traits) -> Message | None:
    """A text or image part. A thinking part gives None, and joins the message's reasoning."""
    if type(part) is str:
        return {"type": "text", "text": part}
    kind = part.get("type") if type(part) is dict else None
    if kind in IMAGE_PARTS:
        if not traits.images:
            raise _lacks("images", "Leave the image out, or use a vision model")
        return {"type": "image", "url": image_url_of(part)}
    if kind not in TEXT_PARTS:
        raise _Problem(
            f"has a content part of type {kind!r:.40}. Only text and images are supported."
        )
    text = part.get(kind if kind in ("refusal", "thinking") else "text")
    if type(text) is not str:
        raise _Problem(f"has a {kind} part whose text is not a string.")
    if kind == "thinking":
        message["reasoning_content"] = f"{message.get('reasoning_content', '')}{text}"
        return None
    return {"type": "text", "text": text}


def _as_json(content: Content) -> str:
    """This is done before the guard looks, since a JSON escape could hide a marker from it."""
    parts = as_parts(content)
    if any(part["type"] == "image" for part in parts):
        raise _lacks("images in tool results", "Send the image in a user message")
    text = "\n\n".join(filter(None, (part["text"] for part in parts)))
    try:
        written = json.dumps(json.loads(text or "{}"), ensure_ascii=False)
        written.encode()  # Raises if an escape stood for half a surrogate pair.
    except (ValueError, RecursionError):
        return json.dumps(text, ensure_ascii=False)
    return written


def _normalise_calls(message: Message, traits: Traits, call_names: dict[object, str]) -> None:
    calls = message["tool_calls"]
    if not isinstance(calls, list | tuple) or message["role"] != "assistant":
        raise _Problem('has "tool_calls", which must be a list in an assistant message.')
    if not traits.tool_calls:
        raise _lacks("tool calls", "Use a model that was trained with tools")
    if not (traits.calls_beside_text or message["content"]):
        # Such a template writes the calls only of a message whose content is null.
        message["content"] = None
    for call in calls:
        function = call.get("function") if type(call) is dict else None
        if type(function) is not dict or type(function.get("name")) is not str:
            raise _Problem('has a tool call without a "function" that has a "name".')
        call.setdefault("type", "function")
        function["arguments"] = _arguments(function.get("arguments"), traits)
        if call.get("id") is not None:
            call["id"] = _call_id(call["id"], traits)
            call_names[call["id"]] = function["name"]


def _arguments(arguments: object, traits: Traits) -> object:
    """An object or its JSON text, whichever the template writes."""
    if arguments is None or (type(arguments) is str and not arguments.strip()):
        arguments = {}
    parsed = _parsed(arguments) if type(arguments) is str else arguments
    if type(parsed) is dict and traits.object_arguments:
        return parsed
    text = arguments if type(arguments) is str else json.dumps(arguments, ensure_ascii=False)
    if type(parsed) is dict or traits.string_arguments:
        return text
    # A reply that was cut off has such arguments, and its conversation must be able to go on.
    wrapped = {} if text.strip() == "null" else {_INVALID_ARGUMENTS: text}
    return _arguments(wrapped, traits)


def _parsed(arguments: str) -> object:
    """None if the text is not JSON, or is nested too deeply for a template."""
    try:
        parsed = _parse_json(arguments)
    except (ValueError, RecursionError):
        return None
    return None if len(arguments) > MAX_NESTING and is_too_deep(parsed) else parsed


def _call_id(call_id: object, traits: Traits) -> str:
    if type(call_id) is not str:
        raise _Problem("has a tool call id that is not a string.")
    if traits.long_call_ids or not call_id or _SHORT_CALL_ID.fullmatch(call_id):
        return call_id
    # Some templates take only nine letters or digits, and OpenAI's ids are longer.
    if _SHORT_CALL_ID.fullmatch(call_id[-9:]):
        return call_id[-9:]
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
