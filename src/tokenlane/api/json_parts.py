"""JSON that is written a part at a time, so that a huge answer never holds up the event loop."""

from collections.abc import Mapping, Sequence

import msgspec

# JSON never holds this byte, so it can keep a long list's place.
_PLACE = b"\0"
encode = msgspec.json.Encoder().encode


class LongList:
    """A list whose items become JSON as they are added."""

    __slots__ = ("parts",)

    def __init__(self) -> None:
        self.parts: list[bytes] = []

    def extend(self, items: Sequence[object]) -> None:
        if items:
            json = encode(items)[1:-1]
            self.parts.append(b"," + json if self.parts else json)


def encode_in_parts(value: object) -> list[bytes]:
    """The JSON of a value that may hold long lists."""
    lists: list[LongList] = []

    def keep_place(found: LongList) -> msgspec.Raw:
        lists.append(found)
        return msgspec.Raw(b"[%b]" % _PLACE)

    json = msgspec.json.encode(value, enc_hook=keep_place)
    if not lists:
        return [json]
    first, *between = json.split(_PLACE)
    parts = [first]
    for found, after in zip(lists, between, strict=True):
        parts += found.parts
        parts.append(after)
    return parts


def server_event(kind: str, fields: Mapping[str, object]) -> bytes:
    """A server-sent event whose name is also the `type` of its data."""
    data = b"".join(encode_in_parts({"type": kind, **fields}))
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)
