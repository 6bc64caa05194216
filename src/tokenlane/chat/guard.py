"""Keeping a caller's text from becoming a control token.

Before the template runs, a random number is put after each character of the caller's that could
be part of a marker. Afterwards the numbers are taken out again, and their places tell which
markers the caller wrote. Digits pass unchanged through `tojson`, `upper`, `trim` and the rest.

A caller can write a whole marker, or a piece that the template completes:
- its start, at the end of a string or before text that the template cuts out;
- its end, or all but its ends, where the template writes `'<' + key + '>'`.
"""

import re
import secrets
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import msgspec

from tokenlane.chat.jinja.template import Template
from tokenlane.chat.markers import Markers
from tokenlane.chat.messages import REASONING_FIELDS
from tokenlane.chat.probe import Message
from tokenlane.tokenizer.literals import any_of

_ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})
_TEACHING_ROLES = frozenset({"system", "developer", "assistant"})
_TEACHING_FIELDS = frozenset({"content", *REASONING_FIELDS})
# Templates compare with these words, so they must arrive as they are.
_KEYWORDS = frozenset(
    {"role", "content", "type", "text", "image", "function", "name", "description", "parameters"}
    | {"properties", "arguments", "tool_calls", "id", *REASONING_FIELDS}
)


class Suspects:
    """What to look for, for one template and tokenizer. Shared and unchanging."""

    def __init__(self, markers: Markers, template: Template) -> None:
        control = markers.control
        self.teachable = markers.teachable
        self.first_chars = {marker[0] for marker in control}
        self.first_bytes = {char.encode() for char in self.first_chars}
        starts = {marker[:end] for marker in control for end in range(1, len(marker))}
        joint = rf"(?=\s*+\Z|{any_of(template.separators)})"
        # What the template itself searches for stays whole, unless it is a marker.
        sought = any_of(
            text
            for text in template.separators - starts
            if text[0] in self.first_chars and not any(marker in text for marker in control)
        )
        # Templates change case. A search for one literal character runs at C speed, and the
        # look-behind then tests from there without consuming, as markers can overlap.
        suspect = f"(?i:{any_of(control)}|(?!{sought}){any_of(starts)}{joint})"
        self.patterns = {
            char: re.compile(f"{re.escape(char)}(?<=(?=({suspect})).)", re.DOTALL)
            for char in self.first_chars
        }
        self.endings, self.middles = _completed_by(template.literals, control, starts)


def _completed_by(
    literals: Iterable[str], control: frozenset[str], starts: set[str]
) -> tuple[re.Pattern[str] | None, set[str]]:
    """The beginnings of strings, and the whole strings, that a literal turns into a marker."""
    longest = max(map(len, control), default=0)
    openers = {text[-size:] for text in literals for size in range(1, longest)} & starts
    closers = {text[:size] for text in literals for size in range(1, longest)}
    endings = {m[len(start) :] for start in openers for m in control if m.startswith(start)}
    middles = {e[:at].lower() for e in endings for at in range(1, len(e)) if e[at:] in closers}
    return re.compile(rf"\s*{any_of(endings)}", re.I) if endings else None, middles - _KEYWORDS


class Guard:
    """The marks of one render."""

    __slots__ = ("_suspects", "mark")

    def __init__(self, suspects: Suspects) -> None:
        self._suspects = suspects
        # Empty until some text needs it.
        self.mark = ""

    def messages(self, messages: list[Message]) -> list[Message]:
        """Copies of the messages that need marks, and the others as they are."""
        suspects = self._suspects
        if suspects.endings or len(suspects.first_chars) != 1:
            return list(map(self._message, messages))
        [char] = suspects.first_chars
        return [
            message
            if len(message) == 2
            and message["role"] in _ROLES
            and type(content := message["content"]) is str
            and char not in content
            else self._message(message)
            for message in messages
        ]

    def value(self, value: Any) -> Any:
        return value if self._is_harmless(value) else self._walk(value)

    def unmark(self, text: str) -> tuple[str, list[int]]:
        """The text without marks, and the positions of the characters that had one."""
        if not self.mark:
            return text, []
        parts = text.split(self.mark)
        return "".join(parts), [end - 1 for end in accumulate(map(len, parts[:-1]))]

    def _is_harmless(self, value: object) -> bool:
        """One search over all the strings at once, which settles most requests."""
        suspects = self._suspects
        if suspects.endings:
            return False
        try:
            packed = msgspec.json.encode(value)
        except (TypeError, ValueError):
            return False
        return not any(map(packed.__contains__, suspects.first_bytes))

    def _message(self, message: Message) -> Message:
        if len(message) > 2 and self._is_harmless(message):
            return message
        role, marked = message["role"], {}
        teaches = role in _TEACHING_ROLES
        for key, value in message.items():
            if key == "role" and role in _ROLES:
                marked[key] = role
            elif key in _KEYWORDS:
                marked[key] = self._walk(value, teaches and key in _TEACHING_FIELDS)
            else:
                marked[self._walk(key)] = self._walk(value)
        return marked

    def _walk(self, value: Any, teaches: bool = False) -> Any:
        if type(value) is str:
            return self._text(value, teaches)
        if type(value) is dict:
            return {self._walk(key): self._walk(item, teaches) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._walk(item, teaches) for item in value]
        return value

    def _text(self, text: str, teaches: bool) -> str:
        suspects, places = self._suspects, []
        for char, pattern in suspects.patterns.items():
            if char in text:
                exempt = suspects.teachable if teaches else ()
                places += [hit.end() for hit in pattern.finditer(text) if hit[1] not in exempt]
        if suspects.endings:
            if found := suspects.endings.match(text):
                places.append(found.end())
            elif len(text) < 256 and text.strip().lower() in suspects.middles:
                places.append(len(text.rstrip()))
        if not places:
            return text
        # No digit of the mark equals its first, so the digits beside it cannot shift it.
        self.mark = self.mark or f"9{secrets.randbits(90):030o}"
        ends = [0, *sorted(set(places)), len(text)]
        return self.mark.join([text[start:end] for start, end in pairwise(ends)])
