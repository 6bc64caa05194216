"""A grammar as xgrammar's structural tag, which vLLM and SGLang take."""

import json
from collections.abc import Mapping
from typing import Any

from tokenlane.grammar.calls.to_gbnf import XGRAMMAR_TOKEN, as_gbnf, exact_shape
from tokenlane.grammar.calls.tree import (
    MAX_SPACES,
    SPACES,
    Alternatives,
    Fixed,
    Free,
    Json,
    Node,
    Repeat,
    Sequence,
    pieces,
    tokens_in,
)
from tokenlane.schemas import Schema, subschemas

Tag = dict[str, Any]
_SPACES = {"type": "regex", "pattern": rf"[ \n]{{0,{MAX_SPACES}}}"}


def as_structural_tag(node: Node, added_ids: Mapping[str, int]) -> str:
    tag = {"type": "structural_tag", "format": _format(node, added_ids)}
    return json.dumps(tag, ensure_ascii=False, separators=(",", ":"))


def _format(node: Node, added_ids: Mapping[str, int]) -> Tag:
    match node:
        case Fixed(text, is_marker) if text:
            return _sequence(list(map(_literal, pieces(text, added_ids) if is_marker else [text])))
        case Sequence(nodes):
            return _sequence([_format(inner, added_ids) for inner in nodes])
        case Alternatives(nodes):
            return {"type": "or", "elements": [_format(inner, added_ids) for inner in nodes]}
        case Repeat() if node is SPACES:
            return _SPACES
        case Repeat(inner, 0, 1 | None as most):
            return {"type": "optional" if most else "star", "content": _format(inner, added_ids)}
        case Json(schema) if not _has_pattern_of_lines(schema):
            return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": MAX_SPACES}
        case Free(excluded, closer) if not exact_shape(node):
            # If a marker's token could also pass as text, xgrammar would never find that marker.
            tokens = [token for marker in excluded for token in tokens_in(marker, added_ids)]
            free = {"type": "any_text", "excludes": list(dict.fromkeys([*excluded, *tokens]))}
            return _sequence([free, *map(_literal, pieces(closer, added_ids))])
    return {"type": "grammar", "grammar": as_gbnf(node, added_ids, XGRAMMAR_TOKEN)}


def _has_pattern_of_lines(schema: Schema) -> bool:
    """xgrammar matches a pattern against a string's JSON, in which a line break is an escape."""
    return any("\\n" in str(inner.get("pattern")) for inner in subschemas(schema))


def _literal(run: str | int) -> Tag:
    if isinstance(run, int):
        return {"type": "token", "token": run}
    return {"type": "const_string", "value": run}


def _sequence(formats: list[Tag]) -> Tag:
    """Inner sequences are opened, since engines limit how deeply a tag may nest."""
    flat = [
        element
        for each in formats
        for element in (each["elements"] if each["type"] == "sequence" else [each])
    ]
    return flat[0] if len(flat) == 1 else {"type": "sequence", "elements": flat}
