"""From a protocol's messages and tools to those of a `Chat`, which are in OpenAI's shape."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Struct

from tokenlane.api.fields import Object
from tokenlane.api.json_parts import encode
from tokenlane.api.route import Call
from tokenlane.chat.messages.conversation import JsonMessages, JsonTools, decode
from tokenlane.chat.renderer import cache_of
from tokenlane.errors import InvalidInput
from tokenlane.generation.request import Chat
from tokenlane.tools import check_tools, tool_name

IGNORED_TOOLS_HEADER = "x-tokenlane-ignored-tools"
_MAX_HEADER_CHARS = 1024

T = TypeVar("T")


class NamedFunction(Struct):
    name: str


class AllowedTool(Struct):
    function: NamedFunction


class AllowedTools(Struct):
    """What a `tool_choice` of the type "allowed_tools" holds."""

    tools: list[AllowedTool]
    mode: Literal["auto", "required"] = "auto"


class Translated(Struct, frozen=True):
    """One entry of a protocol's history."""

    # What the entry is, in its protocol's words.
    kind: str
    # The JSON of the chat messages that say the same.
    messages: tuple[bytes, ...]

    def __sizeof__(self) -> int:
        return 200 + sum(map(len, self.messages))


class Translator:
    """A client sends its whole history with each turn, so a translation is cached by its JSON.

    A translation is a function of the bytes alone, with a name that no other has. Its result is
    shared, and never changes. It tells its size by `__sizeof__`, and a `ValueError` is the client's
    fault.
    """

    def __init__(self, call: Call, cache_salt: str | None) -> None:
        self._cache = cache_of(call.model.renderer, call.model.salt_for(cache_salt))

    def one(self, translate: Callable[[bytes], T], json: bytes, param: str) -> T:
        return self._cache.one(translate.__name__, json, lambda: _checked(translate, json, param))

    def each(self, translate: Callable[[bytes], T], items: list[bytes], param: str) -> list[T]:
        def translate_at(index: int) -> T:
            return _checked(translate, items[index], f"{param}[{index}]")

        return self._cache.each(translate.__name__, items, translate_at)


def _checked(translate: Callable[[bytes], T], json: bytes, param: str) -> T:
    try:
        return translate(json)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{param} is not valid: {error!s:.300}", param=param) from None


def read_chat_fields(
    body: Any, size: int, *, wants_offsets: bool = False, wants_spellings: bool = False
) -> Chat:
    """For a body in OpenAI's shape with vLLM's additions, which needs no translation."""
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


def translated(kind: str, messages: Sequence[Object]) -> Translated:
    return Translated(kind, tuple(map(encode, messages)))


def text_part(text: str) -> Object:
    return {"type": "text", "text": text}


def image_part(url: str) -> Object:
    return {"type": "image_url", "image_url": {"url": url}}


def content_of(parts: list[Object]) -> str | list[Object]:
    """A lone text is a string, as a chat client would send it."""
    if not parts:
        return ""
    if len(parts) == 1 and parts[0]["type"] == "text":
        return str(parts[0]["text"])
    return parts


def tool_call(call_id: str, name: str, arguments: object) -> Object:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(
    name: str, description: str | None, parameters: Object | None, strict: bool | None
) -> Object:
    """The keys are in OpenAI's order, since templates write them out as they come."""
    function = {
        "name": name,
        "description": description,
        "parameters": parameters,
        "strict": strict or None,
    }
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given}


def tools_json(tools: list[Object]) -> JsonTools | None:
    return JsonTools(encode(tools)) if tools else None


def only_allowed(tools: JsonTools | None, names: set[str]) -> JsonTools | None:
    """The tools that a `tool_choice` of the type "allowed_tools" leaves in the prompt."""
    offered = check_tools(decode(tools or b"null", "tools")) or []
    if unknown := names - set(map(tool_name, offered)):
        raise InvalidInput(
            f"tool_choice allows {min(unknown)!r:.100}, which is not among the tools.",
            param="tool_choice",
        )
    return tools_json([tool for tool in offered if tool_name(tool) in names])


def name_ignored_tools(call: Call, names: Sequence[str]) -> None:
    """A hosted tool is one that the vendor's server would run. The prompt leaves those out."""
    if names:
        value = ", ".join(quote(name, safe="") for name in names)[:_MAX_HEADER_CHARS]
        call.reply_headers.append((IGNORED_TOOLS_HEADER.encode(), value.rstrip().encode()))
