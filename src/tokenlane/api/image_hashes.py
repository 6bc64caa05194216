"""An image's key in vLLM's caches. A router that knows it can send a request where it is cached."""

import hashlib
import io
from collections.abc import Iterator
from typing import Any

from tokenlane.generation.settings import MediaHashes

# What vLLM adds to the key of an image that it had to convert.
_CONVERSION = {"image_mode": "RGB", "rgba_background_color": (255, 255, 255)}
_LIST = b"\x01"
_MAPPING = b"\x02"
_LEAF = b"\x03"


def vllm_hash(image: bytes, settings: MediaHashes) -> str:
    """It holds for a vLLM with no --media-io-kwargs and no --mm-processor-kwargs."""
    if settings.algorithm == "blake3":
        from blake3 import blake3

        digest: Any = blake3()
    else:
        digest = hashlib.new(settings.algorithm)
    content = image if _is_plain_rgb(image) else {"io_config": _CONVERSION, "data": image}
    parts = [
        *(*_sized(b"image"), _LEAF, *_sized(b"image"), *_tagged(content)),
        *(*_sized(b"model_id"), *_tagged(settings.model)),
    ]
    for part in parts:
        digest.update(part)
    return f"content:{digest.hexdigest()}"


def _is_plain_rgb(image: bytes) -> bool:
    """Only the header is read."""
    from PIL import Image

    with Image.open(io.BytesIO(image)) as opened:
        return opened.mode == "RGB" and "transparency" not in opened.info


def _tagged(value: object) -> Iterator[bytes]:
    match value:
        case dict():
            yield from (_MAPPING, _number(len(value)))
            for key, item in value.items():
                yield from (*_sized(key.encode()), *_tagged(item))
        case tuple():
            yield from (_LIST, _number(len(value)))
            for item in value:
                yield from _tagged(item)
        case int():
            yield from (_LEAF, *_sized(_number(value)))
        case str():
            yield from (_LEAF, *_sized(value.encode()))
        case bytes():
            yield from (_LEAF, *_sized(value))


def _sized(data: bytes) -> tuple[bytes, bytes]:
    return _number(len(data)), data


def _number(value: int) -> bytes:
    return value.to_bytes(8, "little")
