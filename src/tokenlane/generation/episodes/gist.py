"""What a message says, apart from how a client has written it.

Clients write arguments again with other spacing, rename call ids, drop reasoning and add fields of
their own. None of that changes a message's key.
"""

from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import pairwise
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tokenlane.chat.messages.conversation import decode
from tokenlane.chat.messages.normalise import IMAGE_PARTS, TEXT_PARTS, image_url_of, usual_role
from tokenlane.chat.renderer import Renderer, cache_of, chat_format_of
from tokenlane.chat.templates.probe import REASONING_FIELDS, Message
from tokenlane.generation.request import Chat
from tokenlane.tools import free_text_arguments

CallIds = tuple[str | None, ...]
_DIGEST_BYTES = 12
_GIST_BYTES = 200
# A template may read these fields of a message too, but they do not count as more that it says.
_NO_EXTRAS = {"role", "content", "id", "tool_call_id", "cache_control"}
_call_ids_of = attrgetter("call_ids")
_encode = msgspec.json.Encoder(order="sorted").encode


class Gist(Struct, frozen=True, gc=False):
    key: bytes
    role: str
    # The digest of its reasoning, or else empty.
    reasoning: bytes = b""
    # The ids of its calls, or that of the call which it answers.
    call_ids: CallIds = ()
    # Whether it has calls and no text. It may then be the rest of the message before it.
    is_only_calls: bool = False

    def __sizeof__(self) -> int:
        return _GIST_BYTES + sum(call_id.__sizeof__() for call_id in self.call_ids)


class History(Struct, frozen=True):
    """A conversation in which each reply is one message."""

    messages: list[bytes]
    gists: list[Gist]


class Said(Struct):
    """The parts of an assistant's message. A call is its id, its name and its arguments."""

    content: str = ""
    reasoning: str = ""
    calls: list[tuple[str | None, str, Any]] = []

    def gist(self) -> Gist:
        content = self.content.strip()
        calls = [(name, _as_value(arguments)) for _, name, arguments in self.calls]
        reasoning = self.reasoning.strip()
        return Gist(
            digest(_encode(["assistant", content, calls])),
            "assistant",
            digest(reasoning.encode()) if reasoning else b"",
            tuple([call_id for call_id, _, _ in self.calls]),
            is_only_calls=bool(calls) and not content,
        )

    def message(self) -> Message:
        calls = [
            {"id": call_id, "function": {"name": name, "arguments": arguments}}
            for call_id, name, arguments in self.calls
        ]
        message = {"role": "assistant", "content": self.content, "tool_calls": calls}
        return message | {"reasoning": self.reasoning} if self.reasoning else message


def digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=_DIGEST_BYTES).digest()


def digests_from_the_end(gists: list[Gist], indices: list[int]) -> Iterator[tuple[int, bytes]]:
    """For each of some ascending indices, the digest of the keys up to and including that one."""
    if not indices:
        return
    keys = [gist.key for gist in gists]
    # Mostly the last is all that is needed.
    yield indices[-1], digest(b"".join(keys[: indices[-1] + 1]))
    hasher = blake2b(digest_size=_DIGEST_BYTES)
    earlier = []
    for before, index in pairwise([-1, *indices[:-1]]):
        hasher.update(b"".join(keys[before + 1 : index + 1]))
        earlier.append((index, hasher.digest()))
    yield from reversed(earlier)


def read_history(renderer: Renderer, chat: Chat) -> History:
    """A job for the pool."""
    template_keys = chat_format_of(renderer, chat.chat_template, chat.has_tools).traits.keys
    messages = chat.messages

    def read(index: int) -> Gist:
        return _gist(messages[index], template_keys)

    cache = cache_of(renderer, chat.cache_salt)
    gists = cache.each(f"gist {hash(template_keys)}", messages, read)
    if not any(map(_call_ids_of, gists)):
        return History(messages, gists)
    history = History([], [])
    # The ids of the latest calls, if there are several.
    open_calls: CallIds = ()
    last_role = ""
    for json, gist in zip(messages, gists, strict=True):
        if gist.role == "assistant":
            if gist.is_only_calls and last_role == "assistant":
                history.gists.pop()
                joined = said_in([history.messages.pop(), json])
                json = _encode(joined.message())
                gist = joined.gist()
            open_calls = gist.call_ids if len(gist.call_ids) > 1 else ()
        elif open_calls and gist.call_ids and gist.call_ids[0] in open_calls:
            # Ids do not count, but which of several calls a result answers does.
            gist = replace(gist, key=gist.key + b"%d" % open_calls.index(gist.call_ids[0]))
        history.messages.append(json)
        history.gists.append(gist)
        last_role = gist.role
    return history


def said_in(jsons: Iterable[bytes]) -> Said:
    """What some messages say together. The role of each one's gist must be "assistant"."""
    said = Said()
    for json in jsons:
        _add(said, decode(json, "messages"))
    return said


def _gist(json: bytes, template_keys: frozenset[str]) -> Gist:
    try:
        message = decode(json, "messages")
        role = usual_role(message["role"])
        if role == "assistant":
            said = Said()
            _add(said, message)
            return said.gist()
        extras = {
            key: value
            for key, value in message.items()
            if key in template_keys and key not in _NO_EXTRAS and value is not None
        }
        call_ids: CallIds = ()
        if role == "tool":
            extras.pop("name", None)  # Only one protocol has it, and it repeats the call's.
            call_ids = (_optional_text(message.get("tool_call_id")),)
        parts = list(map(_value_of_part, _parts(message)))
        return Gist(digest(_encode([role, parts, extras])), role, call_ids=call_ids)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        # It is no message that we know. If the renderer refuses it, that says why.
        return Gist(digest(json), "")


def _add(said: Said, message: Message) -> None:
    said.reasoning += next(filter(None, map(message.get, REASONING_FIELDS)), "")
    for part in _parts(message):
        if part["type"] == "thinking":
            said.reasoning += part["thinking"]
        else:
            said.content += part["text"]
    for call in message.get("tool_calls") or ():
        call_id = _optional_text(call.get("id"))
        if custom := call.get("custom"):
            said.calls.append((call_id, custom["name"], free_text_arguments(custom["input"])))
        else:
            function = call["function"]
            said.calls.append((call_id, function["name"], function.get("arguments")))


def _parts(message: Message) -> Sequence[Message]:
    content = message.get("content") or ()
    parts: Any = [content] if type(content) is str else content
    return [{"type": "text", "text": part} if type(part) is str else part for part in parts]


def _value_of_part(part: Message) -> object:
    if part.get("type") in TEXT_PARTS and "text" in part:
        return part["text"]
    if part.get("type") in IMAGE_PARTS:
        return {"image": image_url_of(part)}
    return {key: value for key, value in part.items() if key != "cache_control"}


def _optional_text(value: object) -> str | None:
    if value is None or type(value) is str:
        return value
    raise TypeError


def _number(text: str) -> float:
    """JavaScript writes 1.0 as 1."""
    number = float(text)
    return int(number) if number.is_integer() else number


_decode_arguments = msgspec.json.Decoder(float_hook=_number).decode


def _as_value(arguments: object) -> object:
    """Arguments that are no JSON stay text."""
    text = arguments if isinstance(arguments, str) else _encode(arguments or {}).decode()
    try:
        return msgspec.Raw(_encode(_decode_arguments(text.strip() or "{}")))
    except (ValueError, RecursionError):
        return text
