"""Tool calls as a JSON list, under a JSON schema: the one grammar that every engine has."""

import re
from typing import Any

from tokenlane.constraints.grammar import checked_source
from tokenlane.constraints.refusals import Unsupported
from tokenlane.constraints.schemas import subschemas
from tokenlane.errors import InvalidInput
from tokenlane.plain import plain_copy
from tokenlane.service.request import Grammar
from tokenlane.tool_definitions import Tool, function_of, tool_name

Object = dict[str, Any]


def calls_schema(tools: list[Tool], answer: Grammar | None, *, single: bool) -> Object:
    """A schema for a list of calls to the tools, or else for the `answer`, if there is one."""
    definitions = {}
    calls = []
    for index, tool in enumerate(tools):
        key = f"tool{index}"
        definitions[key] = _moved({"type": "object", **_parameters(tool)}, key)
        calls.append(_call(tool_name(tool), key))
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1}
    if single:
        schema["maxItems"] = 1
    if answer:
        definitions["answer"] = _moved(_object_schema(answer), "answer")
        schema = {"anyOf": [schema, {"$ref": "#/$defs/answer"}]}
    return schema | {"$defs": definitions}


def in_terms_of_tools(refusal: str, tools: list[Tool]) -> str:
    """A refusal names a place in the schema of all calls, where a client knows only its tools."""
    found = re.search(r" at #/\$defs/tool(\d{1,9})(?=[/:])", refusal)
    if not found or int(found[1]) >= len(tools):
        return refusal
    name = tool_name(tools[int(found[1])])
    return f"The parameters of the tool {name!r:.130} cannot be used at #{refusal[found.end() :]}"


def _parameters(tool: Object) -> Object:
    parameters = function_of(tool).get("parameters")
    if not isinstance(parameters, dict | None):
        raise InvalidInput("A tool's parameters must be a JSON schema object.", param="tools")
    return parameters or {"properties": {}, "additionalProperties": False}


def _call(name: str, key: str) -> Object:
    return {
        "type": "object",
        "properties": {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/{key}"}},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _object_schema(answer: Grammar) -> Object:
    if answer.kind == "json_object":
        return {"type": "object"}
    schema = checked_source("json_schema", answer.source) if answer.kind == "json_schema" else None
    if not isinstance(schema, dict) or not _gives_objects(schema, schema):
        raise Unsupported(
            'Beside tools, structured output must be a schema of the type "object". Use one, or '
            'set tool_choice to "none".',
            param="tool_choice",
        )
    return schema


def _gives_objects(schema: Any, root: Object, depth: int = 3) -> bool:
    """An array could not be told from a list of calls."""
    if not isinstance(schema, dict) or not depth:
        return False
    if "type" in schema:
        return bool(schema["type"] == "object")
    choices = schema.get("anyOf") or schema.get("oneOf")
    match str(schema.get("$ref")).split("/"):
        case ["#", section, name] if isinstance(root.get(section), dict):
            choices = [root[section].get(name)]
    return isinstance(choices, list) and all(_gives_objects(c, root, depth - 1) for c in choices)


def _moved(schema: Object, key: str) -> Object:
    """A copy whose references still hold when it stands under `$defs`."""
    copy: Object = plain_copy(schema, "tools")
    for name in ("$schema", "$id"):
        copy.pop(name, None)
    for part in subschemas(copy):
        if isinstance(target := part.get("$ref"), str) and target.split("/")[0] == "#":
            part["$ref"] = f"#/$defs/{key}{target[1:]}"
    return copy
