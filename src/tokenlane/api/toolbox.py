"""The tools of a request, as its history and its `tool_choice` change them.

A template lists tools at the start of the prompt, so a change to that list costs the engine its
cache of all that follows. The list therefore stays as it is. A tool that is added later is
described at that place in the conversation, and a grammar keeps the model from one that is barred.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tokenlane.api.fields import Object
from tokenlane.api.ignored import TOOLS_HEADER, Ignored
from tokenlane.api.json_parts import encode
from tokenlane.api.translation import Translation, content_of, function_tool
from tokenlane.chat.messages.conversation import JsonTools
from tokenlane.errors import InvalidInput
from tokenlane.generation.mending import text_part
from tokenlane.generation.request import Chat
from tokenlane.grammar.calls.lark_pattern import as_pattern
from tokenlane.grammar.calls.tree import Inexpressible
from tokenlane.tools import free_text_schema


class Offer(Struct, frozen=True):
    """One tool. A model knows each as a function."""

    # Its name and its JSON in the prompt.
    name: str
    json: bytes
    # How the client knows it. The kind is "function", "custom", or the type of a built-in tool.
    kind: str = "function"
    namespace: str | None = None
    own_name: str = ""
    # Whether the model is shown it only once the history refers to it.
    is_deferred: bool = False
    # Whether its arguments are streamed before they are whole. None leaves that to the request.
    is_eager: bool | None = None
    # What the input of a custom tool must match.
    pattern: str | None = None

    def __sizeof__(self) -> int:
        return 300 + 3 * len(self.name) + len(self.json) + len(self.pattern or "")


class Tools(Translation, frozen=True):
    """A request's own list of tools."""

    # By their names in the prompt.
    offers: dict[str, Offer]
    # Those that the template lists.
    json: JsonTools | None
    patterns: dict[str, str | None]
    # The JSON that each answer repeats, in a protocol that does so.
    echo: bytes = b""

    @property
    def hosted(self) -> list[str]:
        return [name for header, name in self.ignored if header == TOOLS_HEADER]

    def __sizeof__(self) -> int:
        offers = sum([offer.__sizeof__() for offer in self.offers.values()])
        return super().__sizeof__() + offers + len(self.json or b"") + len(self.echo)


class Change(Struct, frozen=True):
    """What an entry of a history does to the tools."""

    action: Literal["add", "remove", "remove all"]
    # The name of a tool, or of a namespace.
    name: str = ""
    # The tool, if the entry defines it.
    offer: Offer | None = None
    # The index, among the entry's messages, of the one that tells the model.
    place: int = 0

    def __sizeof__(self) -> int:
        return 200 + len(self.name) + (self.offer.__sizeof__() if self.offer else 0)


def tools_of(
    offers: Iterable[Offer], ignored: Ignored = (), *, has_hosted_search: bool = False
) -> Tools:
    """A search that only a vendor can run would never find a deferred tool, so none is deferred."""
    by_name: dict[str, Offer] = {}
    for offer in offers:
        if not offer.name or (offer.name in by_name and by_name[offer.name] != offer):
            raise ValueError(f"each tool needs a name of its own, and one has {offer.name!r:.100}.")
        by_name[offer.name] = replace(offer, is_deferred=False) if has_hosted_search else offer
    listed = [offer for offer in by_name.values() if not offer.is_deferred]
    return Tools(by_name, _as_list(listed), _patterns(listed), ignored=ignored)


def custom_tool(name: str, description: str | None, syntax: str, definition: str) -> Offer:
    """A tool that takes free text, which must follow the grammar if one is defined."""
    pattern = None
    if definition:
        try:
            pattern = as_pattern(syntax, definition)
        except Inexpressible as cause:
            raise ValueError(
                f"the grammar of {name!r:.100} cannot be enforced: {cause}. Change it, or move it "
                "into the description."
            ) from None
        rule = f"The input must follow this {syntax} grammar:\n{definition}"
        description = f"{description}\n{rule}" if description else rule
    function = function_tool(name, description, free_text_schema({"type": "string"}), None)
    return Offer(name, encode(function), "custom", pattern=pattern)


