"""The OpenAPI document, made from the table of routes."""

import re
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from types import UnionType
from typing import Any, get_args

import msgspec

from tokenlane.api.errors import ErrorResponse, error_body
from tokenlane.api.fields import Object
from tokenlane.api.reading import Fields
from tokenlane.api.route import Call, Route
from tokenlane.once import Once


def with_openapi(routes: Sequence[Route], root_path: str) -> list[Route]:
    """The routes, and one that describes them."""
    document = Once(lambda: _document(routes) | {"servers": [{"url": root_path or "/"}]})

    async def openapi(call: Call, _: None) -> Object:
        return document()

    return [*routes, Route("GET", "/openapi.json", openapi, public=True)]


def _document(routes: Sequence[Route]) -> Object:
    types = [
        ErrorResponse,
        Object,
        *(t for r in routes for t in _choices(r.request) + _choices(r.response)),
    ]
    found, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    _add_refused_fields(Fields, components)
    schemas = dict(zip(types, found, strict=True))
    paths: Object = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    _number_repeated_ids(paths)
    return {
        "openapi": "3.1.0",
        "info": {"title": "tokenlane", "version": version("tokenlane")},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _number_repeated_ids(paths: Object) -> None:
    """Several paths may share a handler, and each operation needs an id of its own."""
    seen: Counter[str] = Counter()
    for methods in paths.values():
        for operation in methods.values():
            name = operation["operationId"]
            seen[name] += 1
            if seen[name] > 1:
                operation["operationId"] = f"{name}_{seen[name]}"


def _add_refused_fields(kind: type[Fields], components: Object) -> None:
    """To the schemas of a class and its subclasses, which also allow fields that nobody defines."""
    if schema := components.get(kind.__name__):
        del schema["additionalProperties"]
        for name, refusal in kind.refused.items():
            where = "Generation refuses it" if refusal.is_for_other_servers else "It is refused"
            description = f"{where}, unless its value asks for nothing. {refusal.advice}"
            schema["properties"][name] = {"description": description.strip()}
    for subclass in kind.__subclasses__():
        _add_refused_fields(subclass, components)


def _choices(kind: Any) -> tuple[Any, ...]:
    """The members of a union. msgspec describes a union of structs only if they are tagged."""
    if kind is None:
        return ()
    return get_args(kind) if isinstance(kind, UnionType) else (kind,)


def _operation(route: Route, schemas: dict[Any, Object]) -> Object:
    def as_json(kind: Any) -> Object:
        choices = [schemas[choice] for choice in _choices(kind)]
        return {"application/json": {"schema": {"anyOf": choices} if choices[1:] else choices[0]}}

    content: Object = {media_type: {} for media_type in route.media_types}
    if route.response is not None:
        content |= as_json(route.response)
    # A route of another API gives errors in that API's shape.
    error = ErrorResponse if route.error_body is error_body else Object
    operation: Object = {
        "operationId": route.handler.__name__,
        "summary": route.handler.__doc__ or "",
        # The empty entry stands for a server that was started without a key.
        "security": [] if route.public else [{}, {"apiKey": []}],
        "responses": {
            "200": {"description": "Success.", "content": content},
            "default": {"description": "An error.", "content": as_json(error)},
        },
    }
    for name in re.findall(r"\{(\w+)\}", route.path):
        parameter = {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        operation.setdefault("parameters", []).append(parameter)
    if route.request is not None:
        operation["requestBody"] = {"required": True, "content": as_json(route.request)}
    return operation
