"""A whole reply that calls tools: one that must, or one that is free until a call opens."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import product
from typing import NamedTuple

from tokenlane.grammar.calls.arguments import arguments, spelled
from tokenlane.grammar.calls.regexes import regex
from tokenlane.grammar.calls.tree import (
    ANY_CHAR,
    EMPTY,
    SPACES,
    Fixed,
    Free,
    Inexpressible,
    Json,
    Lexeme,
    Node,
    OtherToken,
    Recursive,
    Repeat,
    choice,
    optional,
    other_start,
    sequence,
)
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.reply.formats.patterns import AT_START, SLOT, split, words
from tokenlane.schemas import Schema

_NAME = re.compile(r"[\w./:\-]{1,128}")
_CALL_ID = Recursive(Lexeme(regex(r"[\w-]{1,40}")))
# A word shows that a call has begun if prose would hardly have it.
_TELLING = re.compile(r"[<>\[=`]")
_CODE_FENCE = re.compile(r"```(?:json|python)?")


class ToolSchema(NamedTuple):
    name: str
    schema: Schema
    # What the schema's references lead into.
    root: Schema


class _Form(NamedTuple):
    """The patterns of a call that differ only before the tool's name."""

    openers: list[str]
    # From the name to the call's end, for any of the tools.
    rest: Node


