"""The `ReplyFormat` that a caller or a model's config names or describes."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

from tokenlane.errors import InvalidInput
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.reply.formats.patterns import split, words
from tokenlane.reply.formats.response_template import REASONING_FIELDS, from_response_template
from tokenlane.reply.formats.table import FORMATS

# For each kind of call, the body slots that read it.
_BODIES = {
    "json": ("call", "arguments", "object"),
    "xml-inline": ("pairs",),
    "python-call-list": ("keywords",),
}


def declared_format(tokenizer_config: Mapping[str, Any]) -> tuple[ReplyFormat | None, str]:
    """As much of a model's `response_template` as can be translated, and why the rest cannot."""
    if not (declared := tokenizer_config.get("response_template")):
        return None, ""
    try:
        return from_response_template(declared), ""
    except InvalidInput as error:
        fault = str(error)
    with suppress(InvalidInput):
        return from_response_template(declared, calls=False), fault
    return None, fault


def resolve_format(value: object) -> ReplyFormat | None:
    """A caller's `reply_format`: a name, a format, its fields, or a `response_template`."""
    if value is None or isinstance(value, ReplyFormat):
        return value
    if isinstance(value, str) and value in FORMATS:
        return FORMATS[value]
    if not isinstance(value, Mapping):
        raise InvalidInput(
            f"reply_format is {value!r:.60}. Pass a ReplyFormat, a mapping of its fields, or one "
            f"of: {', '.join(sorted(FORMATS))}.",
            param="reply_format",
        )
    if "fields" in value:
        return from_response_template(value)
    known = [field.name for field in fields(ReplyFormat)]
    if unknown := [key for key in value if key not in known]:
        raise InvalidInput(
            f"reply_format has no field {unknown[0]!r:.40}. Its fields are: {', '.join(known)}.",
            param="reply_format",
        )
    return ReplyFormat(**{"name": "custom", **value})


def agrees(template: Any, form: ReplyFormat) -> bool:
    """Whether each field opens with the format's markers, and calls are of the format's kind."""
    fields = template.get("fields") if isinstance(template, Mapping) else None
    return isinstance(fields, Mapping) and all(
        isinstance(field, Mapping) and _field_agrees(name, field, form)
        for name, field in fields.items()
    )


def _field_agrees(name: str, field: Mapping[str, Any], form: ReplyFormat) -> bool:
    opener = field.get("open") or field.get("open_pattern")
    if name in REASONING_FIELDS:
        return _has_one([split(pattern).head for pattern in form.reasoning], field)
    if name == "content":
        return not opener or _has_one(form.ignore, field)
    bodies = _BODIES.get(str(field.get("content")), ()) if name == "tool_calls" else ()
    is_named = "P<" in str(opener)
    # The field may describe a list's opener, or only what begins each call.
    heads = [
        head if words(head) else " ".join(words(split(outer).head)[:1])
        for head, body, _ in map(split, form.calls)
        for outer in form.call_lists or ["{calls}"]
        if body in bodies and not (is_named and body == "call")
    ]
    pairs = [split(pattern).head for pattern in form.pairs]
    return _has_one(heads, field) and ("pairs" not in bodies or _has_one(pairs, field))


def _has_one(markers: Iterable[str], field: Mapping[str, Any]) -> bool:
    text = str(field).replace("\\", "")
    return any(found and all(word in text for word in found) for found in map(words, markers))
