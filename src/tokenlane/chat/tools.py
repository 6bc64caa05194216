"""A request's tools, in the shape that one template reads."""

from typing import Any

from tokenlane.chat.templates.probe import Message, Traits
from tokenlane.errors import InvalidInput


def tools_for_template(tools: list[Message] | None, traits: Traits) -> list[Message] | None:
    if tools is None:
        return [] if traits.needs_tool_list else None
    if not traits.tools:
        raise InvalidInput(
            "This chat template lacks tools: it would ignore them. Leave them out, or use a "
            "template that takes them.",
            param="tools",
        )
    return tools


def in_full(tool: Message) -> Message:
    """OpenAI lets a tool omit descriptions and parameters. Some templates fail without them."""
    function = _described(tool.get("function", tool))
    parameters = function.get("parameters") or {}
    if type(parameters) is dict and type(known := parameters.get("properties") or {}) is dict:
        properties = {name: _described(schema) for name, schema in known.items()}
        function["parameters"] = {"type": "object", **parameters, "properties": properties}
    return {"type": "function", **(tool if "function" in tool else {}), "function": function}


def _described(item: Any) -> Any:
    return item | {"description": item.get("description") or ""} if type(item) is dict else item
