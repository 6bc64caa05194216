"""A request's body, from its JSON."""

import re
from json import dumps, loads
from typing import TypeVar

import msgspec

from tokenlane.api.fields import Body
from tokenlane.api.ignored import CONTENT_HEADER, FIELDS_HEADER, name_ignored
from tokenlane.api.reading import Reader, Unread, off_the_loop
from tokenlane.api.route import Call

T = TypeVar("T")
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")


async def read_body(call: Call, reader: Reader[T], json: bytes) -> T:
    """It raises what decoding does, or an `InvalidInput` for a field that is refused."""
    unread = Unread()
    try:
        try:
            return reader.decode(json)
        except msgspec.ValidationError:
            body = reader.decode(await off_the_loop(len(json), reader.take_out, json, unread))
    except msgspec.DecodeError:
        mended = await off_the_loop(len(json), _with_whole_characters, json)
        if mended is None:
            raise
        name_ignored(call, CONTENT_HEADER, ["surrogate"])
        return await read_body(call, reader, mended)
    name_ignored(call, FIELDS_HEADER, unread.ignored)
    if isinstance(body, Body):
        body.for_other_servers = unread.for_other_servers
    return body


def _with_whole_characters(json: bytes) -> bytes | None:
    """The body with U+FFFD for each half of a surrogate pair in its history, if there are any.

    A JavaScript client leaves such a half where it cuts a tool's output short.
    """
    if not _SURROGATE_ESCAPE.search(json):
        return None
    try:
        body = loads(json)
    except ValueError:
        return None
    chat = body.get("chat_request", body) if isinstance(body, dict) else None
    history = chat.get("messages") or chat.get("input") if isinstance(chat, dict) else None
    if not isinstance(history, list):
        return None
    count = 0
    for index, entry in enumerate(history):
        is_new = index == len(history) - 1 and _is_users_own(entry)
        if isinstance(entry, dict) and not is_new:
            text, found = _SURROGATE.subn("\ufffd", dumps(entry, ensure_ascii=False))
            history[index] = loads(text) if found else entry
            count += found
    return dumps(body).encode() if count else None


def _is_users_own(entry: object) -> bool:
    if not isinstance(entry, dict) or entry.get("role") != "user":
        return False
    content = entry.get("content")
    parts = content if isinstance(content, list) else []
    return not any(isinstance(part, dict) and part.get("type") == "tool_result" for part in parts)