class Replies:
    """`end_tokens` end a reply wherever they stand, so no pattern that holds one can be used."""

    def __init__(
        self, form: ReplyFormat, tools: list[ToolSchema], single: bool, end_tokens: Collection[str]
    ) -> None:
        self._format = form
        self._names = [tool.name for tool in tools]
        self._single = single
        self._end_tokens = end_tokens
        self._lists = [split(outer) for outer in form.call_lists or ["{calls}"]]
        fillers = [Fixed(filler, True) for filler in form.fillers]
        self._slots = {"id": _CALL_ID, "skip": choice(fillers) if fillers else EMPTY}
        # A format's other kinds of body are for tools that are built into its models.
        self._body = split(form.calls[0]).body
        self._forms = self._call_forms({tool.name: self._arguments(tool) for tool in tools})

    def forced(self, ends: Collection[str], answer: Schema | None) -> Node:
        """Calls and nothing else, or else the `answer` if there is one.

        `ends` are the tokens that may end the reply, besides the end ids.
        """
        form = self._format
        # Where reasoning is a message of its own, the calls begin another.
        before = [start for start in form.turn_starts if start in form.ignore]
        after: list[str] = []
        if form.call_lists and not before:
            # Markers that frame an answer may also stand around the calls, with nothing in them.
            before = [marker for marker in form.ignore if not SLOT.search(marker)]
            after = [marker for marker in before if not marker.startswith(AT_START)]
        endings = [Fixed(end, True) for end in ends]
        starts = [[spelled(s, self._slots) for s in self._starts(each)] for each in self._forms]
        ways = [self._calls_after(starts)]
        if answer is not None:
            ways.append(sequence(spelled(self._answer_opener(before)), Json(answer)))
        return sequence(
            *(optional(spelled(marker)) for marker in before),
            SPACES,
            choice(ways),
            optional(Fixed("\n")),
            *(optional(spelled(marker)) for marker in after),
            optional(choice(endings)) if endings else EMPTY,
        )

    def lazy(self) -> Node:
        """Any text, in which whatever opens a call must go on as one."""
        openings = [list(self._openings(each)) for each in self._forms]
        triggers = tuple(dict.fromkeys(trigger for each in openings for trigger, _ in each))
        if any(map(_CODE_FENCE.fullmatch, triggers)):
            raise Inexpressible("This model's calls begin as any block of code does.")
        text = Free(triggers, has_tokens=True)
        until = {trigger: Free(triggers, trigger, has_tokens=True) for trigger in triggers}
        starts = [[sequence(until[trigger], rest) for trigger, rest in each] for each in openings]
        calls = [self._calls_after(starts)] if triggers else []
        # A marker with no word in it opens a call only if a tool's name follows.
        no_name = Recursive(other_start(self._names, ANY_CHAR))
        prose = [sequence(until[trigger], no_name) for trigger in triggers if _is_weak(trigger)]
        prose += [
            sequence(until[trigger], Fixed(rest, True))
            for trigger in triggers
            for rest in self._other_markers_after(trigger)
        ]
        beginnings = self._beginnings()
        if not (self._single or beginnings):
            return sequence(Repeat(choice(calls + prose)), text)
        after_start = sequence(Repeat(choice(prose)) if prose else EMPTY, choice([text, *calls]))
        if not beginnings:
            return after_start
        other_text = other_start([*beginnings, *triggers, *" \n\t\r"], ANY_CHAR)
        no_call = Recursive(choice([other_text, OtherToken(triggers)]))
        at_start = [
            [sequence(Fixed(trigger, True), rest) for trigger, rest in found]
            + [spelled(s, self._slots) for s in self._starts(each) if s.startswith(AT_START)]
            for each, found in zip(self._forms, openings, strict=True)
        ]
        ways = [self._calls_after(at_start), sequence(no_call, after_start)]
        return sequence(SPACES, optional(choice(ways)))

    @property
    def has_unmarked_calls(self) -> bool:
        """Whether a call can begin with no marker, at the start or right after reasoning."""
        starts = (start for each in self._forms for start in self._starts(each))
        return any(start.startswith(AT_START) and _is_weak(start) for start in starts)

    def _answer_opener(self, before: list[str]) -> str:
        """What a longer closer of reasoning has beyond the shortest, and those markers."""
        closers = sorted((split(pattern).tail for pattern in self._format.reasoning), key=len)
        opener = closers[-1].removeprefix(closers[0]) if closers else ""
        for marker in before:
            opener = opener.removeprefix(marker)
        return opener

    def _arguments(self, tool: ToolSchema) -> Node:
        try:
            if self._body != "call" and not _NAME.fullmatch(tool.name):
                raise Inexpressible("its name has characters that a call's header cannot")
            return arguments(self._format, self._body, tool.schema, tool.root)
        except Inexpressible as error:
            raise Inexpressible(
                f"The tool {tool.name!r:.130} cannot be enforced in this model's format: {error}."
            ) from None

    def _call_forms(self, by_name: Mapping[str, Node]) -> list[_Form]:
        one_word = [filler for filler in self._format.fillers if " " not in filler] or [""]
        # For each way to go on from a name, what may stand before the name and just after it.
        openers: dict[tuple[str, str], list[str]] = {}
        for head, body, tail in map(split, self._format.calls):
            if body == self._body and not any(end in head + tail for end in self._end_tokens):
                before, _, after = head.partition("{name}")
                openers.setdefault((after, tail), []).extend(
                    before.replace("{skip}", word) for word in one_word
                )
        if not openers:
            raise Inexpressible("This model's calls hold a token that would end its reply.")
        forms = []
        for (after, tail), found in openers.items():
            if self._body == "call":
                calls = self._envelopes(by_name)
            else:
                calls = choice(
                    sequence(Fixed(name), self._after_name(after, name), by_name[name])
                    for name in by_name
                )
            # A JSON value ends by itself, and templates put a newline after it.
            gap = SPACES if tail.strip() and self._body == "arguments" else EMPTY
            forms.append(_Form(found, sequence(calls, gap, spelled(tail))))
        return forms

    def _after_name(self, rest: str, name: str) -> Node:
        """From a name to its arguments. To the parser, a name before two spaces is prose."""
        # What follows a name must not pass for more of it.
        is_by_name = rest.startswith("{skip}")
        fillers = [each for each in self._format.fillers if not (is_by_name and each[0].isalnum())]
        skip = optional(choice(Fixed(filler, True) for filler in fillers)) if fillers else EMPTY
        marker = spelled(rest.rstrip(), {**self._slots, "skip": skip, "name": Fixed(name)})
        if self._body in ("keywords", "object"):
            return marker
        return sequence(marker, optional(Fixed(" ")), optional(sequence(Fixed("\n"), SPACES)))

    def _envelopes(self, by_name: Mapping[str, Node]) -> Node:
        """A call as one JSON object. Some templates add an id or a type, which are not read."""
        form = self._format
        comma = sequence(Fixed(","), SPACES)
        idle = sequence(_json_key(("type", "id", "tool_call_id")), Fixed('"'), _CALL_ID, Fixed('"'))
        middle = sequence(comma, _json_key(form.argument_keys))
        calls = [
            sequence(Fixed(json.dumps(name, ensure_ascii=False)), middle, by_name[name])
            for name in by_name
        ]
        return sequence(
            Fixed("{"),
            SPACES,
            optional(sequence(idle, comma)),
            _json_key(form.name_keys),
            choice(calls),
            optional(sequence(comma, idle)),
            SPACES,
            Fixed("}"),
        )

    def _calls_after(self, starts: list[list[Node]]) -> Node:
        """For each form, `starts` lists what may lead up to the first call's name."""
        form = self._format
        first = choice(
            sequence(choice(ways), each.rest)
            for each, ways in zip(self._forms, starts, strict=True)
            if ways
        )
        later = []
        for each in self._forms:
            openers = [o for o in each.openers if form.separator or not o.startswith(AT_START)]
            if openers and not self._single:
                opener = choice(spelled(opener.lstrip("\n"), self._slots) for opener in openers)
                later.append(sequence(opener, each.rest))
        separator = sequence(spelled(form.separator), SPACES) if form.separator else SPACES
        others = Repeat(sequence(separator, choice(later))) if later else EMPTY
        tails = dict.fromkeys(outer.tail for outer in self._lists if outer.tail)
        closer = sequence(SPACES, choice(map(spelled, tails))) if tails else EMPTY
        # Templates that leave a list's opener out also forget its closer.
        if any(outer.head == AT_START for outer in self._lists):
            closer = optional(closer)
        return sequence(first, others, closer)

    def _starts(self, each: _Form) -> list[str]:
        """What stands before the first call's name, or before its JSON object."""
        if not self._format.call_lists:
            return [opener.lstrip("\n") for opener in each.openers]
        return [
            f"{outer.head.lstrip()} {opener}" for outer in self._lists for opener in each.openers
        ]

    def _openings(self, each: _Form) -> Iterator[tuple[str, Node]]:
        """Each text that opens a call amid content, and what stands between it and the name."""
        starts = [start for start in self._starts(each) if not start.startswith(AT_START)]
        if self._format.call_lists:  # The parser forgives a list that lacks its opener.
            starts += [opener for opener in each.openers if opener.startswith("<")]
        for start in starts:
            for trigger, rest in self._triggers(start):
                yield trigger, spelled(rest, self._slots)

    def _triggers(self, start: str) -> list[tuple[str, str]]:
        """Each spelling of a start up to its first telling word, and the pattern that is left."""
        form = self._format
        if not form.call_lists:
            # Each call is a message, and a token that begins every message tells nothing.
            for token in re.findall(r"<[^<>]+>", "".join(form.ignore)):
                if SLOT.split(start)[0].removeprefix(token).strip():
                    start = start.removeprefix(token)
        literal = SLOT.split(start)[0]
        # A space inside a tag does not end a word.
        found = list(re.finditer(r"(?:<[^<>]*>?|[^\s<=])+=?|=", literal))
        last = next((at for at, word in enumerate(found) if _TELLING.search(word[0])), None)
        end = found[-1 if last is None else last].end()
        if (closing := literal.find(">", 0, end)) > 0 and literal.startswith("<"):
            end = closing + 1
        return [(text, start[end:]) for text in _spellings(literal[:end])]

    def _other_markers_after(self, trigger: str) -> list[str]:
        """One token may open calls, reasoning and the answer, as Kimi K3's `<|open|>` does."""
        form = self._format
        markers = [word for pattern in (*form.reasoning, *form.ignore) for word in words(pattern)]
        if trigger in form.ignore:  # It is all of a message's header, and any marker may follow.
            openers = [split(pattern).head.strip() for pattern in form.reasoning]
            return [marker for marker in (*openers, *form.ignore) if marker != trigger]
        rests = (marker.removeprefix(trigger) for marker in markers if marker.startswith(trigger))
        return list(dict.fromkeys(rests))

    def _beginnings(self) -> list[str]:
        """Texts that begin a call at a reply's start, and are content anywhere else."""
        form = self._format
        found: list[str] = []
        for head, body, _ in map(split, form.calls):
            for outer in self._lists if form.call_lists else [None]:
                start = f"{outer.head} {head}" if outer else head
                if not start.startswith(AT_START) or body != self._body:
                    continue
                start = start.removeprefix(AT_START).strip()
                if start.startswith("<"):
                    continue
                if start.startswith("{name}<"):
                    found += [start.split()[0].replace("{name}", name) for name in self._names]
                elif not _is_weak(start):
                    found += [trigger for trigger, _ in self._triggers(start)]
                elif body == "call":
                    keys = [f'"{key}" : "{n}"' for key in form.name_keys for n in self._names]
                    keys += [f'"{key}"' for key in form.argument_keys] + ['"type" : "function"']
                    found += [text for key in keys for text in _spellings(f"{start} {{ {key}")]
                else:
                    bracket = "(" if body == "keywords" else " {"
                    named = (start.replace("{name}", name) + bracket for name in self._names)
                    found += [text for pattern in named for text in _spellings(pattern)]
        return found


def _json_key(keys: Collection[str]) -> Node:
    return sequence(
        choice(Fixed(json.dumps(key)) for key in keys), Fixed(":"), optional(Fixed(" "))
    )


def _is_weak(pattern: str) -> bool:
    return not any(char.isalpha() for word in words(pattern) for char in word)


def _spellings(pattern: str) -> list[str]:
    """A pattern with nothing, a space or a newline at each of its first few gaps."""
    first, *others = pattern.split()
    is_tag = first.startswith("<")
    gaps = [("", " ") if is_tag else ("", " ", "\n")] * len(others)
    return [
        first + "".join(gap + word for gap, word in zip(chosen, others, strict=True))
        for chosen in product(*gaps[:3], *[(" ",)] * len(gaps[3:]))
    ]
