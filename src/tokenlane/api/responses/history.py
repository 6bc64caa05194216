"""The input items of a Responses request, as a chat's messages."""

import json
from typing import Any, Literal

import msgspec
from msgspec import Raw

from tokenlane.api.fields import Object
from tokenlane.api.reading import Fields, NoEffect, Reader, Unread, refusing
from tokenlane.api.responses.tools import flat_name
from tokenlane.api.translation import (
    Translated,
    Translator,
    as_json,
    content_of,
    image_part,
    text_part,
    tool_call,
    unsealed,
)
from tokenlane.chat.messages.conversation import JsonMessages
from tokenlane.errors import InvalidInput

# The kinds of item that make up the assistant's turn.
_ASSISTANT_KINDS = ("reasoning", "answer", "call")
_KNOWN_PARTS = "Send input_text with a text, or input_image with an image_url."


class ContentPart(Fields):
    refused = refusing("file_id", advice=_KNOWN_PARTS)

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: NoEffect = None
    annotations: NoEffect = None
    logprobs: NoEffect = None
    prompt_cache_breakpoint: NoEffect = None


class InputItem(Fields, kw_only=True):
    type: str | None = None
    status: str | None = None
    id: NoEffect = None
    created_by: NoEffect = None


class MessageInput(InputItem):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[ContentPart]
    phase: NoEffect = None


class ReasoningInput(InputItem):
    summary: list[ContentPart] | None = None
    content: list[ContentPart] | None = None
    encrypted_content: str | None = None


class CallInput(InputItem, kw_only=True, rename={"is_async": "async"}):
    call_id: str
    name: str
    namespace: str | None = None
    caller: NoEffect = None
    is_async: NoEffect = None


class FunctionCall(CallInput):
    arguments: str


class CustomCall(CallInput):
    input: str


class CallOutput(InputItem):
    call_id: str
    output: str | list[ContentPart]
    caller: NoEffect = None
    name: NoEffect = None
    namespace: NoEffect = None


class Entry(Translated, frozen=True):
    # Whether the assistant had not finished it.
    is_cut: bool = False


_ITEMS = {
    "message": Reader[Any](MessageInput, "input"),
    "reasoning": Reader[Any](ReasoningInput, "input"),
    "function_call": Reader[Any](FunctionCall, "input"),
    "custom_tool_call": Reader[Any](CustomCall, "input"),
    "function_call_output": Reader[Any](CallOutput, "input"),
    "custom_tool_call_output": Reader[Any](CallOutput, "input"),
}
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def chat_messages(
    translator: Translator, items: list[bytes], *, keeps_old_reasoning: bool
) -> tuple[JsonMessages, bool]:
    """The messages, and whether the reply goes on with the last.

    A turn of the assistant is several items, and one message.
    """
    entries = translator.each(_translate_item, items, "input")
    if not keeps_old_reasoning:
        entries = _without_old_reasoning(entries)
    messages = JsonMessages()
    turn: list[bytes] = []

    def end_turn() -> None:
        if len(turn) == 1:
            messages.append(turn[0])
        else:
            messages.extend(translator.one(_merge, b"[%b]" % b",".join(turn), "input").messages)
        turn.clear()

    last_kind = ""
    for item in entries:
        is_assistants = item.kind in _ASSISTANT_KINDS
        # Only calls go on from an answer. Anything else begins another message.
        if turn and (not is_assistants or (last_kind == "answer" and item.kind != "call")):
            end_turn()
        (turn if is_assistants else messages).extend(item.messages)
        last_kind = item.kind
    goes_on = bool(turn) and entries[-1].is_cut and bool(entries[-1].messages)
    if goes_on and last_kind == "call":
        raise InvalidInput(
            "The status of the last item says that it is unfinished, and continuing a call is not "
            "supported. Leave that item out.",
            param="input",
        )
    if turn:
        end_turn()
    return messages, goes_on


def _without_old_reasoning(entries: list[Entry]) -> list[Entry]:
    start = max((at for at, entry in enumerate(entries) if entry.kind == "user"), default=0)
    return [entry for entry in entries[:start] if entry.kind != "reasoning"] + entries[start:]


def _translate_item(item_json: bytes) -> Entry:
    fields = _decode_fields(item_json)
    kind = msgspec.json.decode(fields.get("type", b"null")) or (
        "item_reference" if fields.keys() <= {"id", "type"} else "message"
    )
    if kind == "item_reference":
        raise ValueError("it refers to a stored item, and nothing is stored here. Send the item.")
    if not isinstance(kind, str) or kind not in _ITEMS:
        raise ValueError(f"its type is {kind!r:.60}. The types here are {', '.join(_ITEMS)}.")
    unread = Unread()
    item = _ITEMS[kind].read(item_json, unread)
    kind, messages = _said(item)
    is_cut = item.status in ("in_progress", "incomplete")
    return Entry(kind, as_json(messages), is_cut, ignored=tuple(unread.ignored))


def _said(item: InputItem) -> tuple[str, list[Object]]:
    """An item's kind, and its messages."""
    match item:
        case MessageInput(role, content):
            kind = "answer" if role == "assistant" else role
            return kind, [{"role": role, "content": _content(content)}]
        case CallOutput(call_id, output):
            result = {"role": "tool", "tool_call_id": call_id, "content": _content(output)}
            return "output", [result]
        case FunctionCall(arguments):
            return "call", [_call(item, arguments)]
        case CustomCall(text):
            return "call", [_call(item, json.dumps({"input": text}, ensure_ascii=False))]
    assert isinstance(item, ReasoningInput)
    text = _reasoning_text(item)
    return "reasoning", [{"role": "assistant", "content": "", "reasoning": text}] if text else []


def _call(item: CallInput, arguments: str) -> Object:
    calls = [tool_call(item.call_id, flat_name(item.namespace, item.name), arguments)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _reasoning_text(item: ReasoningInput) -> str:
    """Clients keep different ones of these three fields."""
    if item.content:
        return "".join(part.text or "" for part in item.content)
    summary = "\n\n".join(part.text or "" for part in item.summary or ())
    return unsealed(item.encrypted_content) or summary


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
        f"it has a part of type {part.type!r:.60} with nothing that a prompt can hold. "
        + _KNOWN_PARTS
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
    return Translated("turn", as_json([merged]))
