"""A call as one JSON object that holds its name and its arguments, in either order."""

import json

import msgspec

from tokenlane.formats import ReplyFormat
from tokenlane.reply.arguments.json_value import JsonValue

_PUNCTUATION = " \t\r\n,:"
_IDLE_KEYS = ("id", "type", "tool_call_id")
_decode = json.JSONDecoder(strict=False).raw_decode


class Envelope(msgspec.Struct, tag=True):
    """Reads from after the opening brace. It ends early at anything that a call cannot hold."""

    name: str = ""
    key: str | None = None
    # The key or value that is being read. Arguments pass through it, and the rest is kept.
    item: JsonValue | None = None
    passing: bool = False
    kept: list[str] = []
    # Whether the arguments, or the whole object, ended properly.
    closed: bool = False

    def read(self, text: str, form: ReplyFormat) -> tuple[str, str | None]:
        """New text of the arguments, and what follows the call once it has ended."""
        arguments = ""
        while text := text if self.item else text.lstrip(_PUNCTUATION):
            if self.item is None:
                if text[0] == "}":
                    self.closed = True
                    return arguments, text[1:]
                if self.key is None and text[0] != '"':
                    return arguments, text
                self.item = JsonValue()
                self.passing = self.key in form.argument_keys and text[0] not in '"n'
            part, rest = self.item.read(text)
            if self.passing:
                arguments += part
            else:
                self.kept.append(part)
            if rest is None:
                break
            whole = "".join(self.kept)
            string = "" if whole == "null" else _string(whole)
            if not self._take(self.item, string, form):
                return arguments, whole + rest
            if self.key in form.argument_keys:
                arguments += _from_string(string or "")
            self.key = string if self.key is None else None
            self.item, self.kept, text = None, [], rest
        return arguments, None

    def flush(self, form: ReplyFormat) -> str:
        return "".join(self.kept) if self.key in form.argument_keys else ""

    def _take(self, item: JsonValue, string: str | None, form: ReplyFormat) -> bool:
        """Note a finished key or value. False if it does not fit a call."""
        if self.key is None:
            return string in form.name_keys or string in form.argument_keys or string in _IDLE_KEYS
        if self.key in form.argument_keys:
            self.closed = item.closed if self.passing else string is not None
            return self.closed
        if self.key in form.name_keys:
            self.name = self.name or string or ""
            return bool(self.name)
        return True


def _from_string(arguments: str) -> str:
    """Arguments that came as a string of JSON, with its raw newlines escaped."""
    value, rest = JsonValue().read(arguments)
    return value + (rest or "")


def _string(text: str) -> str | None:
    if not text.startswith('"'):
        return None
    if "\\" not in text:
        return text[1:-1]
    try:
        return str(_decode(text)[0])
    except ValueError:
        return None
