"""Anthropic's messages and their blocks, as a chat's messages."""

import re
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from tokenlane.api.content import Content
from tokenlane.api.fields import Object
from tokenlane.api.json_parts import encode
from tokenlane.api.messages.tools import offer_of
from tokenlane.api.reading import Fields, NoEffect, Reader, empty_or, refusing
from tokenlane.api.toolbox import Change
from tokenlane.api.translation import Translated, as_json, content_of, tool_call, unsealed
from tokenlane.errors import InvalidInput
from tokenlane.generation.mending import file_part, image_part, text_part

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


class ContentSource(Fields, tag="content"):
    content: str | list[Any]


class FileSource(Fields, tag="file"):
    file_id: str


class Image(Block, tag="image"):
    refused = refusing("transformations", unless=empty_or({"oversized_image": "downsize"}))

    source: Base64Source | UrlSource | FileSource


class Document(Block, tag="document"):
    refused = refusing("citations", unless=empty_or({"enabled": False}))

    source: TextSource | ContentSource | Base64Source | UrlSource | FileSource
    title: str | None = None
    context: str | None = None


class ToolReference(Block, tag="tool_reference"):
    tool_name: str | None = None
    # SGLang takes this in place of `tool_name`.
    name: str | None = None
    id: NoEffect = None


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


class ServerToolUse(ToolUse, tag="server_tool_use"):
    pass


class McpToolUse(ToolUse, tag="mcp_tool_use"):
    server_name: str = ""


class ToolResult(Block, tag="tool_result"):
    tool_use_id: str
    content: Any = None
    is_error: bool | None = None
    status: Literal["running", "completed", "failed"] | None = None
    toolset_name: NoEffect = None


class ToolAddition(Block, tag="tool_addition"):
    tool: Object


class ToolRemoval(Block, tag="tool_removal"):
    tool: Object


class Compaction(Block, tag="compaction"):
    content: str | None = None
    tool_changes: list[ToolAddition | ToolRemoval] | None = None
    encrypted_content: NoEffect = None
    signature: NoEffect = None


class Other(Struct):
    """A block that has no class here, or that does not fit its class."""

    fields: Any


AnyBlock = (
    Text
    | Image
    | Document
    | ToolReference
    | Thinking
    | RedactedThinking
    | ToolUse
    | ServerToolUse
    | McpToolUse
    | ToolResult
    | ToolAddition
    | ToolRemoval
    | Compaction
)
# These need no class, since a line for each of their fields says all.
_WRITTEN_OUT = ("search_result", "browser_state")
# These tell of Anthropic's servers, and nothing of the conversation.
_LEFT_OUT = ("fallback", "mcp_tool_listing")


class TurnConfig(Fields):
    effort: str | None = None


class AnthropicMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[Raw] | None = None
    # Only a system message has these two.
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None


class Effects(Struct, frozen=True):
    """What a message does to the request, besides saying something. Few do anything."""

    # The reasoning effort from here on.
    effort: str | None
    tool_changes: tuple[Change, ...]


class Entry(Translated, frozen=True):
    """Its kind is its role, or "results" for a message that ends with the results of calls."""

    # Whether the next user's message takes it out of the prompt.
    is_temporary: bool = False
    effects: Effects | None = None

    def __sizeof__(self) -> int:
        changes = self.effects.tool_changes if self.effects else ()
        return super().__sizeof__() + sum([change.__sizeof__() for change in changes])


_MESSAGES = Reader[AnthropicMessage](AnthropicMessage, "messages")
_BLOCKS = Reader[AnyBlock](AnyBlock, "messages.content")


