"""Keeping a caller's text from becoming a control token.

A control token is a special token, or another added token that the template or the reply format
uses as markup. The guard, the page and the command line all follow this one rule.

Before the template runs, a tag is put after each character of the caller's that could be part of a
marker. Afterwards the tags are taken out again, and their places tell which markers the caller
wrote. The tag is a random number, as digits pass unchanged through `tojson`, `upper` and `trim`.

A caller can write a whole marker, or a piece that the template completes:
- its start, at the end of a string or before text that the template cuts out;
- its end, or all but its ends, where the template writes `'<' + key + '>'`.

Two tags in a row are a boundary, at which the text is cut before it is encoded. Some makers encode
a prompt in pieces, and our templates for their models write `token_boundary` between the pieces.
"""

import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from tokenlane.chat.templates.probe import NEXT, REASONING_FIELDS, REPLY, USER, Message, Traits
from tokenlane.chat.templates.template import Template
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.literals import any_of

# Prompts show the model how to use markers like these, even where the reply format is not known.
_REPLY_MARKER = re.compile(r"think|thought|tool.?call", re.IGNORECASE)
_THINKS = re.compile(r"think|thought|channel", re.IGNORECASE)
# Some models have added tokens for line breaks, indents or plain words. Those are not structure.
LOOKS_LIKE_MARKUP = re.compile(r"(?=.*[^\w\s▁])(?=.*\w).{3,}", re.DOTALL)
_ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})
_ROLES_WITH_REPLY_MARKERS = frozenset({"system", "developer", "assistant"})
_FIELDS_WITH_REPLY_MARKERS = frozenset({"content", *REASONING_FIELDS})
# Templates compare with these words, so they must arrive as they are.
_KEYWORDS = frozenset(
    {"role", "content", "type", "text", "image", "function", "name", "description", "parameters"}
    | {"properties", "arguments", "tool_calls", "id", *REASONING_FIELDS}
)
# This is an `isinstance` test that `filter` can call without running any Python.
_is_text: Any = str.__instancecheck__


@dataclass(frozen=True)
class ControlTokens:
    # The control tokens, which a caller's text never produces.
    all: frozenset[str]
    # The exceptions: reasoning and tool-call markers keep their ids in system and assistant text.
    reply_markers: frozenset[str]
    # What closes an assistant's turn in the history, if a token does.
    closing: frozenset[str]
    # False where only the next turn's opener ends a reply.
    closes_replies: bool

    @property
    def in_turns(self) -> frozenset[str]:
        """Those that are known to stand inside a turn or at its end, and so to open none."""
        return self.reply_markers | self.closing if self.closes_replies else self.reply_markers


def special_tokens(core: Core) -> frozenset[str]:
    return frozenset(token.content for token in core.added.values() if token.special)


def find_control_tokens(
    core: Core, template: Template, traits: Traits, reply_format: ReplyFormat | None
) -> ControlTokens:
    added = re.compile(any_of(core.added_ids))
    of_format = set(added.findall("\0".join(reply_format.markers))) if reply_format else set()
    used = set(added.findall("\0".join([*template.literals, traits.written]))) | of_format
    control = special_tokens(core)
    control |= {marker for marker in used if LOOKS_LIKE_MARKUP.fullmatch(marker)}
    control |= {marker for marker in of_format if marker.startswith("<")}

    # The markers that open and close turns are those around the reply in a probed dialogue.
    _, _, after_user = traits.dialogue.partition(USER)
    before_reply, _, after_reply = after_user.partition(REPLY)
    of_turns = {core.spelling(token_id) for token_id in core.end_ids}
    between = added.findall(after_reply.partition(NEXT)[0])
    of_turns.update(between)
    of_turns.update(m for m in added.findall(before_reply) if not _THINKS.search(m))
    reply_markers = of_format | set(filter(_REPLY_MARKER.search, control))
    return ControlTokens(
        all=control,
        reply_markers=frozenset((reply_markers & control) - of_turns),
        closing=frozenset(between[:1]),
        closes_replies=bool(added.search(traits.finished.partition(REPLY)[2])),
    )


class MarkerFinder:
    """What to look for, for one template and tokenizer. Shared and unchanging."""

    def __init__(self, tokens: ControlTokens, template: Template) -> None:
        control = tokens.all
        self.reply_markers = tokens.reply_markers
        first_chars = {marker[0] for marker in control}
        # Every unfinished marker, such as "<|im".
        starts = {marker[:end] for marker in control for end in range(1, len(marker))}
        # Where the template could go on from one: at the end of a string, or where it cuts text.
        joint = rf"(?=\s*+\Z|{any_of(template.separators)})"
        # A tag would hide a string that the template searches for, so such a string gets none,
        # unless it holds a marker.
        sought = any_of(
            text
            for text in template.separators - starts
            if text[0] in first_chars and not any(marker in text for marker in control)
        )
        # Case is ignored, since a template may change it.
        marker_or_start = f"(?i:{any_of(control)}|(?!{sought}){any_of(starts)}{joint})"
        # Each pattern starts with one literal character, which Python finds quickly. It then looks
        # back and tests from that character without consuming any more, as markers can overlap.
        self.patterns = {
            char: re.compile(f"{re.escape(char)}(?<=(?=({marker_or_start})).)", re.DOTALL)
            for char in first_chars
        }
        self.endings, self.middles = _completed_by(template.literals, control, starts)


