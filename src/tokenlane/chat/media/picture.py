"""An image's bytes and size, read without decoding a pixel."""

import binascii
import io
import struct
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from tokenlane import forks
from tokenlane.errors import InvalidInput

MAX_IMAGE_BYTES = 20 * 2**20
MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_ORIENTATION = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)


class Picture(NamedTuple):
    data: bytes
    # The size is as a viewer shows the image, after any EXIF rotation.
    width: int
    height: int


def read_picture(url: object) -> Picture:
    data = _data_of(url)
    _import_readers()
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            width, height = image.size
            if image.format == "PNG" and (exif := _png_exif(data)):
                image.info["exif"] = exif
            # A PNG's own `getexif` decodes the pixels, so the base class's is called.
            orientation = Image.Image.getexif(image).get(_ORIENTATION)
    except Image.DecompressionBombError:
        width = height = MAX_PIXELS
    except Exception as error:  # Pillow's readers raise a dozen kinds.
        raise bad_image(f"cannot be read. Send a whole {', '.join(_FORMATS)} file") from error
    if not 0 < width * height <= MAX_PIXELS:
        raise bad_image(f"must have 1 to {MAX_PIXELS} pixels. Scale it down")
    if orientation in _QUARTER_TURNS:
        return Picture(data, width=height, height=width)
    return Picture(data, width, height)


@cache
@forks.held_off()
def _import_readers() -> None:
    from PIL import Image

    Image.init()


def bad_image(problem: str) -> InvalidInput:
    return InvalidInput(f"An image {problem}.", param="messages")


def _data_of(url: object) -> bytes:
    if not isinstance(url, str) or url[:5].lower() != "data:":
        raise bad_image(
            "must be a data: URL. Files are never read, and a server fetches other URLs only from "
            "its --allowed-media-domains"
        )
    header, _, payload = url.partition(",")
    try:
        data = unquote_to_bytes(payload) if "%" in payload else payload.encode()
        if header.lower().endswith(";base64"):
            data = binascii.a2b_base64(data + b"==")
    except ValueError as error:
        raise bad_image("has a data: URL that is not valid base64") from error
    if len(data) > MAX_IMAGE_BYTES:
        raise bad_image(f"is over {MAX_IMAGE_BYTES >> 20} MiB. Scale it down")
    return data


def _png_exif(data: bytes) -> bytes | None:
    """The EXIF chunk may follow the pixels, where Pillow does not look until it decodes them."""
    at = 8
    while at + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"eXIf":
            return data[at + 8 : at + 8 + size]
        at += size + 12
    return None