def translate_message(json: bytes) -> Entry:
    turn = _Turn()
    try:
        message = _MESSAGES.read(json, turn.unread)
    except msgspec.ValidationError as error:
        said = turn.misfit(msgspec.json.decode(json, type=Object), error)
        return Entry("user", as_json([said]), turn.refusal, ignored=turn.ignored)
    effort = message.output_config.effort if message.output_config else None
    is_temporary = message.clear_at == "next_user_message"
    if message.role != "system" and (effort or is_temporary):
        raise ValueError("only a system message can have clear_at or output_config.")
    if message.content is None and not effort:
        raise ValueError("it has no content.")
    content = message.content or []
    blocks = [Text(content)] if isinstance(content, str) else list(map(turn.block, content))
    kind: str = message.role
    if kind == "system":
        turn.add_system(blocks)
    elif kind == "assistant":
        turn.add_assistant(blocks)
        kind = "results" if turn.messages[-1]["role"] == "tool" else kind
    else:
        turn.add_user(blocks)
        kind = "results" if turn.messages[0]["role"] == "tool" else kind
    effects = Effects(effort, tuple(turn.changes)) if effort or turn.changes else None
    messages = as_json(turn.messages)
    return Entry(kind, messages, turn.refusal, is_temporary, effects, ignored=turn.ignored)


def translate_without_thinking(json: bytes) -> Entry:
    entry = translate_message(json)
    messages = [msgspec.json.decode(message) for message in entry.messages]
    for message in messages:
        message.pop("reasoning", None)
    return replace(entry, messages=as_json(messages))


def system_messages(blocks: list[Text]) -> list[Object]:
    """One message, or none if the billing line was all that it said."""
    texts = [_without_billing(block.text) for block in blocks]
    parts = [text_part(text) for text in texts if text]
    return [{"role": "system", "content": content_of(parts)}] if parts else []


def _without_billing(text: str) -> str:
    return _BILLING_LINE.sub("", text) if _BILLING_START in text else text


