"""Calls and arguments that a model writes as JSON. Its own text is passed on."""

import json
import re
from collections.abc import Collection

import msgspec

from tokenlane.reply.arguments.loose import escape
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.reply.scanner import SENTINELS

_IN_STRING = re.compile(r'["\\\x00-\x1f]')
# JSON has no "<", backtick or marker outside its strings, so these show a value left unclosed.
_NESTED = re.compile(rf'["{{}}\[\]<`{SENTINELS}]')
_OUTERMOST = re.compile(rf'["{{}}\[\]<`{SENTINELS},\s]')
_PUNCTUATION = " \t\r\n,:"
IDLE_KEYS = ("id", "type", "tool_call_id")
NESTING_KEY = "function"
_decode = json.JSONDecoder(strict=False).raw_decode
KEYS = ("arguments", "input", "parameters")
# The first key must be whole within this many characters.
_PATIENCE = 64
_FIRST_KEY = re.compile(r'\s*(?:\{\s*(?:"(\w*)("?))?)?')
_COLON = re.compile(r"\s*:\s*")
_decode_strictly = json.JSONDecoder().raw_decode


class JsonValue(msgspec.Struct, tag=True):
    """Passes the model's own text on, and checks no more than brackets and quotes.

    It changes one thing: a raw newline or other control character in a string is escaped.
    """

    depth: int = 0
    in_string: bool = False
    escaped: bool = False
    # Whether it ended with its own closing bracket or quote.
    closed: bool = False

    def read(self, text: str) -> tuple[str, str | None]:
        """The part that belongs to the value, and what follows the value once it has ended."""
        if self.in_string and not self.escaped and text.isalnum():  # The usual token.
            return text, None
        at = int(self.escaped)
        self.escaped = False
        # The text before `start` has been written, with its control characters escaped.
        written = ""
        start = 0
        while True:
            pattern = _IN_STRING if self.in_string else _NESTED if self.depth else _OUTERMOST
            found = pattern.search(text, at)
            if found is None:
                return written + text[start:], None
            char, at = found[0], found.end()
            if char == "\\":
                at += 1
                self.escaped = at > len(text)
                continue
            if self.in_string and char < " ":
                written += text[start : at - 1] + escape(char)
                start = at
            elif char == '"':
                self.in_string = not self.in_string
            elif char in "{[":
                self.depth += 1
            elif char in "}]" and self.depth:
                self.depth -= 1
            else:
                return written + text[start : at - 1], text[at - 1 :]
            if not (self.depth or self.in_string):
                self.closed = True
                return written + text[start:at], text[at:]

    def flush(self) -> str:
        return ""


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
    # Whether it is inside the `function` object of a call in OpenAI's shape.
    is_nested: bool = False

    def read(self, text: str, form: ReplyFormat) -> tuple[str, str | None]:
        """New text of the arguments, and what follows the call once it has ended."""
        arguments = ""
        while text := text if self.item else text.lstrip(_PUNCTUATION):
            if self.item is None:
                if (self.key, text[0]) == ((None, "}") if self.is_nested else (NESTING_KEY, "{")):
                    self.is_nested, self.key, text = not self.is_nested, None, text[1:]
                    continue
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
            return string in (*form.name_keys, *form.argument_keys, *IDLE_KEYS, NESTING_KEY)
        if self.key in form.argument_keys:
            self.closed = item.closed if self.passing else string is not None
            return self.closed
        if self.key in form.name_keys:
            self.name = self.name or string or ""
            return bool(self.name)
        return self.key != NESTING_KEY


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


class Wrapper(msgspec.Struct):
    """Keeps the JSON of a call's arguments for as long as they may be wrapped."""

    kept: list[str] = []
    # Whether the first key is a wrapper's. Only the call's end then tells if it is the only key.
    is_likely: bool = False

    def keeps(self, text: str, declared: Collection[str]) -> bool:
        """Take more JSON. Once this gives False, the arguments are not wrapped."""
        self.kept.append(text)
        if self.is_likely:
            return True
        start = self.flush()
        found = _FIRST_KEY.match(start, 0, _PATIENCE)
        assert found
        key = found[1] or ""
        if found[2]:
            self.is_likely = key in KEYS and key not in declared
            return self.is_likely
        return found.end() == len(start) and any(each.startswith(key) for each in KEYS)

    def flush(self) -> str:
        return "".join(self.kept)

    def unwrap(self, declared: Collection[str]) -> str:
        """What the only key holds, if that is declared arguments, or else all as it was."""
        text = self.flush()
        key = _FIRST_KEY.match(text)
        colon = key and self.is_likely and _COLON.match(text, key.end())
        if not colon:
            return text
        try:
            value, end = _decode_strictly(text, colon.end())
            inner = value if isinstance(value, str) else text[colon.end() : end]
            arguments = json.loads(inner)
        except (ValueError, RecursionError):
            return text
        is_only_key = text[end:].strip() == "}"
        fits = isinstance(arguments, dict) and all(name in declared for name in arguments)
        return inner if is_only_key and fits else text
