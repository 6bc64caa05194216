"""Where one JSON value ends."""

import re

import msgspec

from tokenlane.reply.arguments.loose import escape
from tokenlane.reply.stand_ins import STAND_INS

_IN_STRING = re.compile(r'["\\\x00-\x1f]')
# JSON has no "<", backtick or marker outside its strings, so these show a value left unclosed.
_NESTED = re.compile(rf'["{{}}\[\]<`{STAND_INS}]')
_OUTERMOST = re.compile(rf'["{{}}\[\]<`{STAND_INS},\s]')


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
