"""Anthropic's messages and their blocks, as a chat's messages."""

import re
from typing import Literal

import msgspec
from msgspec import Struct

from tokenlane.api.fields import Object
from tokenlane.api.translation import (
    Translated,
    content_of,
    image_part,
    text_part,
    tool_call,
    translated,
)

# Claude Code opens its system text with this line. It changes with each request, so in a prompt
# it would defeat every prefix cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
_BILLING_START = "x-anthropic-billing-header:"


class Text(Struct, tag="text"):
    text: str


class Base64Source(Struct, tag="base64"):
    media_type: str
    data: str


class UrlSource(Struct, tag="url"):
    url: str


class TextSource(Struct, tag="text"):
    data: str


class Image(Struct, tag="image"):
    source: Base64Source | UrlSource


class Document(Struct, tag="document"):
    source: TextSource | Base64Source | UrlSource
    title: str | None = None
    context: str | None = None


class ToolReference(Struct, tag="tool_reference"):
    tool_name: str


class Thinking(Struct, tag="thinking"):
    thinking: str


class RedactedThinking(Struct, tag="redacted_thinking"):
    """Only Anthropic can read it."""


class ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Object


ContentBlock = Text | Image | Document | ToolReference


class ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[ContentBlock] | None = None
    is_error: bool | None = None


AnyBlock = ContentBlock | Thinking | RedactedThinking | ToolUse | ToolResult


class AnthropicMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[AnyBlock]


_decode_message = msgspec.json.Decoder(AnthropicMessage).decode


def translate_message(json: bytes) -> Translated:
    message = _decode_message(json)
    blocks: list[AnyBlock] = (
        [Text(message.content)] if isinstance(message.content, str) else message.content
    )
    match message.role:
        case "system":
            return translated("system", system_messages(blocks))
        case "user":
            return translated("user", _user_messages(blocks))
        case "assistant":
            return translated("assistant", [_assistant_message(blocks)])


def system_messages(blocks: list[AnyBlock]) -> list[Object]:
    """One message, or none if the billing line was all that it said."""
    parts = []
    for block in blocks:
        if isinstance(block, Text) and _BILLING_START in block.text:
            block = Text(_BILLING_LINE.sub("", block.text))
        if block != Text(""):
            parts.append(_part(block))
    return [{"role": "system", "content": content_of(parts)}] if parts else []


def _user_messages(blocks: list[AnyBlock]) -> list[Object]:
    """Each result is a message of its own, and they come first, next to their calls."""
    messages = [_tool_message(block) for block in blocks if isinstance(block, ToolResult)]
    parts = [_part(block) for block in blocks if not isinstance(block, ToolResult)]
    if parts or not messages:
        messages.append({"role": "user", "content": content_of(parts)})
    return messages


def _tool_message(result: ToolResult) -> Object:
    if isinstance(result.content, str):
        parts = [text_part(result.content)]
    else:
        parts = [_part(block) for block in result.content or ()]
    if result.is_error:
        # A chat has no field for this, so the text says it.
        if not parts or parts[0]["type"] != "text":
            parts.insert(0, text_part("Error"))
        elif not parts[0]["text"].lower().startswith("error"):
            parts[0] = text_part(f"Error: {parts[0]['text']}")
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content_of(parts)}


def _assistant_message(blocks: list[AnyBlock]) -> Object:
    parts = []
    reasoning = ""
    calls = []
    for block in blocks:
        if isinstance(block, Thinking):
            reasoning += block.thinking
        elif isinstance(block, ToolUse):
            calls.append(tool_call(block.id, block.name, block.input))
        elif not isinstance(block, RedactedThinking):
            parts.append(_part(block))
    message: Object = {"role": "assistant", "content": content_of(parts)}
    if reasoning:
        message["reasoning"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message


def _part(block: AnyBlock) -> Object:
    match block:
        case Text(text) | ToolReference(text):
            return text_part(text)
        case Document(TextSource(text), title, context):
            return text_part("\n\n".join(filter(None, (title, context, text))))
        case Image(Base64Source(media_type, data)):
            return image_part(f"data:{media_type};base64,{data}")
        case Image(UrlSource(url)):
            return image_part(url)
        case Document():
            raise ValueError("it has a document that is not plain text. Send the text.")
    raise ValueError(f"its role cannot have a {block.__struct_config__.tag} block.")
