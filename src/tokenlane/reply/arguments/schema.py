"""Which JSON types a tool's schema allows for one argument."""

from collections.abc import Iterable
from typing import Any

_MAX_SCHEMAS = 64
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


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "")


def parameters_by_name(tools: Iterable[Any]) -> dict[str, Any]:
    functions = (_get(tool, "function") or tool for tool in tools)
    return {str(_get(function, "name")): _get(function, "parameters") for function in functions}


def allowed_types(parameters: Any, key: str) -> list[str]:
    """Empty where the schema does not say. A schema is a caller's, so it may have any shape."""
    schemas = [_get(_get(parameters, "properties"), key)]
    types: set[str] = set()
    for count, schema in enumerate(schemas):
        if count == _MAX_SCHEMAS:  # References can form a circle.
            break
        declared = _get(schema, "type")
        types.update(_DECLARED.get(str(name), "") for name in _list(declared) or [declared])
        if declared is None:
            types.update(map(type_name, _list(_get(schema, "enum"))))
        if isinstance(schema, dict) and "const" in schema:
            types.add(type_name(schema["const"]))
        if _get(schema, "nullable"):
            types.add("null")
        for union in ("anyOf", "oneOf", "allOf"):
            schemas += _list(_get(schema, union))
        if isinstance(reference := _get(schema, "$ref"), str):
            schemas.append(_follow(parameters, reference))
    return sorted(types - {""})


def _follow(root: Any, reference: str) -> Any:
    for step in reference.split("/")[1:]:
        root = _get(root, step)
    return root


def _get(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
