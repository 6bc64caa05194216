"""A vendor's request types, as fields with sample values. They are typed dicts or pydantic's."""

import base64
import collections.abc
import dataclasses
import functools
import io
import types
import typing
from typing import Any, Literal, NamedTuple

import pydantic
import typing_extensions
from PIL import Image

NO_DEFAULT = object()
WORDS = ["owl", "lark"]
SCHEMAS = [{"type": "object", "properties": {word: {"type": "string"}}} for word in WORDS]


def _picture(size):
    file = io.BytesIO()
    Image.new("RGB", size).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


_PICTURES = [_picture((8, 8)), _picture((9, 8))]
_URLS = [f"data:image/png;base64,{data}" for data in _PICTURES]
_BY_TYPE = {str: WORDS, bool: [True, False], int: [2, 1], float: [0.5, 0.25]}
# For the fields where not just any value of the type is valid, or shows what the field does.
_BY_NAME = {
    "allowed_callers": [["direct"], ["programmatic"]],
    "arguments": ['{"owl": "a"}', '{"owl": "b"}'],
    "budget_tokens": [50, 2],
    "chat_template_kwargs": [{"enable_thinking": False}],
    "data": _PICTURES,
    "ebnf": ['root ::= "owl"'],
    "effort": ["none"],
    "encoding_format": ["base64"],
    "encrypted_content": ["tokenlane:aG9vdA=="],
    "file_data": [f"data:text/plain,{word}" for word in WORDS],
    "definition": [f'start: "{word}"' for word in WORDS],
    "grammar": ['root ::= "owl"'],
    "image_url": _URLS,
    "input_schema": SCHEMAS,
    "json": SCHEMAS,
    "json_schema": ['{"type": "object"}'],
    "logit_bias": [{"7": 1}],
    "parameters": SCHEMAS,
    "schema": SCHEMAS,
    "signature": ["tokenlane:aG9vdA==", ""],
    "thinking": [*WORDS, {"type": "disabled"}],
    "tools": [[{"type": "function", "name": word, "function": {"name": word}}] for word in WORDS],
    "url": _URLS,
}
# An object is of no use without these, even where its class lets them be left out.
_NEEDED = {"type", "name", "content", "text", "thinking", "image_url", "json_schema", "schema"}
_NEEDED |= {"call_id", "tool_name", "tool_use_id", "file_data"}


class Field(NamedTuple):
    name: str
    annotation: Any
    is_required: bool
    default: Any = NO_DEFAULT

    def classes(self):
        """Each class of object that it can hold, and whether that stands in a list."""
        return [(kind, is_listed) for kind, is_listed in _kinds(self.annotation) if is_class(kind)]

    def samples(self):
        """Values that are no object of a class."""
        found = []
        for kind, is_listed in _kinds(self.annotation):
            if not is_class(kind):
                found += [[value] if is_listed else value for value in _values(kind)]
        return _BY_NAME.get(self.name, found) if found else []

    def smallest(self):
        for value in self.samples():
            return value
        # Text is the one kind of content, and of a document, that every model takes.
        kind, is_listed = min(self.classes(), key=lambda each: "Text" not in each[0].__name__)
        return [smallest(kind)] if is_listed else smallest(kind)


def is_class(kind):
    if typing_extensions.is_typeddict(kind) or dataclasses.is_dataclass(kind):
        return True
    return isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


@functools.cache
def fields_of(kind):
    if typing_extensions.is_typeddict(kind):
        hints = typing_extensions.get_type_hints(kind, include_extras=True)
        return [Field(name, hint, _is_required(kind, name, hint)) for name, hint in hints.items()]
    infos = kind.__pydantic_fields__.items()
    return [
        Field(info.alias or name, info.annotation, info.is_required(), _default(info))
        for name, info in infos
        if not name.startswith("_")
    ]


def smallest(kind):
    """An object of a class, with its type and the fields that it needs."""
    needed = [field for field in fields_of(kind) if field.is_required or field.name in _NEEDED]
    return {field.name: field.smallest() for field in needed}


def paths_of(kind, prefix="", outer=()):
    """Those of all its fields, however deep."""
    paths = set()
    for field in fields_of(kind):
        paths.add(prefix + field.name)
        for inner, _ in field.classes():
            if inner not in outer:
                paths |= paths_of(inner, f"{prefix}{field.name}.", (*outer, kind))
    return paths


def _is_required(kind, name, hint):
    """A class whose annotations are strings does not know which of them say `Required`."""
    origin = typing.get_origin(hint)
    if origin in (typing.Required, typing.NotRequired):
        return origin is typing.Required
    return name in kind.__required_keys__


def _default(info):
    default = info.default
    return default if isinstance(default, str | int | float | list | dict) else NO_DEFAULT


def _kinds(annotation, is_listed=False):
    """The members of a union, and of the lists in it."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if hasattr(annotation, "__value__"):  # It is an alias.
        yield from _kinds(annotation.__value__, is_listed)
    elif origin in (typing.Annotated, typing.Required, typing.NotRequired):
        yield from _kinds(arguments[0], is_listed)
    elif origin in (typing.Union, types.UnionType):
        for argument in arguments:
            yield from _kinds(argument, is_listed)
    elif origin and origin is not Literal and not _is_mapping(origin):
        yield from _kinds(arguments[0], is_listed=True)
    elif annotation is not types.NoneType:
        yield annotation, is_listed


def _is_mapping(kind):
    return isinstance(kind, type) and issubclass(kind, collections.abc.Mapping)


def _values(kind):
    if typing.get_origin(kind) is Literal:
        return typing.get_args(kind)
    return _BY_TYPE.get(kind) or [{"owl": word} for word in WORDS]
