"""Simpler forms of a request's tools, for a template that fails on them as they are."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from tokenlane.chat.templates.probe import Message
from tokenlane.schemas import places, subschemas


def simpler_forms(tools: list[Message]) -> Iterator[list[Message]]:
    """Forms to try on a template that fails on these tools. Each is further from the original."""
    tools = list(map(in_full, tools))
    yield tools
    for simplify in (_default_as_text, _one_type):
        tools = [_with_each_schema(tool, simplify) for tool in tools]
        yield tools


def in_full(tool: Message) -> Message:
    """OpenAI lets a tool omit descriptions and parameters. Some templates fail without them."""
    function = _described(tool.get("function", tool))
    parameters = function.get("parameters") or {}
    if type(parameters) is dict and type(known := parameters.get("properties") or {}) is dict:
        properties = {name: _described(schema) for name, schema in known.items()}
        function["parameters"] = {"type": "object", **parameters, "properties": properties}
    wrapper = tool if "function" in tool else {}
    return {"type": "function", **wrapper, "function": function}


def _described(item: Any) -> Any:
    return item | {"description": item.get("description") or ""} if type(item) is dict else item


def _with_each_schema(tool: Message, change: Callable[[Message], Message]) -> Message:
    parameters = json.loads(json.dumps(tool["function"]["parameters"]))
    for schema in subschemas(parameters):
        schema.update(change(schema))
        for container, key, _ in places(schema):
            if container[key] is True:  # JSON Schema's way to allow any value.
                container[key] = {}
    return tool | {"function": tool["function"] | {"parameters": parameters}}


def _default_as_text(schema: Message) -> Message:
    """Templates take one of several choices for a string, and add it to their text as it is."""
    has_choices = "enum" in schema or "oneOf" in schema
    if has_choices and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema


def _one_type(schema: Message) -> Message:
    """The schema with a description and exactly one type: the first that it allows besides null."""
    alternatives = schema.get("anyOf") or schema.get("oneOf")
    stated = [schema.get("type")]
    if isinstance(alternatives, list):
        stated += [item.get("type") for item in alternatives if isinstance(item, dict)]
    types = [name for item in stated for name in (item if isinstance(item, list) else [item])]
    fallback = "object" if "properties" in schema or "$ref" in schema else "string"
    chosen = next((name for name in types if name and name != "null"), fallback)
    simple: Message = _described(schema) | {"type": chosen}
    if chosen == "array" and not isinstance(schema.get("items"), dict):
        simple["items"] = {}
    if chosen == "object" and not isinstance(schema.get("additionalProperties"), dict):
        simple["additionalProperties"] = {}
    return simple
