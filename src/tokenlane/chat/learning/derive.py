"""A `ReplyFormat` from sample turns: the markers are what stands around the words that we gave.

Nothing here is sure to be right. `choose.py` takes a format only if it reads the samples back.
"""

import re
from dataclasses import replace
from typing import NamedTuple

from tokenlane.chat.learning.arguments import BODY, Body, find_body
from tokenlane.chat.learning.markup import (
    MARKER,
    are_a_pair,
    last_marker_at,
    loosened,
    reasoning_pair,
    shared_end,
    shared_start,
)
from tokenlane.chat.learning.samples import (
    IDS,
    NAME,
    ONE_CALL,
    OTHER_NAME,
    PLAIN,
    REASONED,
    REASONED_CALL,
    TEXT_AND_CALL,
    THOUGHT,
    TWO_CALLS,
    Samples,
    Turn,
)
from tokenlane.chat.templates.probe import REPLY
from tokenlane.reply.formats.format import MAX_PATTERNS, ReplyFormat
from tokenlane.reply.formats.patterns import AT_START, split, words

_NAME_OF_FORMAT = "derived"
_INDEX = re.compile(r"(?<!\w)[012](?!\w)")
_TELLING_START = re.compile(r"<|>>|```|[^\W\d]{4}")

# Whatever an opener begins with, prose does not have it if it has such a word or a rare character.
_TELLING = re.compile(r"call|tool|invoke|[^\x00-\x7f]", re.IGNORECASE)


class _Around(NamedTuple):
    """The markers around the arguments of a list of calls, in their order."""

    opener: str
    head: str
    tail: str
    separator: str
    closer: str


def derive_text(samples: Samples, source: str) -> ReplyFormat:
    """A format for all but calls: reasoning, what frames an answer, and where a turn starts."""
    form = ReplyFormat(_NAME_OF_FORMAT, reasoning=_reasoning(samples, source))
    lead, _, tail = samples.written(PLAIN).partition(REPLY)
    frames = [_without_reasoning(lead, form), tail]
    before_call, found, after = samples.written(TEXT_AND_CALL).partition(REPLY)
    if found and NAME in after and not _opens_reasoning(before_call, form):
        frames.append(_without_reasoning(before_call, form))
    ignore = []
    for frame in filter(MARKER.search, frames):
        frame = frame.strip(" ")
        ignore += [frame] if MARKER.match(frame.lstrip()) else _at_start(frame, samples)
    if joint := _joint(samples):
        ignore += [samples.turn_start.strip(), joint]
    after_result = samples.after_result()
    starts = [samples.turn_start, after_result[last_marker_at(after_result) :].lstrip()]
    return replace(form, ignore=_distinct(ignore), turn_starts=_distinct(starts))


def derive_calls(samples: Samples, form: ReplyFormat) -> ReplyFormat | None:
    """The same format with calls. It raises `InvalidInput` for patterns that no format can have."""
    body = find_body(samples)
    if body is None or len(parts := _around_bodies(samples, ONE_CALL, body)) != 2:
        return None
    alone = _opener(parts[0], samples, form)
    first = _after_text(samples, body, form) or alone
    # Some templates close a list of calls only if it has several.
    after_last = max([parts[1], *_around_bodies(samples, TWO_CALLS, body)[2:3]], key=len)
    last, ends = _without_end(after_last, first, samples)
    between = _between_calls(samples, body)
    around = _split_one_call(first, last) if between is None else _split(first, between, last)
    head = loosened(around.head)
    # Any other body takes the whitespace before it by itself.
    head = head if body.slot == "call" else head.rstrip()
    call = f"{head}{{{body.slot}}}{loosened(around.tail)}".strip()
    calls = [call]
    call_lists = []
    if around.opener.strip():
        outer = f"{loosened(around.opener)}{{calls}}{loosened(around.closer)}".strip()
        call_lists = _placed(outer, first, samples)
    else:
        calls = _placed(f"{call} {loosened(around.closer)}".strip(), first, samples)
        if (in_prompt := around.head.removesuffix(alone).strip()) and around.head.endswith(alone):
            # The prompt has already written how a call begins, if that is the reply's start.
            calls.append(AT_START + call.removeprefix(in_prompt))
    return replace(
        form,
        calls=calls,
        call_lists=call_lists,
        separator=around.separator.strip() or ("" if MARKER.search(around.head) else "\n"),
        call_id="{id}" if "{id}" in call else form.call_id,
        fillers=_indices(samples) if "{skip}" in "".join([call, *call_lists]) else (),
        ignore=_distinct([*form.ignore, *ends]),
        ends=ends,
        **body.fields,
    )


def _indices(samples: Samples) -> list[str]:
    """Templates that number their calls begin at 0 or at 1."""
    first = _INDEX.search(samples.written(ONE_CALL))
    return [str(int(first[0]) + more) for more in range(MAX_PATTERNS)] if first else []


def _reasoning(samples: Samples, source: str) -> list[str]:
    for turn in (REASONED, REASONED_CALL):
        opener, thought, rest = samples.written(turn).partition(THOUGHT)
        closers = _closers(rest, samples) if thought and REPLY not in opener else []
        if opener.strip() and closers:
            return [opener.lstrip("\n") + "{text}" + closer for closer in closers]
    # Many templates only remove reasoning, or leave it empty.
    pair = reasoning_pair(samples.opening + samples.written(ONE_CALL)) or reasoning_pair(source)
    if pair is None and "think>" in source:
        pair = ("<think>", "</think>")
    return [f"{pair[0]}\n{{text}}\n{pair[1]}\n\n"] if pair else []


