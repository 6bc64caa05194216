"""A request's tools and `tool_choice`, in OpenAI's shape, and the types of their arguments."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from tokenlane.errors import InvalidInput
from tokenlane.schemas import Schema, reached

# Either `{"function": {"name": ...}}` or the function alone. Any other keys are the caller's.
Tool = dict[str, Any]
# "none", "auto", "required", or `{"function": {"name": ...}}`.
ToolChoice = str | dict[str, Any]
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_DECLARED = {"integer": "number", **{name: name for name in _TYPE_NAMES.values()}}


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


def is_strict(tool: Tool) -> bool:
    return function_of(tool).get("strict") is True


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


def free_text_schema(text: Schema) -> Schema:
    """Models know only functions, so a custom tool, which takes free text, has these parameters."""
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}


def free_text_arguments(text: object) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def free_text_of(arguments: str) -> str:
    """A custom tool's input. A model may give its one string another name."""
    try:
        fields = msgspec.json.decode(arguments, type=dict[str, Any])
    except (ValueError, RecursionError):
        return arguments
    texts = [value for value in fields.values() if isinstance(value, str)]
    if isinstance(text := fields.get("input"), str):
        return text
    return texts[0] if len(texts) == 1 else arguments


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "")


class DeclaredTools:
    """A prompt's tools, by name. Many replies call none, so nothing is read until it is needed."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self._tools = tools
        self._by_name: dict[str, Any] = {}
        self._keys: dict[str, frozenset[str] | None] = {}

    @property
    def _schemas(self) -> dict[str, Any]:
        if not self._by_name:
            for tool in self._tools:
                self._by_name[tool_name(tool)] = function_of(tool).get("parameters")
        return self._by_name

    def __contains__(self, name: str) -> bool:
        return name in self._schemas

    def __iter__(self) -> Iterator[str]:
        return iter(self._schemas)

    def keys_of(self, name: str) -> frozenset[str]:
        return self._listed_keys(name) or frozenset()

    def lists_its_keys(self, name: str) -> bool:
        """Whether the tool has `properties`, and does not invite other keys."""
        if self._listed_keys(name) is None:
            return False
        return not self._schemas[name].get("additionalProperties")

    def types_of(self, name: str, key: str) -> list[str]:
        """The JSON types of one argument. There are none where the schema does not say."""
        return self.types_at(name, (key,))

    def types_at(self, name: str, path: Iterable[str | int]) -> list[str]:
        """The same for a value inside the arguments, found by its keys and its indices."""
        schemas = self._schemas_at(name, path)
        return sorted({found for schema in schemas for found in _types(schema)} - {""})

    def wants_integer(self, name: str, path: Iterable[str | int]) -> bool:
        """Whether the value there may be an integer, and no other number."""
        declared = [schema.get("type") for schema in self._schemas_at(name, path)]
        types = [each for kind in declared for each in (kind if type(kind) is list else [kind])]
        return "integer" in types and "number" not in types

    def _schemas_at(self, name: str, path: Iterable[str | int]) -> list[dict[str, Any]]:
        root = self._schemas.get(name)
        schemas = reached([root], root)
        for step in path:
            inner = _members(schemas, step) if isinstance(step, str) else _items(schemas, step)
            schemas = reached(inner, root)
        return schemas

    def _listed_keys(self, name: str) -> frozenset[str] | None:
        if name in self._keys:
            return self._keys[name]
        root = self._schemas.get(name)
        if root is None:
            return None
        keys: frozenset[str] | None = None
        for branch in reached([root], root):
            if isinstance(properties := branch.get("properties"), dict):
                keys = frozenset(properties).union(keys or ())
        self._keys[name] = keys
        return keys


def _members(objects: list[Schema], key: str) -> list[Any]:
    maps = [schema.get("properties") for schema in objects]
    listed = [properties.get(key) for properties in maps if isinstance(properties, dict)]
    if any(schema is not None for schema in listed):
        return listed
    return [schema.get("additionalProperties") for schema in objects]


def _items(arrays: list[Schema], index: int) -> list[Any]:
    found = []
    for schema in arrays:
        rest = schema.get("items")
        # Older drafts list a tuple's schemas under `items`.
        first = _list(schema.get("prefixItems")) or _list(rest)
        found.append(first[index] if 0 <= index < len(first) else rest)
    return found


def _types(schema: Schema) -> Iterator[str]:
    declared = schema.get("type")
    for name in _list(declared) or [declared]:
        yield _DECLARED.get(str(name), "")
    if declared is None:
        yield from map(type_name, _list(schema.get("enum")))
    if "const" in schema:
        yield type_name(schema["const"])
    if schema.get("nullable"):
        yield "null"


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
