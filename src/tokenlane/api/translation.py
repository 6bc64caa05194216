"""From a protocol's messages and tools to those of a `Chat`, which are in OpenAI's shape."""

import base64
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import TypeVar

from msgspec import Struct

from tokenlane.api.fields import Object
from tokenlane.api.ignored import Ignored, name_ignored
from tokenlane.api.json_parts import encode
from tokenlane.api.route import Call
from tokenlane.chat.renderer import cache_of
from tokenlane.errors import InvalidInput

# However short an entry of a history is, it takes as long to translate as this many bytes.
ENTRY_BYTES = 128
# Reasoning that a client is to send back unread is only encoded. This tells ours from another's.
_SEALED = "tokenlane:"


class Translation(Struct, frozen=True, kw_only=True):
    ignored: Ignored = ()

    def __sizeof__(self) -> int:
        return 200 + sum([150 + len(name) for _, name in self.ignored])


class Translated(Translation, frozen=True):
    """One entry of a protocol's history."""

    # What the entry is, in its protocol's words.
    kind: str
    # The JSON of the chat messages that say the same.
    messages: tuple[bytes, ...]
    # Why it is refused, if it is the user's newest message.
    refusal: str | None = None

    def __sizeof__(self) -> int:
        return super().__sizeof__() + sum(map(len, self.messages)) + len(self.refusal or "")


T = TypeVar("T", bound=Translation)


class Translator:
    """A client sends its whole history with each turn, so a translation is cached by its JSON.

    A translation is a function of the bytes alone, with a name that no other has. Its result is
    shared, and never changes. It tells its size by `__sizeof__`, and a `ValueError` is the client's
    fault.
    """

    def __init__(self, call: Call, cache_salt: str | None) -> None:
        self._call = call
        self._cache = cache_of(call.model.renderer, call.model.salt_for(cache_salt))

    def one(self, translate: Callable[[bytes], T], json: bytes, param: str) -> T:
        result = self._cache.one(translate.__name__, json, lambda: _checked(translate, json, param))
        self._name(result.ignored)
        return result

    def each(self, translate: Callable[[bytes], T], items: list[bytes], param: str) -> list[T]:
        def translate_at(index: int) -> T:
            return _checked(translate, items[index], f"{param}[{index}]")

        results = self._cache.each(translate.__name__, items, translate_at)
        ignored = dict.fromkeys([result.ignored for result in results if result.ignored])
        self._name(chain.from_iterable(ignored))
        return results

    def _name(self, ignored: Iterable[tuple[str, str]]) -> None:
        by_header: dict[str, list[str]] = {}
        for header, name in ignored:
            by_header.setdefault(header, []).append(name)
        for header, names in by_header.items():
            name_ignored(self._call, header, names)


def _checked(translate: Callable[[bytes], T], json: bytes, param: str) -> T:
    try:
        return translate(json)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{param} is not valid: {error!s:.300}", param=param) from None


def as_json(messages: Sequence[Object]) -> tuple[bytes, ...]:
    return tuple(map(encode, messages))


def sealed(reasoning: str) -> str:
    return _SEALED + base64.b64encode(reasoning.encode()).decode()


def unsealed(text: str | None) -> str:
    """The reasoning that we sealed in this text, if any."""
    if text and text.startswith(_SEALED):
        with suppress(ValueError):
            return base64.b64decode(text.removeprefix(_SEALED)).decode()
    return ""


def content_of(parts: list[Object]) -> str | list[Object]:
    """A lone text is a string, as a chat client would send it."""
    if not parts:
        return ""
    if len(parts) == 1 and parts[0]["type"] == "text":
        return str(parts[0]["text"])
    return parts


def tool_call(call_id: str, name: str, arguments: object) -> Object:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def described(*paragraphs: str | None) -> str | None:
    """A function has only its description for what else a protocol says of a tool."""
    given = [paragraph for paragraph in paragraphs if paragraph is not None]
    return "\n\n".join(filter(None, given)) if given else None


def allows_direct_calls(callers: object) -> bool:
    """The other callers of a tool are programs that only a vendor's servers run."""
    return not callers or (isinstance(callers, list) and "direct" in callers)


def function_tool(
    name: str, description: str | None, parameters: Object | None, strict: bool | None
) -> Object:
    """The keys are in OpenAI's order, since templates write them out as they come."""
    function = {
        "name": name,
        "description": description,
        "parameters": parameters,
        "strict": strict or None,
    }
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given}


def object_schema(required: list[str], /, **properties: Object) -> Object:
    return {"type": "object", "properties": properties, "required": required}
