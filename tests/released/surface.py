"""The names that a program can depend on, as plain values: in Python, in a shell and over HTTP."""

import inspect

import typer

import tokenlane
from tokenlane import cli

PROTOCOLS = ("__enter__", "__aenter__", "__len__", "__iter__", "__call__")


def library():
    """The parameters of each public function, class and method. Other members have None."""
    found = {}
    for name in tokenlane.__all__:
        value = getattr(tokenlane, name)
        found[name] = _parameters(value)
        for member in _members(value):
            found[f"{name}.{member}"] = _parameters(getattr(value, member, None))
    return found


def _members(value):
    own = [base for base in getattr(value, "__mro__", ()) if "tokenlane" in base.__module__]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    return [name for name in names if not name.startswith("_") or name in PROTOCOLS]


def _parameters(value):
    if not (inspect.isroutine(value) or inspect.isclass(value)):
        return None
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # An exception that adds nothing to Python's own has no signature.
        return None
    return [[parameter.name, parameter.kind.name, _default(parameter)] for parameter in parameters]


def _default(parameter):
    return None if parameter.default is parameter.empty else repr(parameter.default)


def commands():
    """Each spelling of each command's flags, and the place of each of its arguments."""
    found = {}
    for name, command in typer.main.get_command(cli.app).commands.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        flags = [p for p in command.params if p not in arguments]
        for at, argument in enumerate(arguments):
            found[f"{name} argument {at}"] = {"required": argument.required}
        for flag in flags:
            for spelling in (*flag.opts, *flag.secondary_opts):
                found[f"{name} {spelling}"] = {"takes_value": not flag.is_flag}
    return found


def routes(server):
    """The top-level fields of each route's request."""
    spec = server.get("/openapi.json").json()
    return {
        f"{method.upper()} {path}": sorted(_fields(operation.get("requestBody"), spec))
        for path, methods in spec["paths"].items()
        for method, operation in methods.items()
    }


def _fields(body, spec):
    schemas = [body["content"]["application/json"]["schema"]] if body else []
    fields = set()
    for schema in schemas:
        fields.update(schema.get("properties", ()))
        schemas += schema.get("anyOf", ())
        if "$ref" in schema:
            schemas.append(spec["components"]["schemas"][schema["$ref"].split("/")[-1]])
    return fields
