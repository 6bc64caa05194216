"""From a caller's messages and options to a `Conversation`, which is checked and private.

A server's messages and tools are still JSON. Each turn sends all the earlier ones again, so what
was decoded, checked and shaped before is found by its bytes.
"""

from collections.abc import Callable, Mapping, Sequence, Sized
from itertools import chain
from sys import getsizeof
from typing import Any

import msgspec

from tokenlane.chat.cache import SaltedCache
from tokenlane.chat.messages.normalise import is_plain_text, normalise, tools_for_template
from tokenlane.chat.templates.efforts import Efforts
from tokenlane.chat.templates.probe import Message, Traits
from tokenlane.chat.templates.template import WRITTEN_TOOLS
from tokenlane.errors import InvalidInput
from tokenlane.plain import MAX_NESTING, check_strings, is_too_deep, levels, plain_copy, too_deep
from tokenlane.prompt import Prompt
from tokenlane.tools import Tool, ToolChoice, callable_tools, check_tools

_RESERVED = frozenset(
    {"messages", "tools", "add_generation_prompt", "continue_final_message"}
    | {WRITTEN_TOOLS, "dict", "namespace", "range", "raise_exception", "strftime_now"}
)
# Fewer bytes of messages than this are decoded sooner than they are looked up.
_WORTH_REMEMBERING = 2048
# What a message of a role and a text takes, besides the text.
_PLAIN_MESSAGE_BYTES = 250

_decode = msgspec.json.Decoder().decode


class JsonMessages(list[bytes]):
    """The JSON of each message."""


class JsonTools(bytes):
    """The JSON of a list of tools, or null."""


class ChatInput(msgspec.Struct, frozen=True, kw_only=True):
    """Messages, and the options of `Renderer.render` that shape their text. None is checked."""

    # A caller's objects, or `JsonMessages` and `JsonTools`.
    messages: Sequence[Any]
    tools: Any = None
    # The tools that a reply may call, where those are not the ones that the template lists.
    tools_in_effect: JsonTools | None = None
    tool_choice: ToolChoice | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    template_kwargs: Mapping[str, Any] | None = None
    chat_template: str | None = None
    trust_control_tokens: bool = False
    cache_salt: str | None = None
    # For `JsonMessages`: it may refuse a message's fields, and gives the names of those ignored.
    # It gets each message that is new and not plain, and the keys that the template looks at.
    check_fields: Callable[[Message, frozenset[str]], tuple[str, ...]] | None = None

    @property
    def has_tools(self) -> bool:
        """JSON may be "null" or an empty list. Any tool is an object."""
        if type(self.tools) is JsonTools:
            return self.tools.find(b"{") >= 0
        return isinstance(self.tools, Sized) and len(self.tools) > 0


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

    def check_strings(self) -> None:
        check_strings(self.messages, "messages")
        check_strings(self.tools, "tools")
        check_strings(self.variables, "template_kwargs")
        check_strings(self.chat_template, "chat_template")


class _Known(msgspec.Struct, frozen=True):
    """What some JSON reads as. It is shared through the cache, so nothing may change it."""

    value: Any
    size: int
    is_clean: bool
    ignored_fields: tuple[str, ...]

    def __sizeof__(self) -> int:
        return self.size


def conversation_of(prompt: Prompt) -> Conversation | None:
    """What a prompt was rendered from. None for one that was made of ids."""
    conversation = prompt._conversation
    return conversation if isinstance(conversation, Conversation) else None