class Toolbox:
    """It belongs to one request, and copies nothing until a tool changes."""

    def __init__(self, tools: Tools) -> None:
        self.tools = tools
        # All the tools that are defined so far.
        self.offers = tools.offers
        # Those that the template lists, those that the model has seen, and those that it may call.
        self._listed: dict[str, Offer] = {}
        self._seen: dict[str, Offer] = {}
        self._callable: dict[str, Offer] = {}
        self._has_changed = False

    def follow(
        self, messages: Sequence[bytes], changes: Sequence[Change], *, is_at_start: bool = False
    ) -> tuple[bytes, ...]:
        """Make an entry's changes, and give its messages with the text that tells of them."""
        self._begin_changes()
        # Only a template's own list explains how to call, so that gets the first tools.
        joins_list = is_at_start or not self._listed
        before = dict(self._callable)
        lines: dict[int, list[str]] = {}
        for change in changes:
            lines.setdefault(change.place, []).extend(self._make(change, joins_list))
        if gone := [name for name in before if name not in self._callable]:
            lines[changes[-1].place].append(f"You can no longer call: {', '.join(gone)}.")
        if is_at_start and self._listed.keys() == self._callable.keys():
            lines.clear()  # The template's list says it all.
        told = [_with_lines(each, lines.get(place, [])) for place, each in enumerate(messages)]
        return tuple(filter(None, told))

    def require(self, names: Iterable[str]) -> tuple[bytes, ...]:
        """The message that shows the model those deferred tools which `tool_choice` names."""
        hidden = [
            Change("add", name)
            for name in names
            if name in self.offers and self.offers[name].is_deferred and name not in self._seen
        ]
        return self.follow([encode({"role": "system", "content": ""})], hidden) if hidden else ()

    def allow_only(self, names: Sequence[str]) -> None:
        self._begin_changes()
        for name in names:
            if name not in self.offers:
                raise InvalidInput(
                    f"tool_choice allows {name!r:.100}, which is not among the tools.",
                    param="tool_choice",
                )
        allowed = set(names)
        self._callable = {name: each for name, each in self._callable.items() if name in allowed}

    def given_to(self, chat: Chat) -> Chat:
        """The chat must have been made with the request's own `Tools.json` and `patterns`."""
        if not self._has_changed:
            return chat
        return replace(
            chat,
            tools=_as_list(self._listed.values()),
            tools_in_effect=_as_list(self._callable.values()) or JsonTools(b"[]"),
            bars_tools=not self._seen.keys() <= self._callable.keys(),
            input_patterns=_patterns(self._callable.values()),
        )

    def _begin_changes(self) -> None:
        if not self._has_changed:
            self._has_changed = True
            self.offers = dict(self.offers)
            self._listed = {
                name: each for name, each in self.offers.items() if not each.is_deferred
            }
            self._seen = dict(self._listed)
            self._callable = dict(self._listed)

    def _make(self, change: Change, joins_list: bool) -> list[str]:
        """The lines that tell the model of an addition."""
        if change.action == "remove all":
            self._callable.clear()
            return []
        if change.offer:
            self.offers[change.name] = change.offer
            if change.offer.is_deferred:
                return []
        offers = self._named(change.name)
        if change.action == "remove":
            for offer in offers:
                self._callable.pop(offer.name, None)
            return []
        if not offers:
            return [f"The tool {change.name} is not available."]
        lines = []
        for offer in offers:
            seen = self._seen.get(offer.name)
            if joins_list:
                self._listed[offer.name] = offer
            if joins_list or (seen and seen.json == offer.json):
                lines.append(f"You can call {offer.name}, as it is described above.")
            else:
                definition = json.dumps(msgspec.json.decode(offer.json), ensure_ascii=False)
                lines.append(f"You can now call this tool, as you call the others:\n{definition}")
            self._seen[offer.name] = self._callable[offer.name] = offer
        return lines

    def _named(self, name: str) -> list[Offer]:
        if name in self.offers:
            return [self.offers[name]]
        return [offer for offer in self.offers.values() if offer.namespace == name]


def _as_list(offers: Iterable[Offer]) -> JsonTools | None:
    members = b",".join([offer.json for offer in offers])
    return JsonTools(b"[%b]" % members) if members else None


def _patterns(offers: Iterable[Offer]) -> dict[str, str | None]:
    return {offer.name: offer.pattern for offer in offers if offer.kind == "custom"}


def _with_lines(message_json: bytes, lines: list[str]) -> bytes | None:
    """None for a system message that has nothing to say."""
    message: Object = msgspec.json.decode(message_json)
    content = message["content"]
    if not lines:
        return message_json if content or message["role"] != "system" else None
    parts = [text_part(content)] if content and isinstance(content, str) else list(content)
    message["content"] = content_of([*parts, text_part("\n".join(lines))])
    return encode(message)
