"""Templates that cut a long text, which a sample with short marks cannot show.

A template is tried once on long texts. Few cut any, and only those pay for more: each conversation
is then sampled with texts of its own lengths.
"""

import json
import re
import sys
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from tokenlane.chat.messages.middles import spelled
from tokenlane.chat.messages.normalise import normalise
from tokenlane.chat.messages.shapes import Place
from tokenlane.chat.templates.probe import Message, Traits
from tokenlane.chat.templates.template import Template
from tokenlane.errors import InvalidInput

# It gives the template's text for messages, with or without tools, or None if the template refuses.
Write = Callable[[list[Message], bool, dict[str, Any]], str | None]

# These have each kind of message, both old and new. `middles.py` explains the letters.
_CONVERSATIONS = ("su", "dupu", "sua", "unau", "uausu", "suCt", "u2ttCtCtauau", "u" + "au" * 6)
# A template may count characters, words, lines or paragraphs, and each of these adds to all four.
_PARAGRAPH = "a a\n\n"
_FEWEST_PARAGRAPHS = 512
_MOST_PARAGRAPHS = 2**15
_KEPT_TRIALS = 64
# Masks are made of the rare Chinese characters from here on, which no change of case touches.
_FIRST_CODE = 0x20000
_ESCAPED = re.compile(r"(?:\\ud[89ab]\w\w\\ud[c-f]\w\w)+", re.ASCII)
# A mask keeps the characters that a template splits a text at, or that grow when it writes JSON.
_MASKED = re.compile(r'[^\s"\\]')


class _Mask(NamedTuple):
    """It stands for one text, in two characters that no other mask has."""

    place: Place
    text: str
    # The first fills the mask, and the second ends it.
    filler: str
    end: str


class SizedSample:
    """The given messages, with a mask of the same length in place of each text and argument."""

    def __init__(self, messages: list[Message], traits: Traits) -> None:
        self._traits = traits
        self._masks: list[_Mask] = []
        self._outlines: dict[str, str] = {}
        self.messages = [self._message(index, message) for index, message in enumerate(messages)]

    def missing_from(self, text: str) -> set[Place]:
        """The places of the masks that the text does not have whole."""
        if self._has_all_in_order(text):
            return set()
        # The template may have moved the masks, or changed their whitespace, or escaped them.
        counts = Counter(_ESCAPED.sub(lambda found: json.loads(f'"{found[0]}"'), text))
        missing = set()
        for mask in self._masks:
            copies = counts[mask.end]
            if not copies or counts[mask.filler] < copies * mask.text.count(mask.filler):
                missing.add(mask.place)
        return missing

    def _has_all_in_order(self, text: str) -> bool:
        at = 0
        for mask in self._masks:
            at = text.find(mask.text, at)
            if at < 0:
                return False
        return True

    def _message(self, index: int, message: Message) -> Message:
        masked = dict(message)
        place = Place(index, "text")
        content = message["content"]
        calls = message.get("tool_calls")
        if isinstance(content, list):
            masked["content"] = [
                part | {"text": self._mask(part["text"], place)} if "text" in part else part
                for part in content
            ]
        elif content and not (calls and self._traits.text_as_reasoning):
            masked["content"] = self._mask(content, place)
        if calls:
            masked["tool_calls"] = [self._call(call, Place(index, "tool call")) for call in calls]
        return masked

    def _call(self, call: Message, place: Place) -> Message:
        # A call with no arguments gets one, so that its loss shows too.
        arguments = self._value(call["function"]["arguments"] or {"key": "a"}, place)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _value(self, value: object, place: Place) -> object:
        if isinstance(value, dict):
            return {key: self._value(item, place) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, place) for item in value]
        return self._mask(value if isinstance(value, str) else json.dumps(value), place)

    def _mask(self, text: str, place: Place) -> str:
        words = text.rstrip()
        if not words:
            return text
        code = _FIRST_CODE + 2 * len(self._masks)
        if code >= sys.maxunicode:
            raise InvalidInput(
                "This chat template cuts long texts, and these are too many to check. Send fewer.",
                param="messages",
            )
        filler, end = chr(code), chr(code + 1)
        if words not in self._outlines:
            self._outlines[words] = _MASKED.sub("a", words[:-1])
        masked = self._outlines[words].replace("a", filler) + end
        self._masks.append(_Mask(place, masked, filler, end))
        return masked + text[len(words) :]


class Cuts:
    def __init__(self, template: Template, traits: Traits, write: Write) -> None:
        self._template = template
        self._traits = traits
        self._write = write
        self._tried = lru_cache(_KEPT_TRIALS)(self._try)

    def may_cut(self, has_tools: bool, variables: dict[str, Any]) -> bool:
        if self._template.shortens:
            return True
        settings = [("add_generation_prompt", variables["add_generation_prompt"])]
        for name, value in variables.items():
            if name not in self._template.names:
                continue
            if isinstance(value, dict) and int in map(type, value.values()):
                return True  # It may hold a limit, and no short value can stand for it.
            if isinstance(value, list | tuple | dict):
                continue
            if type(value) is str and value not in self._template.literals:
                # A text that the template does not know, such as a date, needs no trial of its own.
                is_number = value.isdecimal() and len(value) < len(str(sys.maxsize))
                value = value if is_number else "?"
            settings.append((name, value))
        return self._tried(has_tools, tuple(settings))

    def _try(self, has_tools: bool, settings: tuple[tuple[str, Any], ...]) -> bool:
        """The texts are longer than any limit that the template or its variables spell."""
        variables = dict(settings)
        limit = self._template.largest_number
        for value in variables.values():
            if type(value) in (int, float) or (type(value) is str and value.isdecimal()):
                limit = max(limit, abs(int(value) if type(value) is str else value))
        if limit > _MOST_PARAGRAPHS:
            return True
        long_text = _PARAGRAPH * (_FEWEST_PARAGRAPHS + int(limit))
        for letters in _CONVERSATIONS:
            lost = self._lost(letters, long_text, has_tools, variables)
            if lost and lost - self._lost(letters, "a", has_tools, variables):
                return True
        return False

    def _lost(
        self, letters: str, text: str, has_tools: bool, variables: dict[str, Any]
    ) -> set[Place]:
        try:
            messages = normalise(spelled(letters, text, {"key": text}), self._traits)
        except InvalidInput:
            return set()
        sample = SizedSample(messages, self._traits)
        written = self._write(sample.messages, has_tools, variables)
        return set() if written is None else sample.missing_from(written)
