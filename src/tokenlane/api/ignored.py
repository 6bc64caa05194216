"""The headers that tell a client what of its request was ignored."""

from collections.abc import Iterable
from urllib.parse import quote

from tokenlane.api.route import Call

FIELDS_HEADER = "x-tokenlane-ignored-fields"
# For hosted tools, which the vendor's server would run. The prompt leaves those out.
TOOLS_HEADER = "x-tokenlane-ignored-tools"
_MAX_HEADER_CHARS = 1024


def name_ignored(call: Call, header: str, names: Iterable[str]) -> None:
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
