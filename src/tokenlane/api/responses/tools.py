"""The tools of a Responses request, as a chat's functions."""

import json
from collections.abc import Container
from typing import NamedTuple

import msgspec

from tokenlane.api.fields import Object
from tokenlane.api.json_parts import encode
from tokenlane.api.reading import Fields, NoEffect, Reader, Unread, refusing
from tokenlane.api.translation import (
    Translation,
    allows_direct_calls,
    check_allowed,
    described,
    function_tool,
    tools_json,
)
from tokenlane.chat.messages.conversation import JsonTools
from tokenlane.errors import InvalidInput
from tokenlane.tools import ToolChoice

# Models know only functions, so a tool that takes free text is one with this parameter.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputFormat(Fields):
    type: str = "text"
    syntax: str = ""
    definition: str = ""


class CallableTool(Fields, rename={"is_async": "async"}):
    refused = refusing("allowed_callers", advice='Allow "direct".', unless=allows_direct_calls)

    type: str
    name: str = ""
    description: str | None = None
    parameters: Object | None = None
    output_schema: Object | None = None
    strict: bool | None = None
    # That of a custom tool.
    format: InputFormat | None = None
    defer_loading: NoEffect = None
    is_async: NoEffect = None


class ResponsesTool(CallableTool):
    # Those of a namespace.
    tools: list[CallableTool] | None = None


class Origin(NamedTuple):
    """How the client knows a function of the prompt."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Tools(Translation, frozen=True):
    json: JsonTools | None
    # By the names in the prompt.
    origins: dict[str, Origin]
    hosted: tuple[str, ...]
    # The JSON of the tools that are in effect, which each response repeats.
    echo: bytes

    def __sizeof__(self) -> int:
        own = 300 * len(self.origins) + 2 * len(self.echo) + sum(map(len, self.hosted))
        return super().__sizeof__() + own


_TOOLS = Reader[ResponsesTool](ResponsesTool, "tools")


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def translate_tools(tools: bytes, allowed: Container[str] | None = None) -> Tools:
    functions: list[Object] = []
    origins: dict[str, Origin] = {}
    hosted = []
    echo = []
    unread = Unread()
    for fields in msgspec.json.decode(tools, type=list[Object] | None) or ():
        if fields.get("type") not in ("function", "custom", "namespace"):
            hosted.append(str(fields.get("type")))
            continue
        tool = _TOOLS.read(encode(fields), unread)
        is_namespace = tool.type == "namespace"
        namespace = tool.name if is_namespace else None
        # A namespace's description can be long, so only its first function has it.
        note = None
        if is_namespace and tool.description:
            note = f"About all the {flat_name(namespace, '*')} tools: {tool.description}"
        members = tool.tools if is_namespace else [tool]
        for member in members or ():
            name = flat_name(namespace, member.name)
            if not member.name or name in origins:
                raise ValueError(f"each tool needs a name of its own, and one has {name!r:.100}.")
            origins[name] = Origin(member.name, namespace, member.type == "custom")
            if allowed is None or name in allowed:
                functions.append(_function(member, name, note))
                note = None
        required = ("description", "parameters", "strict") if tool.type == "function" else ()
        echo.append(dict.fromkeys(required) | fields)
    ignored = tuple(unread.ignored)
    return Tools(tools_json(functions), origins, tuple(hosted), encode(echo), ignored=ignored)


def choose(tools: Tools, choice: str | Object | None) -> tuple[JsonTools | None, ToolChoice | None]:
    """The tools for the prompt, and the chat's `tool_choice`."""
    match choice:
        case None | str():
            return tools.json, choice
        case {"type": "allowed_tools", "tools": list(allowed)}:
            names = set(filter(None, map(_chosen_name, allowed)))
            check_allowed(names, tools.origins)
            return translate_tools(tools.echo, names).json, str(choice.get("mode") or "auto")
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


def _function(tool: CallableTool, name: str, note: str | None) -> Object:
    if tool.type != "custom":
        result = None
        if tool.output_schema:
            schema = json.dumps(tool.output_schema, ensure_ascii=False)
            result = f"Its result is JSON with this schema: {schema}"
        description = described(note, tool.description, result)
        return function_tool(name, description, tool.parameters, tool.strict)
    lines = [tool.description] if tool.description else []
    if tool.format and tool.format.definition:
        lines.append(f"The input must follow this {tool.format.syntax} grammar:")
        lines.append(tool.format.definition)
    return function_tool(name, described(note, "\n".join(lines) or None), _FREE_TEXT, None)
