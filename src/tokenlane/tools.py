"""The tools that a request offers a model, and `tool_choice`, both in OpenAI's shape."""

from typing import Any

from tokenlane.errors import InvalidInput

# Either `{"function": {"name": ...}}` or the function alone. Any other keys are the caller's.
Tool = dict[str, Any]
# "none", "auto", "required", or `{"function": {"name": ...}}`.
ToolChoice = str | dict[str, Any]


def check_tools(tools: object) -> list[Tool] | None:
    """The tools as a list, or None if there are none."""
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


def function_of(tool: Tool) -> dict[str, Any]:
    function: dict[str, Any] = tool.get("function", tool)
    return function


def tool_name(tool: Tool) -> str:
    name: str = function_of(tool)["name"]
    return name


def callable_tools(tools: list[Tool] | None, tool_choice: ToolChoice | None) -> list[Tool] | None:
    """The tools that the reply may call."""
    if tool_choice is None or tool_choice == "auto":
        return tools
    if tool_choice == "none":
        return None
    if tool_choice == "required":
        chosen = list(tools or ())
    elif type(tool_choice) is dict and type(function := tool_choice.get("function")) is dict:
        chosen = [tool for tool in tools or () if tool_name(tool) == function.get("name")]
    else:
        raise InvalidInput(
            'tool_choice must be "none", "auto", "required" or '
            '{"type": "function", "function": {"name": ...}}.',
            param="tool_choice",
        )
    if not chosen:
        raise InvalidInput(
            "tool_choice asks for a tool that is not in tools. Add it there.", param="tool_choice"
        )
    return chosen
