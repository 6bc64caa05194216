"""The headers that tell a client what of its request was ignored."""

from collections.abc import Iterable
from typing import TYPE_CHECKING
from urllib.parse import quote

from tokenlane.generation.prompts import Rendered

if TYPE_CHECKING:
    from tokenlane.api.route import Call

FIELDS_HEADER = "x-tokenlane-ignored-fields"
# For hosted tools, which the vendor's server would run. The prompt leaves those out.
TOOLS_HEADER = "x-tokenlane-ignored-tools"
# For the kinds of content in a history that the model does not get as they were sent.
CONTENT_HEADER = "x-tokenlane-ignored-content"
_MAX_HEADER_CHARS = 1024
# Pairs of a header and a name in it.
Ignored = tuple[tuple[str, str], ...]


def name_ignored_in(call: "Call", rendered: Rendered) -> None:
    if rendered.ignored_fields or rendered.ignored_content:
        name_ignored(call, FIELDS_HEADER, rendered.ignored_fields)
        name_ignored(call, CONTENT_HEADER, rendered.ignored_content)


def name_ignored(call: "Call", header: str, names: Iterable[str]) -> None:
    """Add to the header. The names are a client's text, so they are escaped as in a URL."""
    if not names:
        return
    key = header.encode()
    value = dict(call.reply_headers).get(key, b"").decode()
    for name in names:
        if len(value) >= _MAX_HEADER_CHARS:
            break
        escaped = quote(name[:_MAX_HEADER_CHARS], safe="") or '""'
        if escaped not in value.split(", "):
            value += f", {escaped}" if value else escaped
    if value:
        others = [pair for pair in call.reply_headers if pair[0] != key]
        call.reply_headers[:] = [*others, (key, value[:_MAX_HEADER_CHARS].rstrip(", ").encode())]