def _completed_by(
    literals: Iterable[str], control: frozenset[str], starts: set[str]
) -> tuple[re.Pattern[str] | None, set[str]]:
    """The beginnings of strings, and the whole strings, that a literal turns into a marker."""
    longest = max(map(len, control), default=0)
    # A literal that ends in "<|" is an opener, and one that begins with "|>" is a closer.
    openers = {text[-size:] for text in literals for size in range(1, longest)} & starts
    closers = {text[:size] for text in literals for size in range(1, longest)}
    endings = {m[len(start) :] for start in openers for m in control if m.startswith(start)}
    middles = {e[:at].lower() for e in endings for at in range(1, len(e)) if e[at:] in closers}
    pattern = re.compile(rf"\s*{any_of(endings)}", re.I) if endings else None
    return pattern, middles - _KEYWORDS


class Guard:
    """The tags of one render."""

    __slots__ = ("_clean", "_finder", "tag")

    def __init__(self, finder: MarkerFinder, clean: Iterable[object]) -> None:
        self._finder = finder
        self._clean = set(map(id, clean))
        # The tag is drawn when the first text needs one.
        self.tag = ""

    def messages(self, messages: list[Message]) -> list[Message]:
        """Copies of the messages that need tags, and the others as they are."""
        clean = self._clean
        if not clean and self.needs_no_tag(messages):
            return messages
        return [m if id(m) in clean or self.needs_no_tag(m) else self._message(m) for m in messages]

    def is_cached(self, value: object) -> bool:
        """Whether it came from the cache and needs no tag, so that every turn has this object."""
        return id(value) in self._clean

    def value(self, value: Any) -> Any:
        return value if id(value) in self._clean or self.needs_no_tag(value) else self._walk(value)

    def untag(self, text: str) -> tuple[str, list[int]]:
        """The text without tags, and the positions of the characters that had one."""
        if not self.tag:
            return text, []
        parts = "".join(self.cut_at_boundaries(text)).split(self.tag)
        return "".join(parts), [end - 1 for end in accumulate(map(len, parts[:-1]))]

    def boundary(self) -> str:
        return 2 * self._drawn_tag()

    def cut_at_boundaries(self, text: str) -> list[str]:
        # Of three tags in a row, the first belongs to the character before it.
        return text.rsplit(self.boundary())

    def needs_no_tag(self, value: object) -> bool:
        """Whether no string or key has any part of a marker, which is the usual case."""
        if self._finder.endings:
            return False
        texts = []
        keys: list[Any] = []
        values = [value]
        for item in values:  # The list grows by what each of its items holds.
            if isinstance(item, str):
                texts.append(item)
            elif isinstance(item, dict):
                keys += item
                values += item.values()
            elif isinstance(item, list | tuple):
                values += item
        all_keys = "\0".join(filter(_is_text, keys))
        for char, pattern in self._finder.patterns.items():
            if char in all_keys:
                return False
            for text in texts:
                if char in text and pattern.search(text):
                    return False
        return True

    def _message(self, message: Message) -> Message:
        role = message["role"]
        tagged = {}
        allows_reply_markers = role in _ROLES_WITH_REPLY_MARKERS
        for key, value in message.items():
            if key == "role" and role in _ROLES:
                tagged[key] = role
            elif key in _KEYWORDS:
                tagged[key] = self._walk(
                    value, allows_reply_markers and key in _FIELDS_WITH_REPLY_MARKERS
                )
            else:
                tagged[self._walk(key)] = self._walk(value)
        return tagged

    def _walk(self, value: Any, allows_reply_markers: bool = False) -> Any:
        if type(value) is str:
            return self._text(value, allows_reply_markers)
        if type(value) is dict:
            return {
                self._walk(key): self._walk(item, allows_reply_markers)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._walk(item, allows_reply_markers) for item in value]
        return value

    def _text(self, text: str, allows_reply_markers: bool) -> str:
        finder = self._finder
        places = []
        for char, pattern in finder.patterns.items():
            if char in text:
                exempt = finder.reply_markers if allows_reply_markers else ()
                places += [hit.end() for hit in pattern.finditer(text) if hit[1] not in exempt]
        if finder.endings:
            if found := finder.endings.match(text):
                places.append(found.end())
            elif len(text) < 256 and text.strip().lower() in finder.middles:
                places.append(len(text.rstrip()))
        if not places:
            return text
        ends = [0, *sorted(set(places)), len(text)]
        return self._drawn_tag().join([text[start:end] for start, end in pairwise(ends)])

    def _drawn_tag(self) -> str:
        # The tag is a 9 and then octal digits. It cannot overlap itself, so a caller's digits
        # beside it cannot make it match at another place.
        self.tag = self.tag or f"9{secrets.randbits(90):030o}"
        return self.tag
