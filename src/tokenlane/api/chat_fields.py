"""A chat in OpenAI's shape with vLLM's additions, which needs no translation.

Its messages and tools go to the template as they are. The classes here only account for the
fields of a message, and the renderer checks their values.
"""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from tokenlane.api.fields import IMAGE_OPTIONS, Object
from tokenlane.api.json_parts import encode
from tokenlane.api.reading import Fields, NoEffect, Reader, Unread, empty_or, refusing
from tokenlane.api.translation import only_allowed
from tokenlane.chat.messages.conversation import JsonMessages, JsonTools
from tokenlane.errors import InvalidInput
from tokenlane.generation.request import Chat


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


class NamedFunction(Struct):
    name: str


class AllowedTool(Struct):
    function: NamedFunction


class AllowedTools(Struct):
    """What a `tool_choice` of the type "allowed_tools" holds."""

    tools: list[AllowedTool]
    mode: Literal["auto", "required"] = "auto"


_MESSAGES = Reader[ChatMessage](ChatMessage, "messages")


def read_chat_fields(
    body: Any, size: int, *, wants_offsets: bool = False, wants_spellings: bool = False
) -> Chat:
    tools = None if body.tools is None else JsonTools(body.tools)
    choice = body.tool_choice
    if type(choice) is dict and choice.get("type") == "allowed_tools":
        try:
            allowed = msgspec.convert(choice.get("allowed_tools"), AllowedTools)
        except msgspec.ValidationError as error:
            raise InvalidInput(
                f"tool_choice.allowed_tools is not valid: {error!s:.300}", param="tool_choice"
            ) from None
        tools = only_allowed(tools, {tool.function.name for tool in allowed.tools})
        choice = allowed.mode
    variables = body.chat_template_kwargs
    if body.documents is not None:
        variables = {**(variables or {}), "documents": body.documents}
    return Chat(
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
