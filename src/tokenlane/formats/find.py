"""From a chat template, a name or a description to a `ReplyFormat`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any, NamedTuple

from tokenlane.errors import InvalidInput
from tokenlane.formats.agreement import agrees
from tokenlane.formats.format import ReplyFormat
from tokenlane.formats.response_template import from_response_template
from tokenlane.formats.table import FORMATS, SIGNS


class Detection(NamedTuple):
    format: ReplyFormat | None
    # Why the model's calls cannot be read or, if there is no format, why its replies cannot.
    fault: str = ""


def detect_format(template_source: str, tokenizer_config: Mapping[str, Any]) -> ReplyFormat | None:
    """The format that a model declares, or else the one that its template writes."""
    return detect(template_source, tokenizer_config).format


def detect(template_source: str, tokenizer_config: Mapping[str, Any]) -> Detection:
    """It never raises: a model must still render when its declaration is beyond us."""
    found = (form for form, signs in SIGNS if all(sign in template_source for sign in signs))
    written = next(found, None)
    if not (declared := tokenizer_config.get("response_template")):
        return Detection(written)
    try:
        return Detection(from_response_template(declared))
    except InvalidInput as error:
        fault = str(error)
    if agrees(declared, written or ReplyFormat("plain")):
        return Detection(written)
    with suppress(InvalidInput):
        return Detection(from_response_template(declared, calls=False), fault)
    return Detection(None, fault)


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
