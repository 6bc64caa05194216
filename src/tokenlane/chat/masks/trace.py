"""Where a template writes each message's text.

A tag goes before and after each text, and shows its place in what the template then writes. Like
the guard's, a tag is made of digits, which pass through `tojson`, `upper` and `trim`. It stands
inside any whitespace, and clear of the strings that the template looks for or cuts at, so that the
template does the same with it as without.
"""

import re
import secrets
from collections.abc import Collection
from typing import Any, NamedTuple

from msgspec import Struct

from tokenlane.chat.chat_format import ChatFormat
from tokenlane.chat.media.slots import Slots, find_images
from tokenlane.chat.messages.conversation import Conversation
from tokenlane.chat.messages.normalise import INSTRUCTING_ROLES
from tokenlane.chat.templates.probe import REASONING_FIELDS, Message
from tokenlane.tokenizer.literals import any_of

# A tag ends in its text's number, which has so many digits, and then a 0 to open or a 1 to close.
_DIGITS = 7


class MessageSpan(Struct, gc=False):
    """The characters of a text, or the ids of a prompt, that belong to one message."""

    start: int
    end: int
    message: int


class Trace(NamedTuple):
    text: str
    # The messages' own texts, in the order in which they were written.
    spans: list[MessageSpan]
    # The messages of which the template has left out a text, such as old reasoning.
    incomplete: set[int]


def trace(chat_format: ChatFormat, conversation: Conversation, ends: re.Pattern[str]) -> Trace:
    """`ends` finds what can end a turn. A call's arguments are tagged only if they spell that."""
    tagger = _Tagger(chat_format.sought, ends)
    messages = [tagger.message(message, at) for at, message in enumerate(conversation.messages)]
    guard = chat_format.guard()
    text = chat_format.write(conversation, guard, messages)
    if chat_format.traits.images and (images := find_images(chat_format.arranged(conversation))):
        text = Slots(chat_format.core, images, None).expand(text)
    return tagger.read(guard.untag(text)[0])


class _Tagger:
    def __init__(self, sought: Collection[str], ends: re.Pattern[str]) -> None:
        self._sought = sought
        self._ends = ends
        self._tag = f"9{secrets.randbits(60):020o}"
        # For each text's number, the index of its message.
        self._owners: list[int] = []

    def message(self, message: Message, index: int) -> Message:
        tagged = dict(message)
        content = message["content"]
        count = len(self._owners)
        if type(content) is str:
            tagged["content"] = self._text(content, index)
        elif content:
            tagged["content"] = [self._part(part, index) for part in content]
        if calls := message.get("tool_calls"):
            tagged["tool_calls"] = [self._call(call, index) for call in calls]
        elif len(self._owners) == count and message["role"] not in INSTRUCTING_ROLES:
            tagged["content"] = self._with_bare_tags(content, index)
        if reasoning := message.get("reasoning"):
            tagged |= dict.fromkeys(REASONING_FIELDS, self._text(reasoning, index))
        return tagged

    def read(self, written: str) -> Trace:
        """Where a template cuts a text and loses one tag, the other gives an empty span."""
        pieces = written.split(self._tag)
        spans: list[MessageSpan] = []
        # A template may repeat a text, such as a call's name in its result. The first one counts.
        seen: set[str] = set()
        at = len(pieces[0])
        opened = ""
        for index in range(1, len(pieces)):
            piece = pieces[index]
            label = piece[: _DIGITS + 1]
            number = label[:-1]
            if label not in seen:
                seen.add(label)
                if number == opened:
                    spans[-1].end = at
                elif number.isdecimal() and int(number) < len(self._owners):
                    spans.append(MessageSpan(at, at, self._owners[int(number)]))
                opened = number
            pieces[index] = piece = piece[_DIGITS + 1 :]
            at += len(piece)
        written_numbers = {label[:-1] for label in seen}
        incomplete = {
            owner
            for number, owner in enumerate(self._owners)
            if f"{number:0{_DIGITS}}" not in written_numbers
        }
        return Trace("".join(pieces), spans, incomplete)

    def _text(self, text: str, index: int) -> str:
        found = [sought for sought in self._sought if sought in text]
        if not found:
            return self._words(text, index)
        pieces = re.split(f"({any_of(found)})", text)
        pieces[::2] = [self._words(piece, index) for piece in pieces[::2]]
        return "".join(pieces)

    def _words(self, text: str, index: int) -> str:
        words = text.strip()
        if not words:
            return text
        if len(words) == len(text):
            return self._between_tags(text, index)
        before, _, after = text.partition(words)
        return f"{before}{self._between_tags(words, index)}{after}"

    def _between_tags(self, text: str, index: int) -> str:
        tag = f"{self._tag}{len(self._owners):0{_DIGITS}}"
        self._owners.append(index)
        return f"{tag}0{text}{tag}1"

    def _with_bare_tags(self, content: Any, index: int) -> Any:
        """A message with no words has a place too. One that holds an image is found by that."""
        if type(content) is str:
            kept = content.rstrip()
            return f"{kept}{self._between_tags('', index)}{content[len(kept) :]}"
        if any(part["type"] == "image" for part in content):
            return content
        return [*content, {"type": "text", "text": self._between_tags("", index)}]

    def _part(self, part: Message, index: int) -> Message:
        return part | {"text": self._text(part["text"], index)} if "text" in part else part

    def _call(self, call: Message, index: int) -> Message:
        function = call["function"] | {"name": self._between_tags(call["function"]["name"], index)}
        if self._ends.search(str(function["arguments"])):
            function["arguments"] = self._value(function["arguments"], index)
        return call | {"function": function}

    def _value(self, value: Any, index: int) -> Any:
        if type(value) is dict:
            return {self._value(k, index): self._value(item, index) for k, item in value.items()}
        if type(value) is list:
            return [self._value(item, index) for item in value]
        has_end = type(value) is str and self._ends.search(value)
        return self._text(value, index) if has_end else value