class _Turn(Content):
    """The chat messages that say the same as one of Anthropic's."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[Object] = []
        self.changes: list[Change] = []

    def block(self, json: bytes | Raw) -> AnyBlock | Other:
        try:
            return _BLOCKS.read(json, self.unread)
        except msgspec.ValidationError:
            return Other(msgspec.json.decode(json))
        except InvalidInput as error:
            # A field that is refused asks for nothing once its message has been answered.
            self.refusal = str(error).removesuffix(".")
            name = str(error.param).rpartition(".")[2]
            self.unread.ignore(str(error.param))
            fields = msgspec.json.decode(json)
            if name not in fields:
                return Other(fields)
            return self.block(encode({key: fields[key] for key in fields if key != name}))

    def known(self, fields: Object) -> list[Object] | None:
        if fields.get("type") in ("text", "image", "document", "tool_reference"):
            return self._parts_of(self.block(encode(fields)))
        return None

    def add_system(self, blocks: Sequence[AnyBlock | Other]) -> None:
        parts = []
        for block in blocks:
            if not isinstance(block, Text):
                parts += self._parts_of(block)
            elif text := _without_billing(block.text):
                parts.append(text_part(text))
        if parts or self.changes:
            self.messages.append({"role": "system", "content": content_of(parts)})

    def add_user(self, blocks: Sequence[AnyBlock | Other]) -> None:
        """Each result is a message of its own, and they come first, next to their calls."""
        others = []
        for block in blocks:
            if isinstance(block, ToolResult):
                self._add_result(block)
            else:
                others.append(block)
        if others or not self.messages:
            parts = [part for block in others for part in self._parts_of(block)]
            self.messages.append({"role": "user", "content": content_of(parts)})

    def add_assistant(self, blocks: Sequence[AnyBlock | Other]) -> None:
        """The result of a tool that Anthropic ran stands inside the turn, and so divides it."""
        stretch: list[AnyBlock | Other] = []
        for block in blocks:
            if result := _as_result(block):
                if stretch:
                    self._add_stretch(stretch)
                self._add_result(result)
                stretch = []
            else:
                stretch.append(block)
        if stretch or not self.messages:
            self._add_stretch(stretch)

    def _add_stretch(self, blocks: Sequence[AnyBlock | Other]) -> None:
        parts = []
        reasoning = ""
        calls = []
        for block in blocks:
            if isinstance(block, Thinking):
                reasoning += block.thinking or unsealed(block.signature)
            elif isinstance(block, McpToolUse):
                calls.append(tool_call(block.id, f"{block.server_name}__{block.name}", block.input))
            elif isinstance(block, ToolUse):
                calls.append(tool_call(block.id, block.name, block.input))
            else:
                parts += self._parts_of(block)
        message: Object = {"role": "assistant", "content": content_of(parts)}
        if reasoning:
            message["reasoning"] = reasoning
        if calls:
            message["tool_calls"] = calls
        self.messages.append(message)

    def _add_result(self, result: ToolResult) -> None:
        parts = self._content(result.content)
        # A chat has no fields for these two, so the text says them.
        if result.is_error or result.status == "failed":
            if not parts or parts[0]["type"] != "text":
                parts.insert(0, text_part("Error"))
            elif not parts[0]["text"].lower().startswith("error"):
                parts[0] = text_part(f"Error: {parts[0]['text']}")
        elif result.status == "running":
            parts.append(text_part("The call is still running."))
        message = {"role": "tool", "tool_call_id": result.tool_use_id, "content": content_of(parts)}
        self.messages.append(message)

    def _content(self, content: object) -> list[Object]:
        if isinstance(content, str):
            return [text_part(content)]
        if isinstance(content, Other):
            return self.written(content.fields)
        if not isinstance(content, list):
            return self.bare(content)
        return [part for item in content for part in self._parts_of(self.block(encode(item)))]

    def _parts_of(self, block: AnyBlock | Other) -> list[Object]:
        match block:
            case Text(text):
                return [text_part(text)]
            case Image(Base64Source(media_type, data)):
                return [image_part(f"data:{media_type};base64,{data}")]
            case Image(UrlSource(url)):
                return [image_part(url)]
            case Image():
                return [self.note("image")]
            case Document():
                return self._document(block)
            case ToolReference(str(name)) | ToolReference(name=str(name)):
                self.changes.append(Change("add", name, place=len(self.messages)))
                return []
            case ToolAddition() | ToolRemoval():
                return self._change_tools(block)
            case Compaction(summary, changes):
                parts = [text_part(summary)] if summary else []
                return parts + [part for each in changes or () for part in self._change_tools(each)]
            case RedactedThinking():
                self.ignore("redacted_thinking")
                return []
            case Other({"type": str(kind)}) if kind in _LEFT_OUT:
                self.ignore(kind)
                return []
            case Other({"type": str(kind)} as fields) if kind in _WRITTEN_OUT:
                return self.written(fields)
            case Other(fields):
                return self.unknown(fields)
        # It is in a role that cannot have it.
        return self.unknown(msgspec.to_builtins(block))

    def _document(self, document: Document) -> list[Object]:
        match document.source:
            case TextSource(text):
                parts = [text_part(text)]
            case ContentSource(content):
                parts = self._content(content)
            case Base64Source(media_type, data):
                parts = [
                    file_part(f"data:{media_type};base64,{data}", None) or self.note("document")
                ]
            case UrlSource(url):
                parts = [self.note("document", None if url.startswith("data:") else url)]
            case _:
                parts = [self.note("document")]
        texts = [document.title, document.context]
        if parts and parts[0]["type"] == "text":
            texts.append(parts.pop(0)["text"])
        return [text_part("\n\n".join(filter(None, texts))), *parts]

    def _change_tools(self, block: ToolAddition | ToolRemoval) -> list[Object]:
        place = len(self.messages)
        match block:
            case ToolRemoval({"type": "tool_reference", "name": str(name)}):
                self.changes.append(Change("remove", name, place=place))
            case ToolAddition({"type": "tool_reference", "name": str(name)}):
                self.changes.append(Change("add", name, place=place))
            case ToolAddition({"definition": dict(definition)}):
                try:
                    offer = offer_of(encode(definition), self.unread)
                except ValueError:
                    return [self.note("tool_addition", definition.get("name"))]
                if offer:
                    offer = replace(offer, is_deferred=False)
                    self.changes.append(Change("add", offer.name, offer, place))
                else:
                    self.ignore_tool(str(definition.get("name") or definition.get("type")))
            case _:
                self.ignore_tool(str(block.tool.get("server_name") or block.tool.get("type")))
        return []


def _as_result(block: AnyBlock | Other) -> ToolResult | None:
    match block:
        case ToolResult():
            return block
        case Other({"tool_use_id": str(call_id)} as fields):
            content = {key: value for key, value in fields.items() if key != "is_error"}
            return ToolResult(call_id, Other(content), is_error=bool(fields.get("is_error")))
    return None
