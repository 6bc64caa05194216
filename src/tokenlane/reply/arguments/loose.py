"""Python's literals and keyword arguments, and JSON with bare keys, rewritten as JSON."""

import json
import math
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from json.encoder import encode_basestring
from typing import Annotated

import msgspec

from tokenlane.reply.scanner import SENTINELS
from tokenlane.tools import type_name

MAX_DEPTH = 256
_CONSTANTS = {"true": "true", "false": "false", "none": "null", "null": "null"}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_KEY = re.compile(rf"[^][(){{}},:=<{SENTINELS}]{{1,256}}")
_WORD = re.compile(rf"[^][(){{}},<{SENTINELS}]{{1,256}}")
_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_UNFINISHED_ESCAPE = re.compile(r"\\(?:x\w?|u\w{0,3}|U\w{0,7})?\Z")
_AFTER_STRING = re.compile(r"\s{0,32}(?:([,:)\]}])|\Z)")
# How far a string's closing quote is looked for, if its opening quote is missing.
_PATIENCE = 256
_CALL_END = re.compile(rf"[{SENTINELS}]|\}}<\w")
_BEFORE_LATER_STRING = re.compile(r",.*[,:\[]\s*", re.DOTALL)
_OPEN_BRACKETS = re.compile(r"[\[{](?:.*[,:\[])?\s*", re.DOTALL)
# A longer string stays one, whatever the schema wants.
_MAX_QUOTED = 1024
_QUOTED = re.compile(rf"""(["'])(.{{0,{_MAX_QUOTED}}}?)\1(?=\s*[,)}}])""", re.DOTALL)
_QUOTES = ('"""', "'''", '"', "'")

# A saved state comes from a client, which must not make each step costly.
Short = Annotated[str, msgspec.Meta(max_length=8192)]
# JSON text and how many characters it stands for, or None to wait for more.
_Step = tuple[str, int] | None
_NO_STEP = ("", 0)
_TypesOf = Callable[[str], list[str]]


def escape(text: str) -> str:
    """Text as it stands inside a JSON string."""
    return encode_basestring(text)[1:-1]


def _untyped(key: str) -> list[str]:
    return []