def _closers(after_thought: str, samples: Samples) -> list[str]:
    """All that leads from reasoning to an answer, and the part of it that a call needs too."""
    marker = MARKER.search(after_thought)
    first = after_thought[: marker.end()] if marker else ""
    closer, is_answered, _ = after_thought.partition(REPLY)
    if not is_answered:
        closers = [first]
    elif _joint(samples):
        closers = [closer, first]
    else:
        answer_opener = samples.written(PLAIN).partition(REPLY)[0]
        closers = [closer, closer.removesuffix(shared_end(closer, answer_opener))]
    return _distinct(closers)


def _joint(samples: Samples) -> str:
    """Where a turn is several messages with a header each: the marker that ends such a message."""
    joint = re.compile(rf"({MARKER.pattern})\s*{re.escape(samples.turn_start.strip())}")
    for turn in (REASONED, TWO_CALLS, TEXT_AND_CALL) if samples.turn_start.strip() else ():
        if found := joint.search(samples.written(turn)):
            return found[1]
    return ""


def _without_reasoning(text: str, form: ReplyFormat) -> str:
    """A turn may begin with reasoning that is empty, or with one of its two markers."""
    if not form.reasoning:
        return text
    head, _, tail = split(form.reasoning[-1])
    for marker in (head.strip(), tail.strip()):
        if text.lstrip().startswith(marker):
            text = text.lstrip().removeprefix(marker)
    return text


def _opens_reasoning(text: str, form: ReplyFormat) -> bool:
    return bool(form.reasoning) and text.split() == split(form.reasoning[0]).head.split()


def _around_bodies(samples: Samples, turn: Turn, body: Body) -> list[str]:
    """The text before, between and after the calls' arguments, with slots for what varies."""
    text = samples.written(turn)
    for call in turn.calls:
        text = body.replaced(text, call)
    for words_given, slot in [((NAME, OTHER_NAME), "{name}"), (IDS, "{id}")]:
        text = re.sub("|".join(words_given), slot, text)
    return _INDEX.sub("{skip}", text).split(BODY)


def _after_text(samples: Samples, body: Body, form: ReplyFormat) -> str:
    """What leads from a reply's text to its call, if the template writes them in that order."""
    parts = _around_bodies(samples, TEXT_AND_CALL, body)
    _, found, after = parts[0].partition(REPLY)
    return _opener(after, samples, form) if found and len(parts) == 2 else ""


def _opener(text: str, samples: Samples, form: ReplyFormat) -> str:
    if _joint(samples):
        text = text.rpartition(samples.turn_start.strip())[2]
    return _without_reasoning(text, form)


def _between_calls(samples: Samples, body: Body) -> str | None:
    parts = _around_bodies(samples, TWO_CALLS, body)
    if len(parts) != 3:
        return None
    if joint := _joint(samples):
        # Where the last call is followed by it too, it is the closer of each.
        kept = joint if parts[2].rstrip().endswith(joint) else ""
        header = rf"{re.escape(joint)}\s*{re.escape(samples.turn_start.strip())}"
        return re.sub(header, lambda found: kept, parts[1])
    return parts[1]


def _without_end(last: str, first: str, samples: Samples) -> tuple[str, list[str]]:
    """A turn with calls may end in a marker of its own, which closes nothing that was opened."""
    if joint := _joint(samples):
        if last.rstrip().endswith(joint):
            return last, []
        last = last.partition(joint)[0]
    marker = MARKER.fullmatch(last[last_marker_at(last) :].strip())
    if samples.ends_as_usual(ONE_CALL) or not marker or "/" in marker[0]:
        return last, []
    if any(are_a_pair(opener, marker[0]) for opener in MARKER.findall(first)):
        return last, []
    return last[: last_marker_at(last)], [marker[0]]


def _split(first: str, between: str, last: str) -> _Around:
    """What stands between two calls' arguments is the end of one call and the start of the next."""
    tail = shared_start(last, between)
    between = between.removeprefix(shared_start(between, tail))
    head = shared_end(first, between)
    separator = between.removesuffix(shared_end(between, head))
    return _Around(first.removesuffix(head), head, tail, separator, last.removeprefix(tail))


def _split_one_call(first: str, last: str) -> _Around:
    """For a template that writes one call a turn. Only brackets then show a list."""
    opener, bracket, head = first.rpartition("[")
    tail, _, closer = last.partition("]")
    if bracket and "]" in last and not MARKER.search(f"[{head}"):
        return _Around(f"{opener}[", head, tail, ",", f"]{closer}")
    return _Around("", first, last, "", "")


def _placed(pattern: str, written: str, samples: Samples) -> list[str]:
    """A start that prose could have counts only before any content."""
    before_slots = re.split(r"\{\w+\}", pattern)[0]
    if _TELLING_START.match(pattern) or MARKER.match(pattern) or _TELLING.search(before_slots):
        lead = written.removesuffix(written.lstrip())
        return [(" " if lead.endswith(" ") else "\n" * min(lead.count("\n"), 2)) + pattern]
    return _at_start(pattern, samples)


def _at_start(pattern: str, samples: Samples) -> list[str]:
    """At the start of a turn, and of each later message in it."""
    places = [AT_START, f"{samples.turn_start.strip()} "] if _joint(samples) else [AT_START]
    return [place + pattern for place in places]


def _distinct(patterns: list[str]) -> list[str]:
    return [pattern for pattern in dict.fromkeys(patterns) if words(pattern)]
