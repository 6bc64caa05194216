"""The tools of a Responses request, as a chat's functions."""

import json
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from tokenlane.api.content import Content
from tokenlane.api.fields import Object
from tokenlane.api.json_parts import encode
from tokenlane.api.reading import Fields, NoEffect, Reader, refusing
from tokenlane.api.responses.built_in import BUILT_IN
from tokenlane.api.toolbox import Offer, Toolbox, Tools, custom_tool, tools_of
from tokenlane.api.translation import allows_direct_calls, described, function_tool
from tokenlane.errors import InvalidInput
from tokenlane.tools import ToolChoice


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
    defer_loading: bool | None = None
    is_async: NoEffect = None


class ResponsesTool(CallableTool):
    # Those of a namespace.
    tools: list[CallableTool] | None = None
    # Those of a search, and of a shell.
    execution: str | None = None
    environment: Object | None = None


_TOOLS = Reader[ResponsesTool](ResponsesTool, "tools")


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def translate_tools(tools: bytes) -> Tools:
    content = Content()
    offers: list[Offer] = []
    echo = []
    has_search = False
    for fields in msgspec.json.decode(tools, type=list[Object] | None) or ():
        offers += offers_of(fields, content)
        if _is_hosted(fields):
            has_search = has_search or fields.get("type") == "tool_search"
        else:
            required = (
                ("description", "parameters", "strict") if fields["type"] == "function" else ()
            )
            echo.append(dict.fromkeys(required) | fields)
    if len({offer.name for offer in offers}) < len(offers):
        raise ValueError("each tool needs a name of its own.")
    translated = tools_of(offers, content.ignored, has_hosted_search=has_search)
    return replace(translated, echo=encode(echo))


def offers_of(fields: Object, content: Content) -> list[Offer]:
    """A namespace has several, and a hosted tool has none."""
    if _is_hosted(fields):
        content.ignore_tool(str(fields.get("type")))
        return []
    tool = _TOOLS.read(encode(fields), content.unread)
    if tool.tools and tool.type != "namespace":
        raise ValueError(f"tools is not supported in a {tool.type} tool: only a namespace has it.")
    if tool.type in BUILT_IN:
        return [_built_in(tool)]
    if tool.type != "namespace":
        return [_offer(tool, None, None)]
    offers = []
    # A namespace's description can be long, so only its first function has it.
    about = f"About all the {flat_name(tool.name, '*')} tools: {tool.description}"
    note = about if tool.description else None
    for member in tool.tools or ():
        offer = _offer(member, tool.name, note)
        offers.append(replace(offer, is_deferred=True) if tool.defer_loading else offer)
        note = note if offers[-1].is_deferred else None
    return offers


def choose(
    toolbox: Toolbox, choice: str | Object | None
) -> tuple[ToolChoice | None, tuple[bytes, ...]]:
    """The chat's `tool_choice`, and the messages that show the deferred tools which it names."""
    match choice:
        case None | str():
            return choice, ()
        case {"type": "allowed_tools", "tools": list(allowed)}:
            names = [name for entry in allowed for name in _allowed_names(toolbox.offers, entry)]
            messages = toolbox.require(names)
            toolbox.allow_only(names)
            return str(choice.get("mode") or "auto"), messages
    name = referred_name(choice)
    if name and (choice["type"] in ("function", "custom") or name in toolbox.offers):
        offer = offer_called(toolbox.offers, name)
        name = offer.name if offer else name
        return {"type": "function", "function": {"name": name}}, toolbox.require([name])
    raise InvalidInput(
        f"tool_choice forces {choice.get('type')!r:.100}, and this server runs no tools. Name one "
        "of the request's tools that the client runs.",
        param="tool_choice",
    )


def referred_name(reference: object) -> str | None:
    """The name of a tool in the prompt, or of a namespace. None for a hosted tool."""
    match reference:
        case {"type": "function" | "custom", "name": str(name), "namespace": str(namespace)}:
            return flat_name(namespace, name)
        case {"type": "function" | "custom" | "namespace", "name": str(name)}:
            return name
        case {"type": str(kind)} if kind in BUILT_IN:
            return kind
    return None


def offer_called(offers: Mapping[str, Offer], name: str) -> Offer | None:
    """A namespace may be left out of a name, or joined by a dot, where only one tool fits."""
    if name in offers:
        return offers[name]
    fitting = [
        offer
        for offer in offers.values()
        if offer.namespace and name in (offer.own_name, f"{offer.namespace}.{offer.own_name}")
    ]
    return fitting[0] if len(fitting) == 1 else None


def _allowed_names(offers: Mapping[str, Offer], entry: Object) -> list[str]:
    name = referred_name(entry)
    if name is None or (entry["type"] in BUILT_IN and name not in offers):
        return []
    if entry["type"] == "namespace":
        return [offer.name for offer in offers.values() if offer.namespace == name] or [name]
    offer = offer_called(offers, name)
    return [offer.name if offer else name]


def _is_hosted(fields: Object) -> bool:
    """Whether only OpenAI's servers or OpenAI's models can use a tool."""
    match fields:
        case {"type": "tool_search"}:
            return fields.get("execution") != "client"
        case {"type": "shell", "environment": {"type": place}}:
            return bool(place != "local")
    return fields.get("type") not in ("function", "custom", "namespace", *BUILT_IN)


def _built_in(tool: ResponsesTool) -> Offer:
    built_in = BUILT_IN[tool.type]
    skills = None
    if listed := (tool.environment or {}).get("skills"):
        written = json.dumps(listed, ensure_ascii=False)
        skills = f"Each of these skills has its instructions in SKILL.md at its path: {written}"
    description = described(tool.description or built_in.description, skills)
    function = function_tool(tool.type, description, tool.parameters or built_in.parameters, None)
    return Offer(tool.type, encode(function), tool.type)


def _offer(tool: CallableTool, namespace: str | None, note: str | None) -> Offer:
    if not tool.name:
        raise ValueError("each tool needs a name of its own.")
    name = flat_name(namespace, tool.name)
    if tool.type == "custom":
        grammar = tool.format or InputFormat()
        description = described(note, tool.description or None)
        offer = custom_tool(name, description, grammar.syntax, grammar.definition)
    else:
        result = None
        if tool.output_schema:
            schema = json.dumps(tool.output_schema, ensure_ascii=False)
            result = f"Its result is JSON with this schema: {schema}"
        description = described(note, tool.description, result)
        offer = Offer(name, encode(function_tool(name, description, tool.parameters, tool.strict)))
    is_deferred = bool(tool.defer_loading)
    return replace(offer, namespace=namespace, own_name=tool.name, is_deferred=is_deferred)
