"""From a chat template, a name or a description to a `ReplyFormat`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

from tokenlane.errors import InvalidInput
from tokenlane.formats.format import ReplyFormat
from tokenlane.formats.response_template import from_response_template
from tokenlane.formats.table import FORMATS, SIGNS


def detect_format(template_source: str, tokenizer_config: Mapping[str, Any]) -> ReplyFormat | None:
    """The format that a model declares, or else the one that its template writes."""
    if declared := tokenizer_config.get("response_template"):
        # A model must still render when its declaration is beyond us. Passing that declaration
        # as `reply_format` gives the reason.
        with suppress(InvalidInput):
            return from_response_template(declared)
    for reply_format, signs in SIGNS:
        if all(sign in template_source for sign in signs):
            return reply_format
    return None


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
