"""A chat in OpenAI's shape with vLLM's additions, which needs no translation.

Its messages and functions go to the template as they are. The classes of a message only account
for its fields, and the renderer checks their values.
"""

from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tokenlane.api.fields import IMAGE_OPTIONS, Object
from tokenlane.api.json_parts import encode
from tokenlane.api.reading import Fields, NoEffect, Reader, Unread, empty_or, refusing
from tokenlane.api.toolbox import Offer, Toolbox, custom_tool, tools_of
from tokenlane.chat.messages.conversation import JsonMessages, JsonTools, decode
from tokenlane.errors import InvalidInput
from tokenlane.generation.request import Chat
from tokenlane.tools import check_tools, tool_name


class ImageUrl(Fields):
    refused = IMAGE_OPTIONS

    url: Any = None
    detail: NoEffect = None
    content_hash: NoEffect = None


class ChatPart(Fields):
    refused = refusing("modalities", unless=empty_or("image"))

    type: Any = None
    text: Any = None
    refusal: Any = None
    thinking: Any = None
    image_url: str | ImageUrl | None = None
    image: Any = None
    url: Any = None
    detail: NoEffect = None
    uuid: NoEffect = None
    cache_control: NoEffect = None
    prompt_cache_breakpoint: NoEffect = None


class CalledFunction(Fields):
    name: Any = None
    arguments: Any = None


class ChatCall(Fields):
    id: Any = None
    type: Any = None
    function: CalledFunction | None = None
    index: NoEffect = None


class ChatMessage(Fields):
    refused = (
        refusing("audio", advice="Send its transcript as the content.")
        | refusing("prefix", advice="Set continue_final_message.")
        | refusing("tools", advice="List them in the request's tools.")
        | refusing("task")
    )

    role: Any = None
    content: str | list[str | ChatPart] | None = None
    name: Any = None
    refusal: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    thinking: Any = None
    tool_calls: list[ChatCall] | None = None
    tool_call_id: Any = None
    function_call: Any = None
    annotations: NoEffect = None
    phase: NoEffect = None
    cache_control: NoEffect = None


class Named(Struct):
    name: str


class AllowedTool(Struct):
    function: Named | None = None
    custom: Named | None = None

    @property
    def name(self) -> str:
        named = self.function or self.custom
        return named.name if named else ""


class AllowedTools(Struct):
    """What a `tool_choice` of the type "allowed_tools" holds."""

    tools: list[AllowedTool]
    mode: Literal["auto", "required"] = "auto"


class CustomGrammar(Struct):
    syntax: str = ""
    definition: str = ""


class CustomFormat(Struct):
    type: Literal["text", "grammar"] = "text"
    grammar: CustomGrammar | None = None

    def __post_init__(self) -> None:
        if self.type == "grammar" and self.grammar is None:
            raise ValueError("a format of this type needs a grammar")


class CustomTool(Struct):
    name: str
    description: str | None = None
    format: CustomFormat | None = None


_MESSAGES = Reader[ChatMessage](ChatMessage, "messages")


def read_chat_fields(
    body: Any, size: int, *, wants_offsets: bool = False, wants_spellings: bool = False
) -> Chat:
    tools = None if body.tools is None else JsonTools(body.tools)
    choice = body.tool_choice
    kind = choice.get("type") if type(choice) is dict else None
    variables = body.chat_template_kwargs
    if body.documents is not None:
        variables = {**(variables or {}), "documents": body.documents}
    chat = Chat(
        messages=JsonMessages(map(bytes, body.messages)),
        check_fields=_check_fields,
        tools=tools,
        tool_choice=choice,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        reasoning_effort=body.reasoning_effort,
        template_kwargs=variables,
        chat_template=body.chat_template,
        cache_salt=body.cache_salt,
        size=size,
        add_special_tokens=bool(body.add_special_tokens),
        wants_offsets=wants_offsets,
        wants_spellings=wants_spellings,
    )
    # Searching the bytes is far quicker than decoding them, and most chats have only functions.
    if kind in ("allowed_tools", "custom") or (tools and tools.rfind(b'"custom"') >= 0):
        return _with_tools_translated(chat)
    return chat


def _with_tools_translated(chat: Chat) -> Chat:
    """Custom tools become functions, and "allowed_tools" bars the others."""
    given = decode(chat.tools or b"null", "tools")
    choice = chat.tool_choice
    has_custom = isinstance(given, list) and any(map(_is_custom, given))
    if not has_custom and not isinstance(choice, dict):
        return chat  # The word stood elsewhere, such as in an enum.
    if has_custom:
        check_tools([tool["custom"] if _is_custom(tool) else tool for tool in given])
    else:
        check_tools(given)
    try:
        tools = tools_of(map(_offer, given or ()))
    except ValueError as error:
        raise InvalidInput(f"tools is not valid: {error!s:.300}", param="tools") from None
    toolbox = Toolbox(tools)
    match choice:
        case {"type": "allowed_tools", **fields}:
            try:
                allowed = msgspec.convert(fields.get("allowed_tools"), AllowedTools)
            except msgspec.ValidationError as error:
                raise InvalidInput(
                    f"tool_choice.allowed_tools is not valid: {error!s:.300}", param="tool_choice"
                ) from None
            toolbox.allow_only([tool.name for tool in allowed.tools])
            choice = allowed.mode
        case {"type": "custom", "custom": {"name": name}}:
            choice = {"type": "function", "function": {"name": name}}
    chat = replace(chat, tools=tools.json, tool_choice=choice, input_patterns=tools.patterns)
    return toolbox.given_to(chat)


def _is_custom(tool: object) -> bool:
    return isinstance(tool, dict) and tool.get("type") == "custom" and "custom" in tool


def _offer(tool: Object) -> Offer:
    if not _is_custom(tool):
        return Offer(tool_name(tool), encode(tool))
    custom = msgspec.convert(tool["custom"], CustomTool)
    grammar = (custom.format and custom.format.grammar) or CustomGrammar()
    return custom_tool(custom.name, custom.description, grammar.syntax, grammar.definition)


def _check_fields(message: Object, read_by_template: frozenset[str]) -> tuple[str, ...]:
    """The fields that are ignored. The renderer calls this for a message that is new to it."""
    try:
        msgspec.convert(message, ChatMessage)
    except msgspec.ValidationError:
        unread = Unread()
        own = read_by_template.difference(ChatMessage.__struct_fields__)
        _MESSAGES.take_out(encode({key: message[key] for key in message if key not in own}), unread)
        return tuple(unread.ignored)
    return ()
