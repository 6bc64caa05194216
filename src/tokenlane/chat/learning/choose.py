"""A template's reply format: the first that reads back the calls which the template writes.

A model's own declaration comes first, then the rows of the table, and then a derived format.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from tokenlane.chat.learning.derive import derive_calls, derive_text
from tokenlane.chat.learning.read_back import misread_later_calls, reads_calls, text_faults
from tokenlane.chat.learning.samples import (
    ONE_CALL,
    REASONED,
    THOUGHT,
    VALUE,
    Samples,
)
from tokenlane.chat.templates.probe import Traits, probe
from tokenlane.chat.templates.template import Template
from tokenlane.errors import InvalidInput
from tokenlane.model.info import ModelInfo
from tokenlane.reply.formats.declared import agrees, declared_format
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.reply.formats.patterns import words
from tokenlane.reply.formats.table import BY_MARKERS, SIGNS, THINK

# Any family may write `<tool_call>`, but not `<seed:tool_call>` or `<|tools_prefix|>`.
_FAMILY_MARK = re.compile(r"</?(?:\w*[|｜:]|[A-Z]{4})")


class Learnt(NamedTuple):
    format: ReplyFormat | None
    # Why the model's calls cannot be read or, if there is no format, why its replies cannot.
    fault: str = ""


def learn_format(
    template: Template,
    traits: Traits,
    variables: Mapping[str, Any],
    tokenizer_config: Mapping[str, Any],
) -> Learnt:
    """It never raises: a model must still render when its replies are beyond us."""
    samples = Samples(template, variables, traits)
    for_text = _derived_text(samples, template.source)
    declared, fault = declared_format(tokenizer_config)
    rows = _rows_for(template.source, samples)

    def fits(form: ReplyFormat) -> bool:
        """A declaration that cannot be translated still says which markers the model writes."""
        return not fault or agrees(tokenizer_config["response_template"], form)

    first = [declared] if declared and not fault else []
    if VALUE not in samples.written(ONE_CALL):
        # It writes no calls, so only the words in its source can tell of them.
        if first:
            return Learnt(declared)
        if not any(row.calls for row in rows):
            rows = _mentioned(template.source) + rows
        form = _with_text(rows[0], for_text, samples) if rows else _plain(for_text, samples)
        return Learnt(form) if fits(form or ReplyFormat("plain")) else Learnt(declared, fault)
    misread = ""
    for form in chain(first, rows, _derived(samples, for_text)):
        if fits(form) and reads_calls(form, samples, traits):
            misread = misread_later_calls(form, samples, traits)
            if not misread:
                return Learnt(_with_text(form, for_text, samples))
    if fault:
        return Learnt(declared, fault)
    without_calls = replace((*first, *rows, for_text)[0], calls=(), call_lists=())
    if misread:
        return Learnt(
            without_calls,
            "No format reads this template's calls, since their markers change from one call to "
            f"the next, as in {misread!r:.300}.",
        )
    example = samples.written(ONE_CALL)
    return Learnt(
        without_calls, f"No format reads this template's calls, such as {example!r:.300}."
    )


def own_format(info: ModelInfo, has_tools: bool) -> Learnt:
    """The format of a model's own template, for a prompt that tells of none."""
    templates = info.chat_templates
    source = (has_tools and templates.get("tool_use")) or templates.get("default", "")
    declared = {"response_template": info.tokenizer_config.get("response_template")}
    return _learnt_once(source, json.dumps([dict(info.named_tokens), declared]))


@lru_cache(16)
def _learnt_once(source: str, settings_json: str) -> Learnt:
    named_tokens, config = json.loads(settings_json)
    variables = {"bos_token": "", "eos_token": "", "documents": None, **named_tokens}
    try:
        template = Template(source)
        traits = probe(template, variables)
    except InvalidInput:
        return Learnt(*declared_format(config))
    return learn_format(template, traits, variables, config)


def _rows_for(source: str, samples: Samples) -> list[ReplyFormat]:
    """The rows that may be the template's: by all their markers, or else by their signs."""
    written = samples.written(ONE_CALL, "{name}") + source
    marked = [row for row in BY_MARKERS if _is_in(row, written)]
    return marked + [row for row, signs in SIGNS if all(sign in source for sign in signs)]


def _mentioned(source: str) -> list[ReplyFormat]:
    """The rows with a marker in the source that bears their family's mark, the nearest first."""

    def found(row: ReplyFormat) -> list[str]:
        markers = row.markers - set(words(" ".join(row.reasoning)))
        return [marker for marker in markers if marker.lstrip("</") in source]

    rows = [row for row in BY_MARKERS if any(map(_FAMILY_MARK.match, found(row)))]
    return sorted(rows, key=lambda row: (-len(found(row)), len(row.markers)))


def _derived(samples: Samples, for_text: ReplyFormat) -> Iterator[ReplyFormat]:
    with suppress(InvalidInput):
        if derived := derive_calls(samples, for_text):
            yield derived


def _is_in(row: ReplyFormat, text: str) -> bool:
    """Whether the text has all the markers of one way to write each part of a call."""
    return all(
        any(all(word in text for word in words(pattern)) for pattern in patterns)
        for patterns in (row.calls, row.call_lists, row.pairs)
        if patterns
    )


def _derived_text(samples: Samples, source: str) -> ReplyFormat:
    try:
        return derive_text(samples, source)
    except InvalidInput:
        return ReplyFormat("derived")


def _plain(for_text: ReplyFormat, samples: Samples) -> ReplyFormat | None:
    """For a model that has no calls."""
    if not for_text.reasoning:
        return None
    if for_text.reasoning_markers == THINK.reasoning_markers:
        return THINK
    return for_text if text_faults(for_text, samples) == 0 else None


def _with_text(form: ReplyFormat, for_text: ReplyFormat, samples: Samples) -> ReplyFormat:
    """A model may write one family's calls, and reason or frame its answers in its own way."""
    if form.turn_starts and not any(start.strip() in samples.header for start in form.turn_starts):
        form = replace(form, turn_starts=for_text.turn_starts or form.turn_starts)
    if faults := text_faults(form, samples):
        with suppress(InvalidInput):
            own = for_text.reasoning if THOUGHT in samples.written(REASONED) else ()
            is_new = own and for_text.reasoning_markers != form.reasoning_markers
            mended = replace(
                form,
                reasoning=own if is_new else form.reasoning,
                ignore=tuple(dict.fromkeys([*form.ignore, *for_text.ignore])),
                turn_starts=tuple(dict.fromkeys([*form.turn_starts, *for_text.turn_starts])),
            )
            if text_faults(mended, samples) < faults:
                return mended
    return form
