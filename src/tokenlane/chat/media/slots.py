"""Putting images into a rendered prompt, and finding them again in its ids."""

import hashlib
import re
from collections.abc import Sequence

from tokenlane.chat.media.layouts import layout_of
from tokenlane.chat.media.picture import bad_image, read_picture
from tokenlane.chat.overflow import TooLong
from tokenlane.chat.templates.probe import Message
from tokenlane.errors import TooMuchHistory
from tokenlane.prompt import Media
from tokenlane.tokenizer.core import Core

MAX_IMAGES = 256
MAX_IMAGE_IDS = 2**19
_TOKEN = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


def find_images(messages: Sequence[Message]) -> list[object]:
    """The URL of each image, in order."""
    contents = (message["content"] for message in messages if type(message["content"]) is list)
    return [part["url"] for content in contents for part in content if part["type"] == "image"]


def without_urls(message: Message) -> Message:
    """A template needs to know only that an image is there."""
    if type(message["content"]) is not list:
        return message
    parts = [{"type": "image"} if part["type"] == "image" else part for part in message["content"]]
    return message | {"content": parts}


def _too_many(reason: str) -> TooMuchHistory:
    problem = f"An image too many: {reason}."
    return TooMuchHistory(problem, "Drop older turns.", option=None, param="messages")


def check_image_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise _too_many(f"there are {count}, and the limit is {MAX_IMAGES}")


class Slots:
    def __init__(self, core: Core, urls: Sequence[object], limit: int | None) -> None:
        check_image_count(len(urls))
        self._ids = core.added_ids
        self._layout, settings = layout_of(core.info)
        self._pictures = [read_picture(url) for url in urls]
        self._texts: list[str] = []
        # A few bytes can announce a huge image, so the ids are counted before any is built.
        count = 0
        for _, width, height in self._pictures:
            self._texts.append(self._layout.expand(settings, width, height))
            count += sum(map(self._texts[-1].count, "<["))
            if limit is not None and count > limit:
                raise TooLong(count, f"at least {count} tokens in its images,")
            if count > MAX_IMAGE_IDS:
                raise _too_many(f"together they take over {MAX_IMAGE_IDS} tokens")

    def expand(self, tagged: str) -> str:
        """Markers that a caller wrote still have the guard's tags, so they are not found here."""
        first, *rest = tagged.split(self._layout.marker)
        if len(rest) != len(self._texts):
            raise bad_image(
                f"has no slot of its own: the chat template wrote {len(rest)} image markers for "
                f"{len(self._texts)} images. Put images in user messages"
            )
        return first + "".join(map(str.__add__, self._texts, rest))

    def locate(self, ids: list[int]) -> tuple[Media, ...]:
        """A slot runs from the first token of its text to the last."""
        media = []
        end = 0
        for picture, text in zip(self._pictures, self._texts, strict=True):
            tokens = _TOKEN.findall(text)
            try:
                offset = end = ids.index(self._ids[tokens[0]], end)
                for _ in range(tokens.count(tokens[-1])):
                    end = ids.index(self._ids[tokens[-1]], end) + 1
            except (KeyError, ValueError):
                raise bad_image(
                    f"needs the token {tokens[0]}, which this tokenizer lacks"
                ) from None
            digest = hashlib.sha256(picture.data).hexdigest()
            media.append(Media(offset, end - offset, digest, picture.data))
        return tuple(media)
