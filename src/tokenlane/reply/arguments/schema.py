"""What the tools' schemas say of their arguments. A schema is a caller's, and may be anything."""

from collections.abc import Iterable, Iterator
from typing import Any

# References can form a circle.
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


class DeclaredTools:
    """A prompt's tools, by name. Many replies call none, so nothing is read until it is needed."""

    def __init__(self, tools: Iterable[Any]) -> None:
        self._tools = tools
        self._by_name: dict[str, Any] = {}
        self._keys: dict[str, frozenset[str] | None] = {}

    @property
    def _schemas(self) -> dict[str, Any]:
        if not self._by_name:
            for tool in self._tools:
                function = _get(tool, "function") or tool
                self._by_name[str(_get(function, "name"))] = _get(function, "parameters")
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
        return not _get(self._schemas[name], "additionalProperties")

    def types_of(self, name: str, key: str) -> list[str]:
        """The JSON types of one argument. There are none where the schema does not say."""
        return self.types_at(name, (key,))

    def types_at(self, name: str, path: Iterable[str | int]) -> list[str]:
        """The same for a value inside the arguments, found by its keys and its indices."""
        root = self._schemas.get(name)
        schemas = _branches(root, [root])
        for step in path:
            inner = _members(schemas, step) if isinstance(step, str) else _items(schemas, step)
            schemas = _branches(root, [schema for schema in inner if schema])
        return sorted({found for schema in schemas for found in _types(schema)} - {""})

    def _listed_keys(self, name: str) -> frozenset[str] | None:
        if name in self._keys:
            return self._keys[name]
        root = self._schemas.get(name)
        if root is None:
            return None
        keys: frozenset[str] | None = None
        for branch in _branches(root, [root]):
            if isinstance(properties := _get(branch, "properties"), dict):
                keys = frozenset(properties).union(keys or ())
        self._keys[name] = keys
        return keys


def _branches(root: Any, schemas: list[Any]) -> list[Any]:
    """Some schemas, and all that their unions and references lead to."""
    for schema in schemas:
        if len(schemas) > _MAX_SCHEMAS:
            break
        if isinstance(schema, dict):
            for union in ("anyOf", "oneOf", "allOf"):
                if union in schema:
                    schemas += _list(schema[union])
            if isinstance(reference := schema.get("$ref"), str):
                schemas.append(_follow(root, reference))
    return schemas


def _members(objects: list[Any], key: str) -> list[Any]:
    listed = [_get(_get(schema, "properties"), key) for schema in objects]
    if any(schema is not None for schema in listed):
        return listed
    return [_get(schema, "additionalProperties") for schema in objects]


def _items(arrays: list[Any], index: int) -> list[Any]:
    found = []
    for schema in arrays:
        rest = _get(schema, "items")
        # Older drafts list a tuple's schemas under `items`.
        first = _list(_get(schema, "prefixItems")) or _list(rest)
        found.append(first[index] if 0 <= index < len(first) else rest)
    return found


def _types(schema: Any) -> Iterator[str]:
    declared = _get(schema, "type")
    for name in _list(declared) or [declared]:
        yield _DECLARED.get(str(name), "")
    if declared is None:
        yield from map(type_name, _list(_get(schema, "enum")))
    if isinstance(schema, dict) and "const" in schema:
        yield type_name(schema["const"])
    if _get(schema, "nullable"):
        yield "null"


def _follow(root: Any, reference: str) -> Any:
    for step in reference.split("/")[1:]:
        root = _get(root, step.replace("~1", "/").replace("~0", "~"))
    return root


def _get(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
