"""The images of a chat: fetching those that it names by URL, and weighing their work."""

import asyncio
import base64
from collections.abc import Sequence
from itertools import chain
from typing import Any
from urllib.parse import urljoin

import msgspec

from tokenlane.chat.media.picture import MAX_IMAGE_BYTES, bad_image
from tokenlane.chat.messages.conversation import JsonMessages, decode
from tokenlane.errors import InvalidInput
from tokenlane.generation.mending import new_message_index
from tokenlane.generation.request import Chat

MAX_REMOTE_IMAGES = 16
MAX_REDIRECTS = 3
DEADLINE_SECONDS = 10.0
# A tiny image can expand to thousands of ids, which is the work of this much text.
_IMAGE_CHARS = 32 * 1024


async def with_images(chat: Chat, hosts: tuple[str, ...]) -> Chat:
    """The chat with remote images from these hosts inside it, and their work in its size."""
    # JSON can spell the word with escapes, so a message that has one is opened too.
    opened = {
        index: decode(json, "messages")
        for index, json in enumerate(chat.messages)
        if b"image" in json or b"\\u00" in json
    }
    size = chat.size + _IMAGE_CHARS * _count_images(list(opened.values()))
    messages = chat.messages
    added = 0
    if hosts and opened:
        new = new_message_index(chat)
        required = [message for index, message in opened.items() if index == new]
        earlier = [message for index, message in opened.items() if index != new]
        added = await inline_remote_images(required, hosts, earlier)
    if added:
        size += added
        messages = JsonMessages(messages)
        for index, message in opened.items():
            messages[index] = msgspec.json.encode(message)
    return msgspec.structs.replace(chat, messages=messages, size=size)


async def inline_remote_images(
    messages: list[Any], hosts: tuple[str, ...], earlier: Sequence[Any] = ()
) -> int:
    """Replace remote image URLs by data: URLs, in place. Returns the characters added.

    An image of the `earlier` messages that cannot be fetched keeps its URL, and becomes a note.
    """
    required = _remote_parts(messages)
    if len(required) > MAX_REMOTE_IMAGES:
        raise bad_image(f"too many: at most {MAX_REMOTE_IMAGES} are fetched. Send data: URLs")
    parts = [*required, *reversed(_remote_parts(earlier))][:MAX_REMOTE_IMAGES]
    if not parts:
        return 0
    import httpx2

    # They are fetched together, so that a slow one costs no other its time.
    async with httpx2.AsyncClient(timeout=None) as client:
        outcomes = await asyncio.gather(*[_inline(client, part, hosts) for part in parts])
    for outcome in outcomes[: len(required)]:
        if isinstance(outcome, InvalidInput):
            raise outcome
    return sum(outcome for outcome in outcomes if isinstance(outcome, int))


async def _inline(client: Any, part: Any, hosts: tuple[str, ...]) -> int | InvalidInput:
    import httpx2

    try:
        async with asyncio.timeout(DEADLINE_SECONDS):
            data = await _fetch(client, _remote_url(part), hosts)
    except TimeoutError:
        return bad_image(f"did not arrive within {DEADLINE_SECONDS:g} seconds")
    except InvalidInput as error:
        return error
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, OverflowError) as error:
        return bad_image(f"cannot be fetched ({type(error).__name__}). Check its URL")
    part["image_url"] = {"url": f"data:;base64,{base64.b64encode(data).decode()}"}
    return len(data)


def _remote_parts(messages: Sequence[Any]) -> list[Any]:
    return [part for message in messages for part in _parts_of(message) if _remote_url(part)]


def _count_images(messages: list[Any]) -> int:
    """Any part that is not text counts: the renderer refuses the rest."""
    parts = chain.from_iterable(map(_parts_of, messages))
    return sum(type(part) is dict and part.get("type") != "text" for part in parts)


def _parts_of(message: Any) -> list[Any]:
    content = message.get("content") if type(message) is dict else None
    return content if type(content) is list else []


def _remote_url(part: Any) -> str:
    source = part.get("image_url") if type(part) is dict else None
    url = source.get("url") if type(source) is dict else source
    return url if type(url) is str and url[:8].lower().startswith(("http://", "https://")) else ""


async def _fetch(client: Any, url: str, hosts: tuple[str, ...]) -> bytes:
    for _ in range(MAX_REDIRECTS + 1):
        # The host is read from the request that will be sent, so two parsers cannot disagree.
        request = client.build_request("GET", url, headers={"accept-encoding": "identity"})
        if request.url.scheme not in ("http", "https") or request.url.host not in hosts:
            raise bad_image(
                f"is on the host {request.url.host!r:.80}, which is not among the server's "
                "--allowed-media-domains. Send a data: URL"
            )
        response = await client.send(request, stream=True)
        try:
            if not response.has_redirect_location:
                return await _read(response)
            url = urljoin(url, response.headers["location"])
        finally:
            await response.aclose()
    raise bad_image(f"is behind over {MAX_REDIRECTS} redirects. Send its final URL")


async def _read(response: Any) -> bytes:
    if response.status_code != 200:
        raise bad_image(f"cannot be fetched: its host answered {response.status_code}")
    data = bytearray()
    async for chunk in response.aiter_raw():
        data += chunk
        if len(data) > MAX_IMAGE_BYTES:
            raise bad_image(f"is over {MAX_IMAGE_BYTES >> 20} MiB. Scale it down")
    return bytes(data)
