"""Anthropic's messages and their blocks, as a chat's messages."""

import re
from typing import Literal

import msgspec
from msgspec.structs import replace

from tokenlane.api.fields import Object
from tokenlane.api.reading import Fields, NoEffect, Reader, Unread, empty_or, refusing
from tokenlane.api.translation import (
    Translated,
    as_json,
    content_of,
    image_part,
    text_part,
    tool_call,
    unsealed,
)

# Claude Code opens its system text with this line. It changes with each request, so in a prompt
# it would defeat every prefix cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
_BILLING_START = "x-anthropic-billing-header:"


class Block(Fields, kw_only=True):
    cache_control: NoEffect = None


class Text(Block, tag="text"):
    text: str
    citations: NoEffect = None


class Base64Source(Fields, tag="base64"):
    media_type: str
    data: str


class UrlSource(Fields, tag="url"):
    url: str


class TextSource(Fields, tag="text"):
    data: str
    media_type: NoEffect = None


class Image(Block, tag="image"):
    refused = refusing("transformations", unless=empty_or({"oversized_image": "downsize"}))

    source: Base64Source | UrlSource


class Document(Block, tag="document"):
    refused = refusing("citations", unless=empty_or({"enabled": False}))

    source: TextSource | Base64Source | UrlSource
    title: str | None = None
    context: str | None = None


class ToolReference(Block, tag="tool_reference"):
    tool_name: str


class Thinking(Block, tag="thinking"):
    thinking: str
    # It holds the reasoning, if the client asked not to be shown that.
    signature: str | None = None


class RedactedThinking(Block, tag="redacted_thinking"):
    data: NoEffect = None


class ToolUse(Block, tag="tool_use"):
    id: str
    name: str
    input: Object
    caller: NoEffect = None
    toolset_name: NoEffect = None


ContentBlock = Text | Image | Document | ToolReference


class ToolResult(Block, tag="tool_result"):
    tool_use_id: str
    content: str | list[ContentBlock] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None
    toolset_name: NoEffect = None


AnyBlock = ContentBlock | Thinking | RedactedThinking | ToolUse | ToolResult


class TurnConfig(Fields):
    effort: str | None = None


class AnthropicMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[AnyBlock] | None = None
    # Only a system message has these two.
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None


class Entry(Translated, frozen=True):
    """Its kind is its role, or "results" for a user's message that answers calls."""

    # Whether the next user's message takes it out of the prompt.
    is_temporary: bool = False
    # The reasoning effort from here on.
    effort: str | None = None


_MESSAGES = Reader[AnthropicMessage](AnthropicMessage, "messages")


def translate_message(json: bytes) -> Entry:
    unread = Unread()
    message = _MESSAGES.read(json, unread)
    effort = message.output_config.effort if message.output_config else None
    is_temporary = message.clear_at == "next_user_message"
    if message.role != "system" and (effort or is_temporary):
        raise ValueError("only a system message can have clear_at or output_config.")
    if message.content is None and not effort:
        raise ValueError("it has no content.")
    content = message.content or []
    blocks: list[AnyBlock] = [Text(content)] if isinstance(content, str) else content
    kind: str = message.role
    if kind == "system":
        messages = system_messages(blocks)
    elif kind == "assistant":
        messages = [_assistant_message(blocks)]
    else:
        messages = _user_messages(blocks)
        kind = "results" if messages[0]["role"] == "tool" else kind
    return Entry(kind, as_json(messages), is_temporary, effort, ignored=tuple(unread.ignored))


def translate_without_thinking(json: bytes) -> Entry:
    entry = translate_message(json)
    messages = [msgspec.json.decode(message) for message in entry.messages]
    for message in messages:
        message.pop("reasoning", None)
    return replace(entry, messages=as_json(messages))


def system_messages(blocks: list[AnyBlock]) -> list[Object]:
    """One message, or none if the billing line was all that it said."""
    parts = []
    for block in blocks:
        if isinstance(block, Text) and _BILLING_START in block.text:
            block = Text(_BILLING_LINE.sub("", block.text))
        if not isinstance(block, Text) or block.text:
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
    if result.is_error or result.status == "failed":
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
            reasoning += block.thinking or unsealed(block.signature)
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
