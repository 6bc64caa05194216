"""Tools as the TypeScript declarations that Kimi K2.5 and later were trained on.

The text must be what Moonshot's tokenizer gives the template, so its quirks are kept: Python's
spelling of `True` and `None`, strings with no escapes, and the keywords that it leaves out. Where
that tokenizer cannot write some schema, the template writes all the tools as JSON.

Schemas are walked here and not by `schemas.py`, because references are written by name and never
followed, and because the order in which definitions are met decides the text.
"""

import json
from typing import Any

from tokenlane.schemas import Schema
from tokenlane.tools import Tool

_INDENT = "  "
# The name of a tool's whole schema, if that refers to itself.
_ROOT = "parameters"
# For each type, the keywords that are shown in a comment, in their order there.
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
# How each type is written where a schema lists several.
_LISTED_TYPES = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "null": "null",
    "object": "{}",
    "array": "Array<any>",
}
_ENUM_VALUES = {"string": (str,), "number": (int, float), "integer": (int,), "boolean": (bool,)}


class _Unwritable(Exception):
    """A schema that has no TypeScript form."""


def as_typescript(tools: list[Tool]) -> str:
    """The tools' keys must be sorted. The text is empty if they cannot all be written."""
    try:
        # A tool of another type belongs to Moonshot's own service, and is not declared.
        functions = [tool["function"] for tool in tools if tool["type"] == "function"]
        declarations = [_Declaration().of(function) for function in functions]
    except (_Unwritable, TypeError, AttributeError, KeyError):
        # A caller's schema may lack a key, or have a value of any type in any place.
        return ""
    if not declarations:
        return ""
    return "\n".join(["# Tools\n\n## functions\nnamespace functions {", *declarations, "}\n"])


class _Declaration:
    """Writes one tool."""

    def __init__(self) -> None:
        # The `$defs` of all the objects that have been met so far.
        self._definitions: dict[str, Any] = {}
        self._refers_to_root = False

    def of(self, function: dict[str, Any]) -> str:
        parameters = function.get("parameters") or {}
        argument = self._object(parameters, "")
        lines = []
        if self._refers_to_root:
            argument = _ROOT
            fields = self._fields(parameters, _INDENT)
            lines.append(f"interface {_ROOT} {_braced(list(fields.values()), '')}")
        for name, schema in list(self._definitions.items()):
            lines.append(f"{_description(schema, '')}interface {name} {self._type(schema, '')}")
        signature = f"type {function['name']} = (_: {argument}) => any;"
        return "\n".join([*lines, _description(function, "") + signature])

    def _type(self, schema: Any, indent: str) -> str:
        if isinstance(schema, bool):
            return "any" if schema else "null"
        if schema == {}:
            return "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(branch, indent) for branch in schema["anyOf"])
        if "enum" in schema:
            return _enum(schema)
        match schema["type"]:
            case list(names):
                return " | ".join(_LISTED_TYPES[name] for name in names)
            case "object":
                return self._object(schema, indent)
            case "array":
                return self._array(schema.get("items") or {}, indent)
            case "integer":
                return "number"
            case name:
                return str(name)

    def _reference(self, target: str) -> str:
        if target == "#":
            self._refers_to_root = True
            return _ROOT
        name = target.rpartition("/")[2]
        if not (target.startswith("#/$defs/") and isinstance(self._definitions.get(name), dict)):
            raise _Unwritable
        return name

    def _object(self, schema: Schema, indent: str) -> str:
        inner = indent + _INDENT
        self._definitions.update((schema.get("$defs") or {}).items())
        others = schema.get("additionalProperties")
        last = []
        if others is not None:
            if not isinstance(others, bool | dict):
                raise _Unwritable
            other_type = "never" if others is False else self._type(others, inner)
            last.append(f"{inner}[k: string]: {other_type}")
        fields = self._fields(schema, inner)
        required = _required(schema)
        names = sorted(fields, key=lambda name: name not in required)
        return _braced([fields[name] for name in names] + last, indent)

    def _fields(self, schema: Schema, indent: str) -> dict[str, str]:
        """The text of each property, by its name."""
        required = _required(schema)
        fields = {}
        for name, inner in schema.get("properties", {}).items():
            comments = _comments(inner, indent) + _default(inner, indent)
            mark = "" if name in required else "?"
            fields[name] = f"{comments}{indent}{name}{mark}: {self._type(inner, indent)}"
        return fields

    def _array(self, items: Any, indent: str) -> str:
        inner = indent + _INDENT
        if comments := _comments(items, inner):
            return f"Array<\n{comments}{inner}{self._type(items, inner)}\n{indent}>"
        return f"Array<{self._type(items, indent)}>"


def _required(schema: Schema) -> set[Any]:
    return set(schema.get("required", ())) if "properties" in schema else set()


def _braced(fields: list[str], indent: str) -> str:
    if not fields:
        return "{}"
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}"


def _enum(schema: Schema) -> str:
    kind = schema.get("type")
    if isinstance(kind, list):
        # It may have one type, or one and null.
        if len(kind) != 1 and not (len(kind) == 2 and "null" in kind):
            raise _Unwritable
        kind = kind[-1] if kind[0] == "null" else kind[0]
    allowed = _ENUM_VALUES.get(str(kind), object)
    values = schema["enum"]
    if not all(value is None or isinstance(value, allowed) for value in values):
        raise _Unwritable
    return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)


def _comments(schema: Any, indent: str) -> str:
    """The lines that give a schema's description and its bounds."""
    if isinstance(schema, bool):
        return ""
    text = _description(schema, indent)
    if schema.keys().isdisjoint(("$ref", "anyOf", "enum")):
        keywords = _BOUNDS.get(str(schema.get("type")), ())
        if bounds := [f"{key}: {schema[key]}" for key in keywords if key in schema]:
            text += f"{indent}// {', '.join(bounds)}\n"
    return text


def _description(described: dict[str, Any], indent: str) -> str:
    description = described.get("description")
    lines = description.split("\n") if description else []
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)


def _default(schema: Any, indent: str) -> str:
    value = None if isinstance(schema, bool) else schema.get("default")
    if value is None:
        return ""
    is_scalar = isinstance(value, bool | int | float)
    text = str(value) if is_scalar else json.dumps(value, ensure_ascii=False)
    return f"{indent}// Default: {text}\n"
