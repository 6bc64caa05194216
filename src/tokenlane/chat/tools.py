"""The tools of a request, and `tool_choice`."""

from typing import Any

from tokenlane.chat.probe import Message, Traits
from tokenlane.errors import InvalidInput


def check_tools(tools: Any) -> list[Message] | None:
    """None if there are none."""
    if tools is None:
        return None
    if not isinstance(tools, list | tuple):
        raise InvalidInput("tools must be a list of tools.", param="tools")
    for index, tool in enumerate(tools):
        function = tool.get("function", tool) if type(tool) is dict else None
        if type(function) is not dict or type(function.get("name")) is not str:
            raise InvalidInput(
                f'tools[{index}] must be an object with a "function" that has a "name".',
                param="tools",
            )
    return list(tools) or None


def tool_name(tool: Message) -> str:
    name: str = tool.get("function", tool)["name"]
    return name


def callable_tools(tools: list[Message] | None, tool_choice: Any) -> list[Message] | None:
    """The tools that the reply may call."""
    if tool_choice is None or tool_choice == "auto":
        return tools
    if tool_choice == "none":
        return None
    function = tool_choice.get("function") if type(tool_choice) is dict else None
    if tool_choice != "required" and type(function) is not dict:
        raise InvalidInput(
            'tool_choice must be "none", "auto", "required" or '
            '{"type": "function", "function": {"name": ...}}.',
            param="tool_choice",
        )
    chosen = [t for t in tools or () if function is None or tool_name(t) == function.get("name")]
    if not chosen:
        raise InvalidInput(
            "tool_choice asks for a tool that is not in tools. Add it there.", param="tool_choice"
        )
    return chosen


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
