"""Building a chat's messages and tools, for the protocols that spell them otherwise."""

from collections.abc import Sequence
from urllib.parse import quote

from msgspec import Struct

from tokenlane.chat.message_cache import JsonTools
from tokenlane.server.api.fields import Object
from tokenlane.server.parts import encode
from tokenlane.server.routing import Call

IGNORED_TOOLS_HEADER = "x-tokenlane-ignored-tools"
_MAX_HEADER_CHARS = 1024


class Translated(Struct, frozen=True):
    """One entry of a protocol's history."""

    # What the entry is, in its protocol's words.
    kind: str
    # The JSON of the chat messages that say the same.
    messages: tuple[bytes, ...]

    def __sizeof__(self) -> int:
        return 200 + sum(map(len, self.messages))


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


def name_ignored_tools(call: Call, names: Sequence[str]) -> None:
    """A hosted tool is one that the vendor's server would run. The prompt leaves those out."""
    if names:
        value = ", ".join(quote(name, safe="") for name in names)[:_MAX_HEADER_CHARS]
        call.reply_headers.append((IGNORED_TOOLS_HEADER.encode(), value.rstrip().encode()))