class Loose(msgspec.Struct, tag=True):
    """Reads until its first bracket closes."""

    # A format's own string quote. Nothing is escaped inside it.
    quote: Short = ""
    # The JSON brackets that are open.
    brackets: Short = ""
    open_quote: Short = ""
    wants_key: bool = False
    # A comma waits for the next item, since JSON allows none before a closing bracket.
    owes_comma: bool = False
    held: Short = ""
    closed: bool = False
    # The outermost key, from when it is read until its value begins.
    key: Short = ""

    def read(self, text: str, types_of: _TypesOf = _untyped) -> tuple[str, str | None]:
        """New JSON, and what follows the value once it has ended.

        `types_of` gives the types that the schema allows for an outermost key.
        """
        text, self.held, written = self.held + text, "", ""
        while text and not self.closed:
            step = self._inside(text) if self.open_quote else self._outside(text, types_of)
            if step is None:
                self.held = text
                return written, None
            if not step[1]:
                return written, text
            written, text = written + step[0], text[step[1] :]
        return written, text if self.closed else None

    def flush(self) -> str:
        if self.key and not self.wants_key:  # It waited for a closing quote that never came.
            written, rest = self.read("")
            return written + (rest or "") + self.held
        return self.held

    def _outside(self, text: str, types_of: _TypesOf) -> _Step:
        char = text[0]
        if char.isspace():
            return "", 1
        if char in ",:=":
            self.owes_comma = char == ","
            self.wants_key = char == "," and self.brackets.endswith("{")
            return "" if char == "," else ": ", 1
        if char in ")]}":
            closer = "}" if self.brackets.endswith("{") else "]"
            self.brackets, self.owes_comma = self.brackets[:-1], False
            self.closed = not self.brackets
            return closer, 1
        is_value = bool(self.key) and not self.wants_key
        step = self._item(text, types_of(self.key) if is_value else [])
        if step and is_value:
            self.key = ""
        if step and step[1] and self.owes_comma:
            self.owes_comma = False
            return ", " + step[0], step[1]
        return step

    def _item(self, text: str, types: list[str]) -> _Step:
        wants_text = "string" in types
        may_be_quoted = types and not (wants_text or self.quote)
        if may_be_quoted and (step := _unquoted(text, types)) != _NO_STEP:
            return step
        for quote in filter(None, (self.quote, *_QUOTES)):
            if text.startswith(quote):
                self.open_quote = quote
                return '"', len(quote)
            if quote.startswith(text):
                return None
        if wants_text and self.quote and (step := self._unopened(text)) != _NO_STEP:
            return step
        if text[0] in "([{" and len(self.brackets) < MAX_DEPTH:
            self.wants_key = text[0] == "{"
            self.brackets += "{" if self.wants_key else "["
            return self.brackets[-1], 1
        word = (_KEY if self.wants_key else _WORD).match(text)
        if word is None:
            return _NO_STEP
        if word.end() == len(text):
            return None
        if not self.wants_key:
            if self.quote and text.startswith(self.quote, word.end()):
                return encode_basestring(word[0]), word.end() + len(self.quote)
            if self.quote and self.quote.startswith(text[word.end() :]):
                return None
            return _scalar(word[0].strip()), word.end()
        if len(self.brackets) == 1:
            self.key = word[0].strip()
        return encode_basestring(word[0].strip()), word.end()

    def _unopened(self, text: str) -> _Step:
        """A string that lacks its opening quote, if the next quote cannot be another's opener."""
        window = text[:_PATIENCE]
        string, quote, _ = window.partition(self.quote)
        if _CALL_END.search(string):
            return _NO_STEP
        if quote:
            is_opener = _BEFORE_LATER_STRING.fullmatch(string, max(string.find(","), 0))
            is_opener = is_opener or _OPEN_BRACKETS.fullmatch(string)
            return _NO_STEP if is_opener else (encode_basestring(string), len(string + quote))
        if len(window) < _PATIENCE:
            return None
        word = _WORD.match(window)
        if word is None or not _scalar(word[0].strip()).startswith('"'):
            return _NO_STEP
        self.open_quote = self.quote
        return '"' + escape(text[0]), 1

    def _inside(self, text: str) -> _Step:
        quote, is_own = self.open_quote, self.open_quote == self.quote
        if text.startswith(quote):
            # Templates write apostrophes unescaped. One closes only where a string can end.
            if not is_own and not (after := _AFTER_STRING.match(text, len(quote))):
                return escape(text[0]), 1
            if not is_own and after and not after[1]:
                return None
            self.open_quote = ""
            return '"', len(quote)
        if quote.startswith(text):
            return None
        if text[0] == "\\" and not is_own:
            found = None if _UNFINISHED_ESCAPE.match(text) else _ESCAPE.match(text)
            return found and (_unescape(found[0]), found.end())
        ends = [at for char in (quote[0], "\\") if (at := text.find(char, 1)) > 0]
        end = min(ends, default=len(text))
        return escape(text[:end]), end


def _unquoted(text: str, types: list[str]) -> _Step:
    """Some templates put quotes around a value of any type, and their models do the same."""
    if text[0] not in _QUOTES:
        return _NO_STEP
    found = _QUOTED.match(text)
    if found is None:
        return None if len(text) < _MAX_QUOTED else _NO_STEP
    written, rest = Loose().read(f"[{found[2]}]")
    with suppress(ValueError, RecursionError):
        [value] = json.loads(written)
        if rest == "" and type_name(value) in types:
            return written[1:-1], found.end()
    return _NO_STEP


def _scalar(word: str) -> str:
    if _NUMBER.fullmatch(word):
        return word
    try:
        number = float(word)
    except ValueError:
        number = math.nan
    if math.isfinite(number):
        return json.dumps(number)
    return _CONSTANTS.get(word.lower()) or encode_basestring(word)


def _unescape(sequence: str) -> str:
    kind, digits = sequence[1], sequence[2:]
    if kind in '"\\/bfnrt' or (kind == "u" and digits):
        return sequence
    if digits and int(digits, 16) <= sys.maxunicode:
        return json.dumps(chr(int(digits, 16)))[1:-1]
    return "'" if kind == "'" else escape(sequence)
