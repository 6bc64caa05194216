"""A request's body, from its JSON."""

from typing import TypeVar

import msgspec

from tokenlane.api.fields import Body
from tokenlane.api.ignored import FIELDS_HEADER, name_ignored
from tokenlane.api.reading import Reader, Unread, off_the_loop
from tokenlane.api.route import Call

T = TypeVar("T")


async def read_body(call: Call, reader: Reader[T], json: bytes) -> T:
    """It raises what decoding does, or an `InvalidInput` for a field that is refused."""
    try:
        return reader.decode(json)
    except msgspec.ValidationError:
        unread = Unread()
        body = reader.decode(await off_the_loop(len(json), reader.take_out, json, unread))
    name_ignored(call, FIELDS_HEADER, unread.ignored)
    if isinstance(body, Body):
        body.for_other_servers = unread.for_other_servers
    return body
