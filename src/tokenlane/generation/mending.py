"""A history always renders, because a client sends all of it with every request.

What has text becomes text, and what the model cannot take becomes a note that tells it so. Only a
new message of the user's is left to be refused. Nothing here runs until the renderer has refused a
chat, and each message keeps its index.
"""

import binascii
import json
from collections.abc import Callable, Iterator, Sequence
from email.message import Message as MediaType
from functools import partial
from typing import Any
from urllib.parse import unquote_to_bytes

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tokenlane.chat.chat_format import ChatFormat
from tokenlane.chat.media.slots import Slots
from tokenlane.chat.messages.conversation import JsonMessages, decode
from tokenlane.chat.messages.normalise import IMAGE_PARTS, TEXT_PARTS, image_url_of, usual_role
from tokenlane.chat.renderer import Renderer, cache_of, chat_format_of
from tokenlane.errors import InvalidInput
from tokenlane.generation.request import Chat
from tokenlane.tools import free_text_arguments

Object = dict[str, Any]
_NOT_TEXT = ("image/", "audio/", "video/", "application/pdf")
_ANSWERING_ROLES = ("assistant", "tool", "function")


class _Mended(Struct, frozen=True):
    json: bytes
    # The kinds of content that the model does not get as they were sent.
    ignored: tuple[str, ...] = ()

    def __sizeof__(self) -> int:
        return 200 + len(self.json) + sum([100 + len(kind) for kind in self.ignored])


# It changes a message in place, and adds the kinds that it could not keep to the list.
_Mend = Callable[[Object, list[str]], None]


def text_part(text: str) -> Object:
    return {"type": "text", "text": text}


def image_part(url: str) -> Object:
    return {"type": "image_url", "image_url": {"url": url}}


def note(kind: str, name: object = None) -> Object:
    """What the model reads in place of content that it cannot take."""
    what = f'{kind:.80} "{name:.200}"' if name and isinstance(name, str) else f"{kind:.80}"
    return text_part(f"[Left out: {what}. This model cannot read it.]")


def file_part(data: object, name: object) -> Object | None:
    """A file that is text or an image, from a data: URL or from bare base64."""
    if not isinstance(data, str):
        return None
    url = data if data[:5].lower() == "data:" else f"data:;base64,{data}"
    header, _, payload = url.partition(",")
    media_type = header[5:].lower()
    if media_type.startswith("image/") and not media_type.startswith("image/svg"):
        return image_part(data)
    if media_type.startswith(_NOT_TEXT):
        return None
    parsed = MediaType()
    try:
        parsed["content-type"] = media_type
        content = unquote_to_bytes(payload)
        if header.lower().endswith(";base64"):
            content = binascii.a2b_base64(content + b"==")
        text = content.decode(parsed.get_content_charset() or "utf-8-sig")
        text.encode()  # Some charsets can spell half of a surrogate pair.
    except (ValueError, LookupError):
        return None
    if "\0" in text or text.startswith("%PDF-"):
        return None
    return text_part(f"{name}\n\n{text}" if name and isinstance(name, str) else text)


def new_message_index(chat: Chat) -> int | None:
    """The user's newest message, unless the assistant has answered it."""
    if not chat.may_end_with_user:
        return None
    count = len(chat.messages) - chat.continue_final_message
    for index in reversed(range(count)):
        role = _role_of(decode(chat.messages[index], "messages"))
        if role not in ("system", "developer"):
            return None if role in _ANSWERING_ROLES else index
    return None


def mended_chats(renderer: Renderer, chat: Chat) -> Iterator[tuple[Chat, tuple[str, ...]]]:
    """Forms of a chat that each give up more than the last, with the kinds that they give up."""
    chat_format = chat_format_of(renderer, chat.chat_template, chat.has_tools)
    cache = cache_of(renderer, chat.cache_salt)
    new = new_message_index(chat)
    traits = chat_format.traits
    # The names are those in the cache, so each stands for one function of a message's JSON.
    steps: dict[str, _Mend] = {f"readable {traits.images}": partial(_readable, chat_format)}
    if not (traits.tool_calls and traits.tool_results):
        steps["in words"] = _in_words
    steps |= {"users' images": _only_users_images, "no images": _no_images, "in words": _in_words}
    messages = chat.messages
    ignored: dict[str, None] = {}
    for number, (name, mend) in enumerate(steps.items()):
        results = cache.each(name, messages, partial(_mended_at, mend, messages))
        if new is not None:
            results[new] = _Mended(messages[new])
            if number == 0:
                results[new] = _mended_at(_with_files_read, messages, new)
        changed = JsonMessages([result.json for result in results])
        if changed != messages:
            messages = changed
            ignored |= {kind: None for result in results for kind in result.ignored}
            yield replace(chat, messages=messages), tuple(ignored)


