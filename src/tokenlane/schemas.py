"""The one place that walks a JSON schema, and follows its references.

A schema is a caller's, and may be anything. What is malformed is passed over here, and it is left
to a grammar's compiler to name it.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# The keywords under which more schemas stand: by their names, or else alone or in a list.
BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
NESTED = (
    *("anyOf", "oneOf", "allOf", "prefixItems", "items"),
    *("additionalItems", "additionalProperties", "propertyNames"),
)
# References can form a circle.
_MOST_REACHED = 64


def places(schema: Schema) -> Iterator[tuple[Any, str | int, str]]:
    """For each schema directly inside this one: its container, its key there, and its pointer."""
    for keyword in NESTED:
        if isinstance(listed := schema.get(keyword), list | tuple):
            for index in range(len(listed)):
                yield listed, index, f"/{keyword}/{index}"
        elif keyword in schema:
            yield schema, keyword, f"/{keyword}"
    for keyword in BY_NAME:
        if isinstance(named := schema.get(keyword), dict):
            for name in named:
                step = str(name).replace("~", "~0").replace("/", "~1")
                yield named, name, f"/{keyword}/{step}"


def located(schema: Any, pointer: str = "#") -> Iterator[tuple[str, Schema]]:
    """A schema and all those inside it. Values, such as those of an enum, are not schemas.

    A caller may change a schema when it is given, and the walk goes on into the result.
    """
    if isinstance(schema, dict):
        yield pointer, schema
        for container, key, step in places(schema):
            yield from located(container[key], pointer + step)


def subschemas(schema: Any) -> Iterator[Schema]:
    return (inner for _, inner in located(schema))


def resolved(schema: Any, root: Any) -> Any:
    """What a schema's `$ref` points to, or None. A schema that has none stands for itself."""
    if not (isinstance(schema, dict) and isinstance(schema.get("$ref"), str)):
        return schema
    start, *steps = unquote(schema["$ref"]).split("/")
    found = root if start == "#" else None
    for step in steps:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def conditions(schema: Schema, root: Any) -> Iterator[list[Any]]:
    """Besides the schema's own keywords, a value must fit one schema of each of these lists."""
    if isinstance(schema.get("$ref"), str):
        yield [resolved(schema, root)]
    if isinstance(each := schema.get("allOf"), list):
        yield from ([inner] for inner in each)
    for union in ("anyOf", "oneOf"):
        if isinstance(schema.get(union), list):
            yield schema[union]


def reached(schemas: list[Any], root: Any) -> list[Schema]:
    """Some schemas, and all that their unions and references lead to."""
    found = [schema for schema in schemas if isinstance(schema, dict)]
    for schema in found:
        if len(found) > _MOST_REACHED:
            break
        for branches in conditions(schema, root):
            found += [branch for branch in branches if isinstance(branch, dict)]
    return found


def move_under(schema: Schema, name: str) -> None:
    """Change a schema so that its references still hold when it stands at `#/$defs/name`."""
    for keyword in ("$schema", "$id"):
        schema.pop(keyword, None)
    for inner in subschemas(schema):
        if isinstance(target := inner.get("$ref"), str) and target.split("/")[0] == "#":
            inner["$ref"] = f"#/$defs/{name}{target[1:]}"
