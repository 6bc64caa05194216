"""The content of one entry of a history, of whatever kind, as a chat's text and images.

What has text becomes text. The rest becomes a note for the model, and a header tells the client.
"""

import json
import re
from typing import Any

from tokenlane.api.fields import Object
from tokenlane.api.ignored import CONTENT_HEADER, FIELDS_HEADER, TOOLS_HEADER, Ignored
from tokenlane.api.reading import MAX_NAMES, Unread
from tokenlane.generation.mending import image_part, note, text_part

# These fields say which object this is, and nothing that a model could use.
LABELS = frozenset(
    {"type", "id", "call_id", "tool_use_id", "caller", "created_by", "execution"}
    | {"cache_control", "prompt_cache_breakpoint", "citations", "signature", "fingerprint"}
)
# The model needs no name for these fields.
_TEXT_KEYS = ("text", "content", "output")
_is_base64 = re.compile(r"[A-Za-z0-9+/_-]{256,}={0,2}").fullmatch


class Content:
    def __init__(self) -> None:
        self.unread = Unread()
        # Why the entry is refused, if it is the user's newest message.
        self.refusal: str | None = None
        self._ignored: dict[tuple[str, str], None] = {}

    @property
    def ignored(self) -> Ignored:
        fields = sorted(self.unread.ignored, key=lambda path: -path.count("."))
        return (*[(FIELDS_HEADER, path) for path in fields], *self._ignored)

    def ignore(self, kind: str, header: str = CONTENT_HEADER) -> None:
        """Tell the client that the model does not get this kind as it was sent."""
        if len(self._ignored) < MAX_NAMES:
            self._ignored[header, kind[:100]] = None

    def ignore_tool(self, name: str) -> None:
        self.ignore(name, TOOLS_HEADER)

    def note(self, kind: str, name: object = None) -> Object:
        self.ignore(kind)
        self.refusal = self.refusal or f"this model cannot read its {kind!r:.80}. Send it as text"
        return note(kind, name)

    def unknown(self, value: object) -> list[Object]:
        """A kind that we have never seen, or a known one in a shape that it should not have."""
        if not isinstance(value, dict):
            return self.written(value)
        kind = str(value.get("type") or "content")
        self.ignore(kind)
        if any(map(value.get, (*_TEXT_KEYS, "image_url"))):
            return self.written(value)
        readable = {key: inner for key, inner in value.items() if not _is_opaque(key, inner)}
        return _joined([self.note(kind), *self._fields(readable)])

    def misfit(self, message: Object, error: Exception) -> Object:
        """A message with a role or a shape that its protocol lacks, as one of the user's."""
        self.ignore("message")
        parts = self.written(message)
        self.refusal = f"{error!s:.300}"
        return {"role": "user", "content": parts}

    def bare(self, value: object) -> list[Object]:
        """A result that is neither a text nor a list of parts."""
        if isinstance(value, dict) and (known := self.known(value)) is not None:
            return known
        return [] if value is None else [text_part(json.dumps(value, ensure_ascii=False))]

    def written(self, value: object) -> list[Object]:
        """Any JSON, with a line for each field."""
        return _joined(self._fields(value) if isinstance(value, dict) else self._parts(value, ""))

    def known(self, fields: Object) -> list[Object] | None:
        """The parts of an inner object, if it is one of the protocol's own kinds of content."""
        return None

    def _fields(self, fields: Object) -> list[Object]:
        parts = []
        for key, value in fields.items():
            if key not in LABELS:
                parts += self._parts(value, key)
        return parts

    def _parts(self, value: Any, key: str) -> list[Object]:
        if value is None or value == "":
            return []
        if isinstance(value, list):
            return [part for item in value for part in self._parts(item, key)]
        if isinstance(value, dict):
            known = self.known(value)
            if known is not None:
                return known
            if value.keys() == {"type"}:  # Such as {"type": "timeout"}.
                return self._parts(value["type"], key)
            return self._fields(value)
        text = value if isinstance(value, str) else json.dumps(value)
        if key == "image_url" and text.startswith("data:"):
            return [image_part(text)]
        if key not in _TEXT_KEYS and _is_opaque(key, text):
            return [self.note(key or "content")]
        return [text_part(f"{key}: {text}" if key and key not in _TEXT_KEYS else text)]


def _is_opaque(key: str, value: object) -> bool:
    """Whether a value is encrypted or binary, or names a file that only a vendor has."""
    if key.startswith("encrypted") or key == "file_id":
        return True
    if not isinstance(value, str):
        return False
    return bool(_is_base64(value)) or (value.startswith("data:") and ";base64," in value[:200])


def _joined(parts: list[Object]) -> list[Object]:
    """Neighbouring texts become the lines of one."""
    joined: list[Object] = []
    lines: list[str] = []
    for part in parts:
        if part["type"] == "text":
            lines.append(part["text"])
            continue
        joined += [text_part("\n".join(lines)), part] if lines else [part]
        lines = []
    return [*joined, text_part("\n".join(lines))] if lines else joined
