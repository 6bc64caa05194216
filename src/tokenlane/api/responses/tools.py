"""The tools of a Responses request, as a chat's functions."""

from typing import NamedTuple

import msgspec
from msgspec import Struct

from tokenlane.api.fields import Object
from tokenlane.api.json_parts import encode
from tokenlane.api.translation import function_tool, only_allowed, tools_json
from tokenlane.chat.messages.conversation import JsonTools
from tokenlane.errors import InvalidInput
from tokenlane.tools import ToolChoice

# Models know only functions, so a tool that takes free text is one with this parameter.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputFormat(Struct):
    syntax: str = ""
    definition: str = ""


class ResponsesTool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None
    # That of a custom tool.
    format: InputFormat | None = None
    # Those of a namespace.
    tools: list[Object] = []


class Origin(NamedTuple):
    """How the client knows a function of the prompt."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Tools(Struct, frozen=True):
    json: JsonTools | None
    # By the names in the prompt.
    origins: dict[str, Origin]
    ignored: tuple[str, ...]
    # The JSON of the tools that are in effect, which each response repeats.
    echo: bytes

    def __sizeof__(self) -> int:
        return 300 * (1 + len(self.origins)) + 2 * len(self.echo) + sum(map(len, self.ignored))


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def translate_tools(json: bytes) -> Tools:
    functions: list[Object] = []
    origins: dict[str, Origin] = {}
    ignored = []
    echo = []

    def add(tool: ResponsesTool, namespace: str | None) -> None:
        name = flat_name(namespace, tool.name)
        if not tool.name or name in origins:
            raise ValueError(f"each tool needs a name of its own, and one has {name!r:.100}.")
        origins[name] = Origin(tool.name, namespace, tool.type == "custom")
        functions.append(_function(tool, name))

    for fields in msgspec.json.decode(json, type=list[Object] | None) or ():
        if fields.get("type") not in ("function", "custom", "namespace"):
            ignored.append(str(fields.get("type")))
            continue
        tool = msgspec.convert(fields, ResponsesTool)
        if tool.type == "namespace":
            for member in msgspec.convert(tool.tools, list[ResponsesTool]):
                add(member, tool.name)
        else:
            add(tool, None)
        required = ("description", "parameters", "strict") if tool.type == "function" else ()
        echo.append(dict.fromkeys(required) | fields)
    return Tools(tools_json(functions), origins, tuple(ignored), encode(echo))


def choose(tools: Tools, choice: str | Object | None) -> tuple[JsonTools | None, ToolChoice | None]:
    """The tools for the prompt, and the chat's `tool_choice`."""
    match choice:
        case None | str():
            return tools.json, choice
        case {"type": "allowed_tools", "tools": list(allowed)}:
            names = set(filter(None, map(_chosen_name, allowed)))
            return only_allowed(tools.json, names), str(choice.get("mode") or "auto")
    if name := _chosen_name(choice):
        return tools.json, {"type": "function", "function": {"name": name}}
    raise InvalidInput(
        f"tool_choice forces {choice.get('type')!r:.100}, and this server runs no tools. Name a "
        "function or a custom tool.",
        param="tool_choice",
    )


def _chosen_name(choice: object) -> str | None:
    match choice:
        case {"type": "function" | "custom", "name": str(name), "namespace": str(namespace)}:
            return flat_name(namespace, name)
        case {"type": "function" | "custom", "name": str(name)}:
            return name
    return None


def _function(tool: ResponsesTool, name: str) -> Object:
    if tool.type != "custom":
        return function_tool(name, tool.description, tool.parameters, tool.strict)
    lines = [tool.description] if tool.description else []
    if tool.format and tool.format.definition:
        lines.append(f"The input must follow this {tool.format.syntax} grammar:")
        lines.append(tool.format.definition)
    return function_tool(name, "\n".join(lines) or None, _FREE_TEXT, None)
