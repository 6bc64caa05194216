"""What is needed to open a version 1 state of a chat's reply.

Its checksum covers every field of its format, and its sentinels are numbered by those fields.
So `states_v1.json` keeps the formats as they were then. Neither file may follow later edits.
"""

import json
from functools import cache
from importlib.resources import files

from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.reply.formats.patterns import words
from tokenlane.reply.formats.table import FORMATS
from tokenlane.reply.scanner import CODES, is_part_of
from tokenlane.tokenizer.core import Core

# A format's fields, in their order.
OldFormat = dict[str, str | tuple[str, ...]]


def rows_for(reply_format: ReplyFormat) -> list[OldFormat]:
    """What a model that has this format today may have had then."""
    rows = _rows()
    unchanged = {field: getattr(reply_format, field) for field in rows["plain"]}
    if reply_format.name in rows:
        return [rows[reply_format.name], unchanged]
    if reply_format.name in FORMATS:  # The row is newer, so the model was detected as another.
        return list(rows.values())
    return [unchanged]


def description(row: OldFormat) -> str:
    """The format's text in a checksum."""
    fields = ", ".join(f"{field}={value!r}" for field, value in row.items())
    return f"ReplyFormat({fields})"


def sentinels(row: OldFormat, core: Core, parse_tools: bool) -> dict[int, int]:
    """The token id behind each sentinel's code."""
    patterns = [*row["reasoning"], *row["ignore"]]
    if parse_tools:
        patterns += [*row["calls"], *row["call_lists"], *row["pairs"], str(row["quote"])]
    markers = " ".join(word for pattern in patterns for word in words(pattern))
    ids = [token.id for token in core.pipeline.added_tokens if is_part_of(token, markers)]
    return dict(zip(CODES, ids, strict=False))


@cache
def _rows() -> dict[str, OldFormat]:
    text = files(__package__).joinpath("states_v1.json").read_text(encoding="utf-8")
    return {
        row["name"]: {
            field: tuple(value) if isinstance(value, list) else value
            for field, value in row.items()
        }
        for row in json.loads(text)
    }
