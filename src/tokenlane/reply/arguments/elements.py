"""Arguments as nested elements, each named for its key, as in `<to><zone>1</zone></to>`.

A marker stands before every tag, so a value can hold any other markup. Only the tool's schema
tells a list from an object, and a number from a string.
"""

import re
from collections.abc import Callable, Sequence
from json.encoder import encode_basestring
from typing import Annotated, Literal, NamedTuple

import msgspec

from tokenlane.reply.arguments.loose import MAX_DEPTH, Short
from tokenlane.reply.arguments.value import PATIENCE, Value
from tokenlane.reply.formats.patterns import LIST_ITEM
from tokenlane.reply.scanner import SENTINELS

_TAG = re.compile(f'<(/?)([^<>"\n{SENTINELS}]{{1,128}})>')
_UNFINISHED_TAG = re.compile(f'(?:</?[^<>"\n{SENTINELS}]{{0,128}})?')

# The JSON types that the schema allows at the end of a path of keys and indices.
TypesAt = Callable[[Sequence[str | int]], list[str]]
# JSON text and how many characters it stands for, or None to wait for more.
_Step = tuple[str, int] | None
_NO_STEP = ("", 0)


class Tags(NamedTuple):
    """A format's markers, as they are sampled."""

    prefix: str
    # What shows that a call's arguments are over: a closer, or the start of the next call.
    call_ends: tuple[str, ...]


class Element(msgspec.Struct):
    key: Short
    # It is None until the first child shows the element to be a list or an object.
    closer: Literal["]", "}"] | None = None
    child_count: int = 0


class Elements(msgspec.Struct, tag=True):
    """Reads until the call ends, or until something does not fit."""

    open: Annotated[list[Element], msgspec.Meta(max_length=MAX_DEPTH)] = []
    has_arguments: bool = False
    # The text of the innermost element, once it is known to hold text.
    value: Value | None = None
    held: Short = ""
    closed: bool = False

    def read(self, text: str, tags: Tags, types_at: TypesAt) -> tuple[str, str | None]:
        """New JSON, and what follows the arguments once they have ended."""
        text = self.held + text
        self.held = ""
        written = ""
        while text:
            if not self.open and text.startswith(tags.call_ends):
                self.closed = True
                return written + "}", text
            step = self._step(text, tags, types_at)
            if step is None:
                self.held = text
                break
            if step == _NO_STEP:
                return written + self.flush(), text
            written += step[0]
            text = text[step[1] :]
        return written, None

    def flush(self) -> str:
        return (self.value.flush() if self.value else "") + self.held

    @property
    def is_between_arguments(self) -> bool:
        return not (self.open or self.held)

    def _step(self, text: str, tags: Tags, types_at: TypesAt) -> _Step:
        if text.startswith(tags.prefix):
            return self._tag(text, tags, types_at)
        if tags.prefix.startswith(text):
            return None
        if self.value:
            end = text.find(tags.prefix[0], 1)
            end = len(text) if end < 0 else end
            return self.value.write(text[:end]), end
        rest = text.lstrip()
        spaces = len(text) - len(rest)
        if not self.open or self.open[-1].closer:
            return "", spaces
        # Whitespace is layout if a child follows it, and otherwise the start of a text.
        if spaces < PATIENCE:
            child = tags.prefix + "<"
            if child.startswith(rest):
                return None
            if rest.startswith(child) and not rest.startswith(child + "/"):
                return "", spaces
        return self._begin_text(text[0], types_at), 1

    def _tag(self, text: str, tags: Tags, types_at: TypesAt) -> _Step:
        tag = _TAG.match(text, len(tags.prefix))
        if tag is None:
            return None if _UNFINISHED_TAG.fullmatch(text, len(tags.prefix)) else _NO_STEP
        key = tag[2]
        if not tag[1]:
            if self.value or len(self.open) == MAX_DEPTH:
                return _NO_STEP
            return self._open(key, types_at), tag.end()
        if not self.open:
            return _NO_STEP
        closes_outer = text.startswith(tags.call_ends) or any(e.key == key for e in self.open)
        if closes_outer and key != self.open[-1].key:
            return _NO_STEP
        return self._close(types_at), tag.end()

    def _open(self, key: str, types_at: TypesAt) -> str:
        name = f"{encode_basestring(key)}: "
        if not self.open:
            lead = ", " if self.has_arguments else ""
            self.has_arguments = True
        else:
            parent = self.open[-1]
            lead = ", "
            if parent.closer is None:
                is_list = _is_list(types_at(self._path()), key)
                lead = "[" if is_list else "{"
                parent.closer = "]" if is_list else "}"
            if parent.closer == "]":
                name = ""
            parent.child_count += 1
        self.open.append(Element(key))
        return lead + name

    def _close(self, types_at: TypesAt) -> str:
        if self.value:
            written = self.value.close()
        else:
            written = self.open[-1].closer or _empty(types_at(self._path()))
        self.value = None
        self.open.pop()
        return written

    def _begin_text(self, text: str, types_at: TypesAt) -> str:
        types = types_at(self._path())
        if "string" in types:  # A list or an object would have come as elements.
            types = [name for name in types if name not in ("array", "object")]
        self.value = Value(types)
        return self.value.open() + self.value.write(text)

    def _path(self) -> list[str | int]:
        path: list[str | int] = [self.open[0].key]
        for parent, child in zip(self.open, self.open[1:], strict=False):
            path.append(parent.child_count - 1 if parent.closer == "]" else child.key)
        return path


def _is_list(types: list[str], first_key: str) -> bool:
    if ("array" in types) != ("object" in types):
        return "array" in types
    return first_key == LIST_ITEM


def _empty(types: list[str]) -> str:
    if "string" not in types:
        if "array" in types:
            return "[]"
        if "object" in types:
            return "{}"
    return '""'