class InputReader:
    """Reads one call's tools and messages, whether they are JSON or a caller's own objects."""

    def __init__(
        self,
        traits: Traits,
        efforts: Efforts,
        is_clean: Callable[[object], bool],
        cache: SaltedCache,
        kind: str,
    ) -> None:
        """`is_clean` says whether a value needs none of the guard's tags.

        `kind` stands for that and the traits in the cache.
        """
        self._kind = kind
        self._traits = traits
        self._efforts = efforts
        self._is_clean = is_clean
        self._cache = cache
        # The cached values of which that is true.
        self.clean: list[object] = []
        # What `check_fields` gave, for each message that has such fields.
        self.ignored_fields: list[tuple[str, ...]] = []

    def tools(self, tools: object) -> list[Tool] | None:
        if type(tools) is not JsonTools:
            return None if tools is None else check_tools(plain_copy(tools, "tools"))

        def read(_: int) -> _Known:
            return self._known(check_tools(decode(tools, "tools")))

        checked: list[Tool] | None = self._cached("tools", [tools], read)[0]
        return checked

    def conversation(self, chat: ChatInput, tools: list[Tool] | None) -> Conversation:
        add_generation_prompt = chat.add_generation_prompt
        if add_generation_prompt and chat.continue_final_message:
            raise InvalidInput(
                "continue_final_message and add_generation_prompt cannot both be true. Leave one "
                "out.",
                param="continue_final_message",
            )
        if add_generation_prompt is None:
            add_generation_prompt = not chat.continue_final_message
        # A template that cannot list tools is not refused for those that may not be called.
        is_listed = self._traits.tools or callable_tools(tools, chat.tool_choice)
        return Conversation(
            messages=self._messages(chat),
            tools=tools_for_template(tools if is_listed else None, self._traits),
            variables=self._variables(chat),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            chat_template=chat.chat_template,
            trusted=chat.trust_control_tokens,
            salt=chat.cache_salt,
        )

    def _variables(self, chat: ChatInput) -> dict[str, Any]:
        variables = template_variables(chat.template_kwargs)
        if chat.reasoning_effort is not None:
            if type(chat.reasoning_effort) is not str:
                raise InvalidInput(
                    'reasoning_effort must be a string, such as "low".', param="reasoning_effort"
                )
            variables = self._efforts.variables(chat.reasoning_effort) | variables
        if chat.tool_choice is not None:
            variables.setdefault("tool_choice", chat.tool_choice)
        return variables

    def _messages(self, chat: ChatInput) -> list[Message]:
        traits = self._traits
        messages: Any = chat.messages
        if type(messages) is not JsonMessages:
            return normalise(plain_copy(messages, "messages"), traits)

        def check(message: Any) -> tuple[str, ...]:
            if chat.check_fields and type(message) is dict and not is_plain_text(message):
                return chat.check_fields(message, traits.keys)
            return ()

        # Where a result needs a name, its shape depends on the call before it.
        is_linked = traits.results_need_name and traits.tool_results
        if is_linked or sum(map(len, messages)) <= _WORTH_REMEMBERING:
            decoded = [decode(json, "messages") for json in messages]
            self.ignored_fields += filter(None, map(check, decoded))
            return normalise(decoded, traits)

        def read(index: int) -> _Known:
            message = decode(messages[index], "messages")
            if traits.string_content and is_plain_text(message):
                size = _PLAIN_MESSAGE_BYTES + getsizeof(message["content"])
                return _Known(message, size, self._is_clean(message), ())
            ignored = check(message)
            return self._known(normalise([message], traits, first_index=index)[0], ignored)

        return self._cached("message", messages, read)

    def _known(self, value: object, ignored: tuple[str, ...] = ()) -> _Known:
        size = _size_of(value) + sum(map(getsizeof, ignored))
        return _Known(value, size, self._is_clean(value), ignored)

    def _cached(
        self, kind: str, jsons: Sequence[bytes], read: Callable[[int], _Known]
    ) -> list[Any]:
        entries = self._cache.each(self._kind + kind, jsons, read)
        self.clean += [entry.value for entry in entries if entry.is_clean]
        self.ignored_fields += [entry.ignored_fields for entry in entries if entry.ignored_fields]
        return [entry.value for entry in entries]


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


def template_variables(template_kwargs: Mapping[str, object] | None) -> dict[str, Any]:
    variables = {} if template_kwargs is None else plain_copy(template_kwargs, "template_kwargs")
    if type(variables) is not dict:
        raise InvalidInput("template_kwargs must be a mapping.", param="template_kwargs")
    if reserved := _RESERVED.intersection(variables):
        raise InvalidInput(
            f"template_kwargs cannot set {min(reserved)!r}. Leave it out.", param="template_kwargs"
        )
    return variables


def _size_of(value: Any) -> int:
    items = list(chain.from_iterable(levels(value)))
    # Keys count too, since a client can make them as long as it likes.
    keys = chain.from_iterable(item for item in items if type(item) is dict)
    return sum(map(getsizeof, items)) + sum(map(len, keys))
