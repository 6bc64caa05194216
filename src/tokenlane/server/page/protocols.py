"""Which protocol a body is for. Clients mix them, so the signs of each are weighed.

A sign is something that one of the possible protocols has, and that the others lack. The shapes of
tools and messages outweigh any number of top-level fields, since a wrong reading loses those.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, NamedTuple, get_args

import msgspec

from tokenlane.api.chat_fields import ChatMessage
from tokenlane.api.completions.read import ChatRequest, CompletionRequest
from tokenlane.api.fields import Body, Object
from tokenlane.api.messages.history import AnthropicMessage, AnyBlock
from tokenlane.api.messages.read import CountTokensRequest
from tokenlane.api.responses.read import ResponsesRequest
from tokenlane.chat.messages.normalise import IMAGE_PARTS, TEXT_PARTS
from tokenlane.errors import InvalidInput

Protocol = Literal["chat", "messages", "responses", "completions"]
# A protocol, and words for what points to it.
_Sign = tuple[Protocol, str]

# In a tie, the earlier one wins.
_BODIES: dict[Protocol, type[Body]] = {
    "chat": ChatRequest,
    "messages": CountTokensRequest,
    "responses": ResponsesRequest,
    "completions": CompletionRequest,
}
# A body is possible for a protocol if it has one of these fields.
_INPUT_FIELDS: dict[Protocol, set[str]] = {
    "chat": {"messages"},
    "messages": {"messages"},
    "responses": {"input", "instructions"},
    "completions": {"prompt"},
}
_CHAT_KEYS = {*ChatMessage.__struct_fields__} - {*AnthropicMessage.__struct_fields__}
_ANTHROPIC_KEYS = {*AnthropicMessage.__struct_fields__} - {*ChatMessage.__struct_fields__}
_CHAT_PARTS = {"image_url", "audio_url", "video_url", "input_audio", "file", "refusal"}
_ANTHROPIC_BLOCKS = {kind.__struct_config__.tag for kind in get_args(AnyBlock)}
_ANTHROPIC_BLOCKS -= {*TEXT_PARTS, *IMAGE_PARTS}


class Evidence(NamedTuple):
    protocol: Protocol
    shapes: list[str]
    fields: list[str]


class Verdict(NamedTuple):
    protocol: Protocol
    signs: list[str]
    # Another protocol that the body may well be for.
    rival: Protocol | None = None


def protocol_of(body: Object | list[Any]) -> Verdict:
    """A list is a conversation alone."""
    if isinstance(body, list):
        possible: list[Protocol] = ["chat", "messages", "responses"]
        shapes = {*_message_signs(body), *_item_signs(body)}
        fields = set(_opening_signs(body))
    else:
        possible = [each for each in _BODIES if not _INPUT_FIELDS[each].isdisjoint(body)]
        shapes = {*_message_signs(body.get("messages")), *_tool_signs(body)}
        fields = {*_opening_signs(body.get("messages")), *_field_signs(body, possible)}
    if not possible:
        raise InvalidInput('A request body needs "messages", "input" or "prompt".', param="body")
    if len(possible) == 1:
        return Verdict(possible[0], [])
    weighed = [Evidence(each, _of(each, shapes), _of(each, fields)) for each in possible]
    best, second, *_ = sorted(weighed, key=_weight, reverse=True)
    is_close = len(best.shapes) == len(second.shapes)
    is_one_sided = best.fields and not (second.shapes or second.fields)
    rival = second.protocol if is_close and not is_one_sided else None
    return Verdict(best.protocol, best.shapes + best.fields, rival)


def _weight(evidence: Evidence) -> tuple[int, int]:
    return len(evidence.shapes), len(evidence.fields)


def _of(protocol: Protocol, signs: set[_Sign]) -> list[str]:
    return sorted(words for owner, words in signs if owner == protocol)


def _field_signs(body: Object, possible: list[Protocol]) -> Iterator[_Sign]:
    """The protocols' own classes say which fields they take, and with what values."""
    for name, value in body.items():
        if name in ("messages", "tools") or value is None:
            continue
        owners = [each for each in possible if name in _field_types(each)]
        if len(owners) > 1:
            owners = [each for each in owners if _fits(value, _field_types(each)[name])]
        if len(owners) == 1:
            yield owners[0], f'"{name}"'
    if str(body.get("model")).startswith("claude"):
        yield "messages", "the model's name"


def _fits(value: object, kind: Any) -> bool:
    try:
        msgspec.json.decode(msgspec.json.encode(value), type=kind)
    except (ValueError, RecursionError):
        return False
    return True


@cache
def _field_types(protocol: Protocol) -> dict[str, Any]:
    """A field that a protocol refuses is its own too."""
    kind = _BODIES[protocol]
    members = {each.encode_name: each.type for each in msgspec.structs.fields(kind)}
    return dict.fromkeys(kind.refused, Any) | members


def _opening_signs(messages: object) -> Iterator[_Sign]:
    """Anthropic's clients put the system prompt in a field."""
    match messages:
        case [{"role": "system"}, *_]:
            yield "chat", "an opening system message"


def _tool_signs(body: Object) -> Iterator[_Sign]:
    for tool in _objects(body.get("tools")):
        match tool:
            case {"function": _} | {"custom": _} | {"parameters": _} | {"type": "function"}:
                yield "chat", "a function tool"
            case {"input_schema": _}:
                yield "messages", 'a tool with "input_schema"'
            case {"type": str(), "name": _} | {"mcp_server_name": _}:
                yield "messages", "a built-in tool"
            case {"type": str(kind)} if kind.rpartition("_")[2].isdigit():
                yield "messages", "a built-in tool"
    match body.get("tool_choice"):
        case {"type": "auto" | "any" | "tool" | "none"}:
            yield "messages", 'the shape of "tool_choice"'
        case {"type": str()} | str():
            yield "chat", 'the shape of "tool_choice"'


def _message_signs(messages: object) -> Iterator[_Sign]:
    for message in _objects(messages):
        if (role := message.get("role")) in ("tool", "function", "developer"):
            yield "chat", f'the role "{role}"'
        # Either protocol's clients mark a message for the cache.
        for key in _CHAT_KEYS.intersection(message) - {"cache_control"}:
            yield "chat", f'a message\'s "{key}"'
        for key in _ANTHROPIC_KEYS.intersection(message):
            yield "messages", f'a message\'s "{key}"'
        for part in _objects(message.get("content")):
            kind = str(part.get("type"))[:40]
            is_anthropics = kind in _ANTHROPIC_BLOCKS or kind.endswith("_tool_result")
            if is_anthropics or "source" in part or "signature" in part:
                yield "messages", f'a block of the type "{kind}"'
            elif kind in _CHAT_PARTS or kind == "image":
                yield "chat", f'a part of the type "{kind}"'


def _item_signs(items: list[Any]) -> Iterator[_Sign]:
    for item in _objects(items):
        if "type" in item and "role" not in item:
            yield "responses", f'an item of the type "{item["type"]!s:.40}"'
        for part in _objects(item.get("content")):
            if (kind := part.get("type")) in ("input_text", "output_text", "input_file"):
                yield "responses", f'a part of the type "{kind}"'


def _objects(value: object) -> list[Object]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
