"""Calls as a JSON list of names and arguments, under a JSON schema."""

from collections.abc import Mapping
from copy import deepcopy

from tokenlane.grammar.calls.shapes import shapes
from tokenlane.grammar.calls.tree import Inexpressible
from tokenlane.grammar.refusals import Unsupported
from tokenlane.schemas import Schema, move_under


def list_schema(tools: Mapping[str, Schema], answer: Schema | None, *, single: bool) -> Schema:
    """A schema for a list of calls to the tools, or else for the `answer`, if there is one."""
    definitions = {f"tool{index}": schema for index, schema in enumerate(tools.values())}
    calls = [_call(name, key) for name, key in zip(tools, definitions, strict=True)]
    schema: Schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1}
    if single:
        schema["maxItems"] = 1
    if answer is not None:
        _check_gives_objects(answer)
        definitions["answer"] = answer
        schema = {"anyOf": [schema, {"$ref": "#/$defs/answer"}]}
    definitions = {key: deepcopy(inner) for key, inner in definitions.items()}
    for key, inner in definitions.items():
        move_under(inner, key)
    return schema | {"$defs": definitions}


def _call(name: str, key: str) -> Schema:
    return {
        "type": "object",
        "properties": {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/{key}"}},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _check_gives_objects(answer: Schema) -> None:
    """An array could not be told from a list of calls."""
    try:
        gives_objects = answer.get("type") == "object" or all(
            shape.get("type") == "object" for shape in shapes(answer, answer)
        )
    except Inexpressible:
        gives_objects = False
    if not gives_objects:
        raise Unsupported(
            'Beside tools, structured output must be a schema of the type "object". Use one, or '
            'set tool_choice to "none".',
            param="tool_choice",
        )
