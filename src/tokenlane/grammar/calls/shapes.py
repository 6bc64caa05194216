"""A JSON schema, as alternatives that each have one type or one value.

Where a grammar cannot be exact it takes more than the schema does, and never less. The finished
value is then validated.
"""

from typing import Any, NamedTuple

from tokenlane.grammar.calls.tree import Inexpressible
from tokenlane.schemas import Schema, conditions, subschemas

_TYPES = ("string", "number", "boolean", "null", "array", "object")
# These hold for the values that have a type, wherever in a union they are written.
_CONSTRAINTS = frozenset(
    {
        *("type", "enum", "const", "pattern", "format", "minLength", "maxLength", "multipleOf"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
        *("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
        *("properties", "required", "additionalProperties", "patternProperties"),
        *("minProperties", "maxProperties"),
    }
)
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")
_MAX_DEPTH = 16
_MAX_SHAPES = 256


class Member(NamedTuple):
    key: str
    schema: Any
    is_required: bool


def shapes(schema: Any, root: Schema) -> list[Schema]:
    """Each has a `const`, or else one `type`. What stands inside them is left as it is."""
    found: list[Schema] = []
    for plain in _without_unions(schema, root, _MAX_DEPTH):
        declared = plain.get("type", _TYPES)
        types = [declared] if isinstance(declared, str) else declared
        if "const" in plain or "enum" in plain:
            values = [plain["const"]] if "const" in plain else plain["enum"]
            found += [{"const": value} for value in values if _has_type(value, types)]
            continue
        for name in types:
            if name == "boolean":
                found += [{"const": True}, {"const": False}]
            else:
                found.append({"const": None} if name == "null" else plain | {"type": name})
    return found


def members(shape: Schema) -> tuple[list[Member], Any]:
    """An object's listed members, and the schema of any others, which is False for none."""
    properties = shape.get("properties", {})
    required = shape.get("required", ())
    others = shape.get("additionalProperties", True)
    if by_pattern := shape.get("patternProperties"):
        others = {"anyOf": [*by_pattern.values(), others]}
    schemas = properties | {key: others for key in required if key not in properties}
    listed = [Member(key, schema, key in required) for key, schema in schemas.items()]
    return [member for member in listed if member.schema is not False], others


def closed(schema: Schema) -> Schema:
    """An object gets no key that it does not list, unless its schema invites others."""
    listed = schema.get("properties")
    is_plain = not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
    if listed and is_plain and all(key in listed for key in schema.get("required", ())):
        return {"additionalProperties": False, **schema}
    return schema


def standalone(schema: Any, root: Schema) -> Schema:
    """A part of a schema, with what its references need."""
    if not isinstance(schema, dict):
        return {}
    if any("$ref" in part for part in subschemas(schema)):
        return schema | {"$defs": root["$defs"]}
    return schema


def _without_unions(schema: Any, root: Schema, depth: int) -> list[Schema]:
    if schema is None:
        raise Inexpressible("one of its references is no JSON pointer")
    if not isinstance(schema, dict):
        return [{}] if schema else []
    if not depth:
        raise Inexpressible("its unions and references are nested too deeply")
    found = [{key: value for key, value in schema.items() if key in _CONSTRAINTS}]
    for branches in conditions(schema, root):
        ways = [way for branch in branches for way in _without_unions(branch, root, depth - 1)]
        found = [_both(first, second) for first in found for second in ways]
        if len(found) > _MAX_SHAPES:
            raise Inexpressible(f"it has over {_MAX_SHAPES} alternatives")
    return found


def _both(first: Schema, second: Schema) -> Schema:
    """Of two keywords that cannot be joined, such as patterns, the second is kept."""
    merged = first | second
    for key in first.keys() & second.keys():
        values = first[key], second[key]
        if key == "required":
            merged[key] = [*first[key], *second[key]]
        elif key == "properties":
            shared = first[key].keys() & second[key].keys()
            joined = {name: {"allOf": [first[key][name], second[key][name]]} for name in shared}
            merged[key] = first[key] | second[key] | joined
        elif key == "type":
            merged[key] = _common_types(*values)
        elif key == "enum":
            merged[key] = [value for value in first[key] if value in second[key]]
        elif key in _LOWER_BOUNDS + _UPPER_BOUNDS:
            merged[key] = max(values) if key in _LOWER_BOUNDS else min(values)
        elif key in ("items", "additionalProperties") and list not in map(type, values):
            merged[key] = False if False in values else {"allOf": list(values)}
    return merged


def _common_types(first: str | list[str], second: str | list[str]) -> list[str]:
    names = [[each] if isinstance(each, str) else each for each in (first, second)]
    # Every integer is a number.
    wide = [{*each, "integer"} if "number" in each else set(each) for each in names]
    common = wide[0] & wide[1]
    return sorted(common - {"integer"} if "number" in common else common)


def _has_type(value: object, types: Any) -> bool:
    match value:
        case bool():
            return "boolean" in types
        case int():
            return "integer" in types or "number" in types
        case float():
            return "number" in types or (value.is_integer() and "integer" in types)
        case str():
            return "string" in types
        case list():
            return "array" in types
        case dict():
            return "object" in types
    return "null" in types