def _mended_at(mend: _Mend, messages: Sequence[bytes], index: int) -> _Mended:
    message = decode(messages[index], "messages")
    if not isinstance(message, dict):
        return _Mended(messages[index])
    before = msgspec.json.encode(message)
    ignored: list[str] = []
    mend(message, ignored)
    after = msgspec.json.encode(message)
    if after == before:
        return _Mended(messages[index])
    return _Mended(after, tuple(dict.fromkeys(ignored)))


def _role_of(message: object) -> str:
    role = message.get("role") if isinstance(message, dict) else None
    return usual_role(role) if isinstance(role, str) else ""


def _parts_of(message: Object) -> list[Any]:
    content = message.get("content")
    return content if isinstance(content, list) else []


def _append(message: Object, part: Object) -> None:
    content = message.get("content")
    message["content"] = [
        *(content if isinstance(content, list) else filter(None, [content])),
        part,
    ]


def _is_image(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS


def _file_of(part: Object) -> Object:
    file = part.get("file")
    return file if isinstance(file, dict) else part


def _with_files_read(message: Object, ignored: list[str]) -> None:
    parts = _parts_of(message)
    for index, part in enumerate(parts):
        if isinstance(part, dict) and part.get("type") in ("file", "input_file"):
            file = _file_of(part)
            parts[index] = file_part(file.get("file_data"), file.get("filename")) or part


def _readable(chat_format: ChatFormat, message: Object, ignored: list[str]) -> None:
    """Only text, images that this model can read, and calls of functions."""
    _with_files_read(message, ignored)
    _with_function_calls(message)
    if message.get("audio"):
        del message["audio"]
        _append(message, {"type": "audio"})
    if not isinstance(message.get("content"), str | list | None):
        message["content"] = json.dumps(message["content"], ensure_ascii=False)
    parts = _parts_of(message)
    for index, part in enumerate(parts):
        if not _can_read(chat_format, part):
            fields = part if isinstance(part, dict) else {"text": json.dumps(part)}
            kind = "image" if _is_image(part) else str(fields.get("type") or "content")
            ignored.append(kind[:100])
            parts[index] = _text_in(fields) or note(kind, _file_of(fields).get("filename"))


def _can_read(chat_format: ChatFormat, part: object) -> bool:
    if not isinstance(part, dict):
        return isinstance(part, str)
    if (kind := part.get("type")) in TEXT_PARTS:
        return isinstance(part.get(kind if kind in ("refusal", "thinking") else "text"), str)
    if not (_is_image(part) and chat_format.traits.images):
        return False
    try:
        Slots(chat_format.core, [image_url_of(part)], None)
    except InvalidInput:
        return False
    return True


def _text_in(part: Object) -> Object | None:
    """The text of a kind of part that we do not know."""
    values = [part.get("text"), part.get("content"), *_parts_of(part)]
    values = [value.get("text") if isinstance(value, dict) else value for value in values]
    text = "\n".join(value for value in values if value and isinstance(value, str))
    return text_part(text) if text else None


def _with_function_calls(message: Object) -> None:
    """The calls of custom tools, and OpenAI's retired form of a call and its result."""
    if message.get("role") == "function":
        message["role"] = "tool"
    if message.get("function_call"):
        # Some clients give the same call in both forms.
        retired = [{"function": message.pop("function_call")}]
        message["tool_calls"] = message.get("tool_calls") or retired
    for call in _calls_of(message):
        if isinstance(custom := call.get("custom"), dict):
            del call["custom"]
            arguments = free_text_arguments(custom.get("input"))
            call["type"] = "function"
            call["function"] = {"name": custom.get("name"), "arguments": arguments}


def _calls_of(message: Object) -> list[Object]:
    calls = message.get("tool_calls")
    return [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []


def _only_users_images(message: Object, ignored: list[str]) -> None:
    """Many templates have a place for an image only in a user's turn."""
    if _role_of(message) != "user":
        _no_images(message, ignored)


def _no_images(message: Object, ignored: list[str]) -> None:
    parts = _parts_of(message)
    for index, part in enumerate(parts):
        if _is_image(part):
            ignored.append("image")
            parts[index] = note("image")


def _in_words(message: Object, ignored: list[str]) -> None:
    """Calls, results and unusual roles, as text that any template can write."""
    role = _role_of(message)
    functions = [call.get("function") for call in _calls_of(message)]
    if role == "assistant" and functions and all(isinstance(each, dict) for each in functions):
        ignored.append("tool_calls")
        for call in _calls_of(message):
            arguments = call["function"].get("arguments") or {}
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            _append(message, text_part(f"[Call of {call['function'].get('name')}: {arguments}]"))
        del message["tool_calls"]
    elif role not in ("", "system", "developer", "user", "assistant"):
        ignored.append(role[:100])
        content = message.get("content") or []
        label = "[Result of the call]" if role == "tool" else f"[Message from {role:.80}]"
        message["role"] = "user"
        message["content"] = [label, *(content if isinstance(content, list) else [content])]
        message.pop("tool_call_id", None)
