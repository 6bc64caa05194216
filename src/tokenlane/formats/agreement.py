"""Whether a known format can stand in for a `response_template` that cannot be translated."""

from collections.abc import Iterable, Mapping
from typing import Any

from tokenlane.formats.format import ReplyFormat
from tokenlane.formats.patterns import split, words
from tokenlane.formats.response_template import REASONING_FIELDS

# For each kind of call, the body slots that read it.
_BODIES = {
    "json": ("call", "arguments", "object"),
    "xml-inline": ("pairs",),
    "python-call-list": ("keywords",),
}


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
