"""Fetching the images that messages name by URL, from the hosts that the operator lists."""

import asyncio
import base64
from typing import Any
from urllib.parse import urljoin

from tokenlane.chat.media.picture import MAX_IMAGE_BYTES, bad_image
from tokenlane.errors import InvalidInput
from tokenlane.pool.pool import before_waiting

MAX_REMOTE_IMAGES = 16
MAX_REDIRECTS = 3
DEADLINE_SECONDS = 10.0


async def inline_remote_images(messages: list[Any], hosts: tuple[str, ...]) -> int:
    """Replace remote image URLs by data: URLs, in place. Returns the characters added."""
    parts = [part for message in messages for part in parts_of(message) if _remote_url(part)]
    if len(parts) > MAX_REMOTE_IMAGES:
        raise bad_image(f"too many: at most {MAX_REMOTE_IMAGES} are fetched. Send data: URLs")
    if not parts:
        return 0
    before_waiting()
    import httpx2

    added = 0
    try:
        async with asyncio.timeout(DEADLINE_SECONDS), httpx2.AsyncClient(timeout=None) as client:
            for part in parts:
                data = await _fetch(client, _remote_url(part), hosts)
                part["image_url"] = {"url": f"data:;base64,{base64.b64encode(data).decode()}"}
                added += len(data)
    except TimeoutError:
        raise bad_image(f"did not arrive within {DEADLINE_SECONDS:g} seconds") from None
    except InvalidInput:
        raise
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, OverflowError) as error:
        raise bad_image(f"cannot be fetched ({type(error).__name__}). Check its URL") from None
    return added


def parts_of(message: Any) -> list[Any]:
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
