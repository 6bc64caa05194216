"""The input items of a Responses request, as a chat's messages."""

import base64
import json
from typing import Any, Literal

import msgspec
from msgspec import Struct

from tokenlane.api.fields import Object
from tokenlane.api.responses.tools import flat_name
from tokenlane.api.translation import (
    Translated,
    Translator,
    content_of,
    image_part,
    text_part,
    tool_call,
    translated,
)
from tokenlane.chat.messages.conversation import JsonMessages

# Our `encrypted_content` is only encoded. This tells it from another server's.
_SEALED = "tokenlane:"
# The kinds of item that make up the assistant's turn.
_ASSISTANT_KINDS = ("reasoning", "answer", "call")


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None


class MessageInput(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[ContentPart]


class ReasoningInput(Struct):
    summary: list[ContentPart] | None = None
    content: list[ContentPart] | None = None
    encrypted_content: str | None = None


class FunctionCall(Struct):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCall(Struct):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class CallOutput(Struct):
    call_id: str
    output: str | list[ContentPart]


_ITEMS: dict[str, Any] = {
    "message": MessageInput,
    "reasoning": ReasoningInput,
    "function_call": FunctionCall,
    "custom_tool_call": CustomCall,
    "function_call_output": CallOutput,
    "custom_tool_call_output": CallOutput,
}


def sealed(reasoning: str) -> str:
    return _SEALED + base64.b64encode(reasoning.encode()).decode()


def chat_messages(translator: Translator, items: list[bytes]) -> JsonMessages:
    """A turn of the assistant is several items, and one message."""
    messages = JsonMessages()
    turn: list[bytes] = []

    def end_turn() -> None:
        if len(turn) == 1:
            messages.append(turn[0])
        else:
            messages.extend(translator.one(_merge, b"[%b]" % b",".join(turn), "input").messages)
        turn.clear()

    last_kind = ""
    for item in translator.each(_translate_item, items, "input"):
        is_assistants = item.kind in _ASSISTANT_KINDS
        # Only calls go on from an answer. Anything else begins another message.
        if turn and (not is_assistants or (last_kind == "answer" and item.kind != "call")):
            end_turn()
        (turn if is_assistants else messages).extend(item.messages)
        last_kind = item.kind
    if turn:
        end_turn()
    return messages


def _translate_item(item_json: bytes) -> Translated:
    fields = msgspec.json.decode(item_json, type=Object)
    kind = fields.get("type") or (
        "item_reference" if fields.keys() <= {"id", "type"} else "message"
    )
    if kind == "item_reference":
        raise ValueError("it refers to a stored item, and nothing is stored here. Send the item.")
    if not isinstance(kind, str) or kind not in _ITEMS:
        raise ValueError(f"its type is {kind!r:.60}. The types here are {', '.join(_ITEMS)}.")
    match msgspec.convert(fields, _ITEMS[kind]):
        case MessageInput("assistant", content):
            return translated("answer", [{"role": "assistant", "content": _content(content)}])
        case MessageInput(role, content):
            return translated(role, [{"role": role, "content": _content(content)}])
        case CallOutput(call_id, output):
            result = {"role": "tool", "tool_call_id": call_id, "content": _content(output)}
            return translated("output", [result])
        case FunctionCall(call_id, name, arguments, namespace):
            return _call(call_id, flat_name(namespace, name), arguments)
        case CustomCall(call_id, name, text, namespace):
            arguments = json.dumps({"input": text}, ensure_ascii=False)
            return _call(call_id, flat_name(namespace, name), arguments)
        case reasoning:
            text = _reasoning_text(reasoning)
            message = {"role": "assistant", "content": "", "reasoning": text}
            return translated("reasoning", [message] if text else [])


def _call(call_id: str, name: str, arguments: str) -> Translated:
    calls = [tool_call(call_id, name, arguments)]
    return translated("call", [{"role": "assistant", "content": "", "tool_calls": calls}])


def _reasoning_text(item: ReasoningInput) -> str:
    """Clients keep different ones of these three fields."""
    if item.content:
        return "".join(part.text or "" for part in item.content)
    if item.encrypted_content and item.encrypted_content.startswith(_SEALED):
        return base64.b64decode(item.encrypted_content.removeprefix(_SEALED)).decode()
    return "\n\n".join(part.text or "" for part in item.summary or ())


def _content(content: str | list[ContentPart]) -> str | list[Object]:
    return content if isinstance(content, str) else content_of([_part(part) for part in content])


def _part(part: ContentPart) -> Object:
    if part.type in ("input_text", "output_text", "text") and part.text is not None:
        return text_part(part.text)
    if part.type == "refusal" and part.refusal is not None:
        return text_part(part.refusal)
    if part.type == "input_image" and part.image_url:
        return image_part(part.image_url)
    raise ValueError(
        f"it has a part of type {part.type!r:.60} with nothing that a prompt can hold. Send "
        "input_text with a text, or input_image with an image_url."
    )


def _merge(turn_json: bytes) -> Translated:
    """Several messages of the assistant as one."""
    parts: list[Object] = []
    reasoning = ""
    calls = []
    for message in msgspec.json.decode(turn_json):
        content = message["content"]
        parts += [text_part(content)] if content and isinstance(content, str) else content
        reasoning += message.get("reasoning", "")
        calls += message.get("tool_calls", ())
    merged: Object = {"role": "assistant", "content": content_of(parts)}
    if reasoning:
        merged["reasoning"] = reasoning
    if calls:
        merged["tool_calls"] = calls
    return translated("turn", [merged])
