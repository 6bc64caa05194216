"""Reading a request's JSON so that each of its fields is accounted for.

Every object of a protocol is a `Fields` class, and a field that a client sends is one of these:

1. A member of the class, which the protocol honours.
2. A member of the type `NoEffect`. docs/clients.md lists each, and says why that is safe.
3. A key of the class's `refused`. It gets a 400, unless its value asks for nothing.
4. Any other. It is ignored, and a header of the answer names it.

JSON that has only the first two kinds is decoded in one pass.
"""

import asyncio
from collections.abc import Callable
from functools import cache
from itertools import islice
from typing import Any, ClassVar, Generic, TypeVar, get_args

import msgspec
from msgspec import Raw, Struct

from tokenlane.api.json_parts import encode
from tokenlane.errors import InvalidInput

T = TypeVar("T")

NoEffect = Any

# No more of the ignored fields' names are kept, and no more of each name.
MAX_NAMES = 64
_MAX_NAME_CHARS = 100
# Reading this many bytes takes some milliseconds at worst.
_INLINE_BYTES = 64 * 1024
_decode_outer = msgspec.json.Decoder(dict[str, Raw] | list[Raw]).decode


class Refusal(Struct, frozen=True):
    advice: str
    # Whether a value other than null asks for nothing that we do not do.
    passes: Callable[[Any], bool]
    # Such a field shapes only a reply, which another server may make of the prompt that we render.
    is_for_other_servers: bool = False


def is_empty(value: object) -> bool:
    return not value


def is_true(value: object) -> bool:
    return value is True


def empty_or(*defaults: object) -> Callable[[object], bool]:
    return lambda value: not value or value in defaults


def refusing(
    *names: str, advice: str = "Leave it out.", unless: Callable[[Any], bool] = is_empty
) -> dict[str, Refusal]:
    return dict.fromkeys(names, Refusal(advice, unless))


def refusing_to_generate(
    *names: str, unless: Callable[[Any], bool] = is_empty
) -> dict[str, Refusal]:
    return dict.fromkeys(names, Refusal("", unless, is_for_other_servers=True))


class Fields(Struct, forbid_unknown_fields=True):
    """An object of a request. Only a `Reader` decodes it, which takes the other fields out."""

    refused: ClassVar[dict[str, Refusal]] = {}


class Unread(Struct):
    """The fields that some JSON has beside the members of its classes."""

    # Paths with no indices, such as "messages.content.colour". The values are None.
    ignored: dict[str, None] = {}
    for_other_servers: dict[str, Any] = {}

    def ignore(self, name: str) -> None:
        if len(self.ignored) < MAX_NAMES:
            self.ignored[name[:_MAX_NAME_CHARS]] = None


class Reader(Generic[T]):
    """`path` is where such a value stands in a body. A refusal is an `InvalidInput`."""

    def __init__(self, kind: Any, path: str = "") -> None:
        # It raises `msgspec.ValidationError` for a field that is no member, too.
        self.decode: Callable[[bytes | Raw], T] = msgspec.json.Decoder(kind).decode
        self._classes = _classes_in(kind)
        self._prefix = f"{path}." if path else ""

    def read(self, json: bytes | Raw, unread: Unread) -> T:
        try:
            return self.decode(json)
        except msgspec.ValidationError:
            return self.decode(self.take_out(json, unread))

    def take_out(self, json: bytes | Raw, unread: Unread) -> bytes:
        """The JSON with only the members. The other fields are refused, or go into `unread`."""
        return encode(_only_members(Raw(json), self._classes, self._prefix, unread))


async def off_the_loop(size: int, read: Callable[..., T], *args: Any) -> T:
    """`read(*args)`, in a thread if reading `size` bytes would hold up other requests."""
    if size <= _INLINE_BYTES:
        return read(*args)
    return await asyncio.to_thread(read, *args)


_Classes = tuple[type[Fields], ...]


def _only_members(json: Raw, classes: _Classes, prefix: str, unread: Unread) -> object:
    """For an object or a list of them. Any other value is left for the decoder to judge."""
    value = _opened(json) if classes else json
    if isinstance(value, list):
        return [_object_members(_opened(item), classes, prefix, unread) for item in value]
    return _object_members(value, classes, prefix, unread)


def _object_members(given: object, classes: _Classes, prefix: str, unread: Unread) -> object:
    if not isinstance(given, dict) or not (kind := _class_of(given, classes)):
        return given
    kept = {}
    for name, inner in _members(kind).items():
        if name in given:
            kept[name] = _only_members(given.pop(name), inner, f"{prefix}{name}.", unread)
    for name in sorted(kind.refused.keys() & given.keys()):
        _refuse(kind.refused[name], prefix, name, msgspec.json.decode(given.pop(name)), unread)
    for name in islice(given, MAX_NAMES):
        unread.ignore(prefix + name)
    return kept


def _refuse(refusal: Refusal, prefix: str, name: str, value: object, unread: Unread) -> None:
    if value is None or refusal.passes(value):
        return
    path = prefix + name
    if not refusal.is_for_other_servers:
        raise InvalidInput(f"{path} is not supported. {refusal.advice}", param=path)
    if prefix:  # This is the request that comes with a reply to derender, which is made already.
        unread.ignore(path)
    else:
        unread.for_other_servers[name] = value


def _opened(json: Raw) -> object:
    try:
        return _decode_outer(json)
    except msgspec.ValidationError:
        return json


def _class_of(given: dict[str, Raw], classes: _Classes) -> type[Fields] | None:
    if len(classes) == 1:
        return classes[0]
    tag = msgspec.json.decode(given.get("type", b"null"))
    return next((kind for kind in classes if kind.__struct_config__.tag == tag), None)


@cache
def _members(kind: type[Fields]) -> dict[str, _Classes]:
    """Each member's name in JSON, with the classes that it may hold. A tag counts as a member."""
    members = {each.encode_name: _classes_in(each.type) for each in msgspec.structs.fields(kind)}
    if tag_field := kind.__struct_config__.tag_field:
        members[tag_field] = ()
    return members


def _classes_in(kind: Any) -> _Classes:
    if isinstance(kind, type) and issubclass(kind, Fields):
        return (kind,)
    return tuple(found for argument in get_args(kind) for found in _classes_in(argument))
