"""Messages and tools that are still JSON, as a server has them.

Each turn of a conversation sends all the earlier ones again. What was decoded, checked and shaped
before is found by its bytes. Those values are shared, so nothing may change them.
"""

from collections.abc import Hashable
from itertools import compress, count, repeat
from operator import attrgetter, not_
from typing import Any

import msgspec

from tokenlane.chat.cache import Cache
from tokenlane.chat.chat_format import ChatFormat
from tokenlane.chat.messages import INSTRUCTING_ROLES, normalise
from tokenlane.chat.templates.probe import Message
from tokenlane.errors import InvalidInput
from tokenlane.plain import MAX_NESTING, is_too_deep, plain_copy, too_deep
from tokenlane.tool_definitions import check_tools

# Fewer bytes of messages than this are decoded sooner than they are looked up.
_WORTH_REMEMBERING = 2048


class JsonMessages(list[bytes]):
    """The JSON of each message."""


class JsonTools(bytes):
    """The JSON of a list of tools, or null."""


class _Known(msgspec.Struct, frozen=True):
    value: Any
    json_bytes: int
    # The keys of the chat formats whose guards have nothing to tag in it.
    harmless_for: set[object]

    def __sizeof__(self) -> int:
        """At worst, four bytes a character in a string, and more in many small objects."""
        return 600 + self.json_bytes * (
            4 if type(self.value) is dict and len(self.value) == 2 else 8
        )


_decode = msgspec.json.Decoder().decode
_value_of, _harmless_for = attrgetter("value"), attrgetter("harmless_for")


def decode(json: bytes, param: str) -> Any:
    try:
        value = _decode(json)
    except RecursionError:
        raise too_deep(param) from None
    except ValueError as error:
        raise InvalidInput(f"{param} is not valid JSON: {error}.", param=param) from None
    if json.count(b"{") + json.count(b"[") > MAX_NESTING and is_too_deep(value):
        raise too_deep(param)
    return value


class MessageCache:
    """Reads one call's tools and messages, whether they are JSON or a caller's own objects."""

    __slots__ = ("_cache", "_salt", "_tools", "harmless")

    def __init__(self, cache: Cache | None, salt: str | None) -> None:
        self._cache, self._salt = cache, salt
        self._tools: _Known | None = None
        # Whether the guard is known to have nothing to tag in them.
        self.harmless = False

    def tools(self, tools: Any) -> list[Message] | None:
        if tools is None:
            return None
        cache, key = self._cache, ("tools", self._salt, tools)
        if type(tools) is not JsonTools:
            known = _Known(check_tools(plain_copy(tools, "tools")), 0, set())
        elif not cache or (known := cache.get(key)) is None:
            known = _Known(check_tools(decode(tools, "tools")), len(tools), set())
            if cache:
                cache.put(key, known)
        self._tools = known
        offered: list[Message] | None = known.value
        return offered

    def messages(self, messages: Any, chat_format: ChatFormat) -> list[Message]:
        traits, cache = chat_format.traits, self._cache
        if type(messages) is not JsonMessages:
            return normalise(plain_copy(messages, "messages"), traits)
        if sum(map(len, messages)) <= _WORTH_REMEMBERING:
            whole, tools = b"[%b]" % b",".join(messages), self._tools
            self.harmless = chat_format.suspects.cannot_be_in(whole) and _vet(tools, chat_format)
            return normalise(decode(whole, "messages"), traits)
        # Where a result needs a name, its shape depends on the call before it.
        if not cache or (traits.results_need_name and traits.tool_results):
            return normalise([decode(json, "messages") for json in messages], traits)
        # Whether a system message is allowed depends on its place, so the first has its own key.
        keys: list[Hashable] = list(zip(repeat(chat_format.key), repeat(self._salt), messages))
        keys[0] = ("first", chat_format.key, self._salt, messages[0])
        known = cache.get_young(keys)
        new = []
        for index in list(compress(count(), map(not_, known))):
            if (found := cache.get(keys[index])) is None:
                found = _Known(decode(messages[index], "messages"), len(messages[index]), set())
                new.append(index)
            known[index] = found
        shaped = normalise(list(map(_value_of, known)), traits, only=new)
        for index in new:
            if chat_format.suspects.cannot_be_in(messages[index]):
                known[index].harmless_for.add(chat_format.key)
            else:
                _vet(known[index], chat_format)
            if index == 0 or traits.late_system or shaped[index]["role"] not in INSTRUCTING_ROLES:
                cache.put(keys[index], known[index])
        self.harmless = all(map(_harmless_for, known)) and _vet(self._tools, chat_format)
        return shaped


def _vet(known: _Known | None, chat_format: ChatFormat) -> bool:
    if known is None:
        return True
    if chat_format.key not in known.harmless_for and chat_format.guard().is_harmless(known.value):
        known.harmless_for.add(chat_format.key)
    return chat_format.key in known.harmless_for
