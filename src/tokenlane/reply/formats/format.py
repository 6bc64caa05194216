"""`ReplyFormat`: how one model family writes reasoning and tool calls."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import NoReturn

from tokenlane import stored
from tokenlane.errors import InvalidInput
from tokenlane.reply.formats.patterns import AT_START, SLOT, bodies, split, tag_prefix, words

MAX_PATTERNS = 16
MAX_PATTERN_CHARS = 256
MAX_SLOTS = 3

# Each field that lists strings, and the body slots of which each string must hold one.
_LISTS = {
    "reasoning": ("text",),
    "calls": ("call", "arguments", "pairs", "elements", "keywords", "object"),
    "call_lists": ("calls",),
    "pairs": ("value", "string", "json"),
    "name_keys": (),
    "argument_keys": (),
    "ignore": (),
    "ends": (),
    "turn_starts": (),
    "fillers": (),
}


@dataclass(frozen=True)
class ReplyFormat:
    """A frozen value. A field that lists alternatives also takes a single string."""

    name: str
    _: KW_ONLY
    reasoning: Sequence[str] = ()
    calls: Sequence[str] = ()
    # What surrounds all the calls of a reply, and what stands between two of them.
    call_lists: Sequence[str] = ()
    separator: str = ""
    # One argument inside `{pairs}`.
    pairs: Sequence[str] = ()
    # What quotes a string inside `{object}`.
    quote: str = ""
    # Where the JSON object of `{call}` keeps the name and the arguments.
    name_keys: Sequence[str] = ("name",)
    argument_keys: Sequence[str] = ("arguments", "parameters")
    # `{id}` is what the model wrote in that slot, or else nine random letters and digits.
    call_id: str = "call_{id}"
    # Markers that mean nothing, and tokens that end a reply besides the model's own end ids.
    ignore: Sequence[str] = ()
    ends: Sequence[str] = ()
    # What a template writes just before the assistant's words.
    turn_starts: Sequence[str] = ()
    # What models write in a call's `{skip}`. Parsing takes anything there, and a grammar these.
    fillers: Sequence[str] = ()

    __reduce__ = stored.reduce

    def __post_init__(self) -> None:
        for field in ("name", "separator", "quote", "call_id"):
            _check_string(field, getattr(self, field))
        for field, slots in _LISTS.items():
            object.__setattr__(self, field, _checked(field, getattr(self, field), slots))
        for pattern in self.calls:
            self._check_call(pattern)
        for pattern in self.pairs:
            if "{key}" not in split(pattern).head:
                _refuse(f"pairs needs {{key}} before the value in {pattern!r}")
        for pattern in (*self.reasoning, *self.pairs):
            head, _, tail = split(pattern)
            if not (_begins_with_marker(head) and _begins_with_marker(tail)):
                _refuse(f"{pattern!r} needs a marker at its start and after its body")
        if not all(map(_begins_with_marker, self.ignore)):
            _refuse("each entry of ignore must begin with a marker")

    @property
    def markers(self) -> frozenset[str]:
        """The literal parts of reasoning and tool calls, except those that frame a turn."""
        framing = [word for marker in (*self.ignore, *self.ends) for word in words(marker)]
        patterns = (*self.reasoning, *self.calls, *self.call_lists, *self.pairs, self.quote)
        found = {word for pattern in patterns for word in words(pattern)}
        return frozenset(word for word in found if not any(frame in word for frame in framing))

    @property
    def reasoning_markers(self) -> tuple[str, str] | None:
        """What opens reasoning, and what leads from it to the answer."""
        if not self.reasoning:
            return None
        head, _, tail = split(self.reasoning[0])
        return head.removeprefix(AT_START).strip(), tail.strip()

    def _check_call(self, pattern: str) -> None:
        head, body, _ = split(pattern)
        if body != "call" and "{name}" not in head:
            _refuse(f"calls needs {{name}} before the arguments in {pattern!r}")
        if body == "pairs" and not self.pairs:
            _refuse(f"pairs must say how one argument of {pattern!r} is written")
        if body == "elements" and not tag_prefix(pattern):
            _refuse(f"{pattern!r} needs a marker and then a closing tag after {{elements}}")
        for start in [split(outer).head for outer in self.call_lists] or [head]:
            if not (start.startswith(AT_START) or _begins_with_marker(start)):
                _refuse(f'{start!r} must begin with a marker, or with "^" for the reply\'s start')


def as_json_list(form: ReplyFormat | None) -> ReplyFormat:
    """The same reasoning and ends, with calls as `[{"name": ..., "arguments": ...}]`."""
    return replace(
        form or ReplyFormat("plain"),
        call_lists="^[{calls}]",
        calls="{call}",
        separator=",",
        name_keys="name",
        argument_keys="arguments",
    )


def _begins_with_marker(pattern: str) -> bool:
    return bool(words(SLOT.split(pattern)[0]))


def _checked(field: str, value: object, slots: tuple[str, ...]) -> tuple[str, ...]:
    patterns = [value] if isinstance(value, str) else value
    if not isinstance(patterns, list | tuple) or len(patterns) > MAX_PATTERNS:
        _refuse(f"{field} must be a string or a list of at most {MAX_PATTERNS} strings")
    for pattern in patterns:
        _check_string(field, pattern)
        found, short = bodies(pattern), SLOT.findall(pattern)
        if slots and (len(found) != 1 or found[0] not in slots):
            choices = ", ".join(f"{{{slot}}}" for slot in slots)
            _refuse(f"{field} needs exactly one of {choices} in {pattern!r}")
        if not slots and not words(pattern):
            _refuse(f"{field} has the blank entry {pattern!r}")
        if len(short) > MAX_SLOTS or any(short.count(slot) > 1 for slot in ("id", "key")):
            _refuse(f"{pattern!r} may have {MAX_SLOTS} short slots, and repeat no id or key")
    return tuple(patterns)


def _check_string(field: str, value: object) -> None:
    if not isinstance(value, str) or len(value) > MAX_PATTERN_CHARS:
        _refuse(f"{field} takes strings of at most {MAX_PATTERN_CHARS} characters")
    if any("\ud800" <= char <= "\udfff" for char in value):
        _refuse(f"{field} has half of a surrogate pair")


def _refuse(fault: str) -> NoReturn:
    raise InvalidInput(f"In the reply format, {fault}.", param="reply_format")
