"""One conversation and its options, checked and copied."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import chain, compress, count, repeat
from operator import attrgetter, not_
from sys import getsizeof
from typing import TYPE_CHECKING, Any

import msgspec

from tokenlane.chat.cache import Cache
from tokenlane.chat.messages.normalise import is_plain_text, normalise
from tokenlane.chat.templates.probe import Message
from tokenlane.errors import InvalidInput
from tokenlane.plain import MAX_NESTING, check_strings, is_too_deep, levels, plain_copy, too_deep
from tokenlane.prompt import Prompt
from tokenlane.tools import check_tools

if TYPE_CHECKING:
    from tokenlane.chat.chat_format import ChatFormat

_RESERVED = frozenset(
    {"messages", "tools", "add_generation_prompt", "continue_final_message"}
    | {"dict", "namespace", "range", "raise_exception", "strftime_now"}
)


class Conversation(msgspec.Struct, frozen=True, kw_only=True):
    """Plain values, in the shape that the template reads. A `Prompt` keeps its own."""

    messages: list[Message]
    tools: list[Message] | None
    variables: dict[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool
    # The template's name or its Jinja source, if the call gave one.
    chat_template: str | None
    trusted: bool
    salt: str | None
    # Whether the guard is known to have nothing to tag in the messages and tools.
    harmless: bool = False
    # If not, those of the messages for which it is known.
    vetted: Sequence[Message] = ()
    # Whether it came as JSON. A server passes the ids on as JSON too.
    is_from_json: bool = False

    def check_strings(self) -> None:
        check_strings(self.messages, "messages")
        check_strings(self.tools, "tools")
        check_strings(self.variables, "template_kwargs")
        check_strings(self.chat_template, "chat_template")


def conversation_of(prompt: Prompt) -> Conversation | None:
    """What a prompt was rendered from. None for one that was made of ids."""
    conversation = prompt._conversation
    return conversation if isinstance(conversation, Conversation) else None


def template_variables(
    template_kwargs: Mapping[str, object] | None, reasoning_effort: str | None, tool_choice: object
) -> dict[str, Any]:
    variables = {} if template_kwargs is None else plain_copy(template_kwargs, "template_kwargs")
    if type(variables) is not dict:
        raise InvalidInput("template_kwargs must be a mapping.", param="template_kwargs")
    if variables and (reserved := _RESERVED.intersection(variables)):
        raise InvalidInput(
            f"template_kwargs cannot set {min(reserved)!r}. Leave it out.", param="template_kwargs"
        )
    if reasoning_effort is not None:
        if type(reasoning_effort) is not str:
            raise InvalidInput(
                'reasoning_effort must be a string, such as "low".', param="reasoning_effort"
            )
        variables.setdefault("reasoning_effort", reasoning_effort)
        variables.setdefault("enable_thinking", reasoning_effort != "none")
    if tool_choice is not None:
        variables.setdefault("tool_choice", tool_choice)
    return variables


# Fewer bytes of messages than this are decoded sooner than they are looked up.
_WORTH_REMEMBERING = 2048
# What a message of a role and a text takes, besides the text.
_PLAIN_MESSAGE_BYTES = 250


class JsonMessages(list[bytes]):
    """The JSON of each message."""


class JsonTools(bytes):
    """The JSON of a list of tools, or null."""


class _KnownMessage(msgspec.Struct, frozen=True):
    value: Message
    size: int
    is_harmless: bool

    def __sizeof__(self) -> int:
        return self.size


class _KnownTools(msgspec.Struct, frozen=True):
    value: list[Message] | None
    size: int
    # For each chat format's key, whether its guard has nothing to tag in them.
    is_harmless: dict[object, bool]

    def __sizeof__(self) -> int:
        return self.size


_decode = msgspec.json.Decoder().decode
_value_of = attrgetter("value")
_is_harmless = attrgetter("is_harmless")


def decode(json: bytes, param: str) -> Any:
    try:
        value = _decode(json)
    except RecursionError:
        raise too_deep(param) from None
    except ValueError as error:
        raise InvalidInput(f"{param} is not valid JSON: {error}.", param=param) from None
    if is_plain_text(value):
        return value
    if json.count(b"{") + json.count(b"[") > MAX_NESTING and is_too_deep(value):
        raise too_deep(param)
    return value


class MessageCache:
    """Reads one call's tools and messages, whether they are JSON or a caller's own objects."""

    __slots__ = ("_cache", "_salt", "_tools", "harmless", "vetted")

    def __init__(self, cache: Cache | None, salt: str | None) -> None:
        self._cache = cache
        self._salt = salt
        self._tools: _KnownTools | None = None
        # Whether the guard is known to have nothing to tag in the tools and the messages.
        self.harmless = False
        # If not, the messages for which that is known.
        self.vetted: list[Message] = []

    def tools(self, tools: Any) -> list[Message] | None:
        if tools is None:
            return None
        cache = self._cache
        if type(tools) is not JsonTools:
            known = _KnownTools(check_tools(plain_copy(tools, "tools")), 0, {})
        elif not cache:
            known = _KnownTools(check_tools(decode(tools, "tools")), 0, {})
        elif (known := cache.get(key := ("tools", self._salt, tools))) is None:
            value = check_tools(decode(tools, "tools"))
            known = _KnownTools(value, _size_of(value), {})
            cache.put(key, known)
        self._tools = known
        return known.value

    def messages(self, messages: Any, chat_format: "ChatFormat") -> list[Message]:
        traits = chat_format.traits
        if type(messages) is not JsonMessages:
            return normalise(plain_copy(messages, "messages"), traits)
        if sum(map(len, messages)) <= _WORTH_REMEMBERING:
            whole = b"[%b]" % b",".join(messages)
            self.harmless = chat_format.suspects.cannot_be_in(whole) and self._vet_tools(
                chat_format
            )
            return normalise(decode(whole, "messages"), traits)
        # Where a result needs a name, its shape depends on the call before it.
        if not self._cache or (traits.results_need_name and traits.tool_results):
            return normalise([decode(json, "messages") for json in messages], traits)
        known = self._known(messages, self._cache, chat_format)
        shaped = list(map(_value_of, known))
        self.harmless = all(map(_is_harmless, known)) and self._vet_tools(chat_format)
        if not self.harmless:
            self.vetted = list(compress(shaped, map(_is_harmless, known)))
        return shaped

    def _known(
        self, messages: JsonMessages, cache: Cache, chat_format: "ChatFormat"
    ) -> list[_KnownMessage]:
        keys: list[Hashable] = list(zip(repeat(chat_format.key), repeat(self._salt), messages))
        known = cache.get_many(keys)
        new = list(compress(count(), map(not_, known)))
        # An error names a message by its index, so the new ones are shaped in their places.
        values: list[Any] = [None] * len(messages)
        for index in new:
            values[index] = decode(messages[index], "messages")
        normalise(values, chat_format.traits, only=new)
        guard = chat_format.guard()
        for index in new:
            value = values[index]
            if is_plain_text(value):
                size = _PLAIN_MESSAGE_BYTES + getsizeof(value["content"])
                is_harmless = guard.needs_no_tag(value["content"])
            else:
                size = _size_of(value)
                is_harmless = guard.needs_no_tag(value)
            known[index] = _KnownMessage(value, size, is_harmless)
            cache.put(keys[index], known[index])
        return known

    def _vet_tools(self, chat_format: "ChatFormat") -> bool:
        known = self._tools
        if known is None:
            return True
        if chat_format.key not in known.is_harmless:
            known.is_harmless[chat_format.key] = chat_format.guard().needs_no_tag(known.value)
        return known.is_harmless[chat_format.key]


def _size_of(value: object) -> int:
    """Keys count too, since a client can make them as long as it likes."""
    items = list(chain.from_iterable(levels(value)))
    keys = chain.from_iterable(filter(dict.__instancecheck__, items))
    return sum(map(getsizeof, items)) + sum(map(len, keys))
