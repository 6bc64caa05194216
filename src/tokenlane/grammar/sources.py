"""A caller's grammar: checked, bounded, and written for llguidance."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from tokenlane.errors import InvalidInput
from tokenlane.grammar import from_gbnf
from tokenlane.grammar.enforceable import NOTES
from tokenlane.grammar.refusals import Subject, Unsupported
from tokenlane.plain import check_strings, plain_copy
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.schemas import Schema, subschemas
from tokenlane.tokenizer.checks import check_list, check_text
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.literals import any_of

Kind = Literal["json_schema", "regex", "choice", "lark", "gbnf"]
MAX_CHARS = 256 * 1024
# llguidance's own limits miss this one, and its time grows with the square of the count.
MAX_PROPERTIES = 1000
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Reasoning(NamedTuple):
    """What may stand before the answer."""

    opener: str
    closer: str
    is_open: bool
    # What opens the answer of a reply that does not reason.
    bypass: str


def reasoning_before(
    core: Core, reply_format: ReplyFormat | None, is_open: bool
) -> Reasoning | None:
    markers = reply_format.reasoning_markers if reply_format else None
    if markers is None and is_open:
        raise InvalidInput(
            "in_reasoning needs a reply_format that has reasoning. Pass the prompt's.",
            param="reply_format",
        )
    if markers is None:
        return None
    opener, closer = markers
    first = max(filter(opener.startswith, core.added_ids), key=len, default="")
    # Families share formats. A member that has no token for the opener does not reason unasked.
    if not (first or is_open):
        return None
    # Where one token opens both the reasoning and the answer, a reply can begin with either.
    bypass = closer[closer.rindex(first) :] if first and first in closer[1:] else ""
    return Reasoning(opener, closer, is_open, bypass)


def checked_source(kind: Kind, given: Any, subject: Subject) -> Any:
    """A private copy: a schema as a dict, choices as a list, and the rest as text."""
    source = plain_copy(_parsed(given) if kind == "json_schema" else given, kind)
    if len(json.dumps(source, ensure_ascii=False)) > MAX_CHARS:
        raise Unsupported(
            f"{subject.name} cannot be used: it is over {MAX_CHARS} characters. Simplify it.",
            param=subject.param,
        )
    check_strings(source, kind)
    if kind == "json_schema":
        _check_schema(source, subject)
    elif kind == "choice":
        source = check_list(source, kind, "strings")
        if not source or not all(isinstance(item, str) for item in source):
            raise InvalidInput("choice must be a list of at least one string.", param=kind)
    else:
        check_text(source, kind)
    return source


def for_llguidance(
    kind: Kind, source: Any, reasoning: Reasoning | None, added_ids: Mapping[str, int]
) -> str:
    grammars = [{"name": "answer", **_answer(kind, source)}]
    if reasoning:
        grammars.insert(0, {"lark_grammar": _after_reasoning(reasoning, added_ids)})
    return json.dumps({"grammars": grammars})


def without_notes(schema: Schema) -> Schema:
    """Descriptions are most of a tool's schema, and mean nothing to a grammar."""
    bare: Schema = json.loads(json.dumps(schema))
    for inner in subschemas(bare):
        for keyword in NOTES:
            inner.pop(keyword, None)
    return bare


def _parsed(schema: Any) -> Any:
    try:
        return json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"json_schema is not JSON: {error}.", param="json_schema") from None


def _check_schema(schema: Any, subject: Subject) -> None:
    if not isinstance(schema, dict):
        raise InvalidInput(
            f"json_schema must be an object, not {type(schema).__name__}.", param="json_schema"
        )
    lists = [part.get(key) for part in subschemas(schema) for key in ("properties", "required")]
    counts = [len(names) if isinstance(names, dict | list) else 0 for names in lists]
    if (count := max(sum(counts[::2]), sum(counts[1::2]))) > MAX_PROPERTIES:
        raise Unsupported(
            f"{subject.name} cannot be used: it has {count} properties, and the limit is "
            f"{MAX_PROPERTIES}. Simplify it.",
            param=subject.param,
        )


def _answer(kind: Kind, source: Any) -> dict[str, Any]:
    from llguidance import regex_to_lark

    match kind:
        case "json_schema":
            # With free whitespace, a model can write blank lines until it runs out of tokens.
            return {"json_schema": without_notes(source) | {"x-guidance": _JSON_OPTIONS}}
        case "regex":
            source = f"start: /{regex_to_lark(source, '')}/" if source else 'start: ""'
        case "gbnf":
            source = from_gbnf.as_lark(source)
        case "choice":
            source = f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, source))}"
    return {"lark_grammar": source}


def _after_reasoning(reasoning: Reasoning, added_ids: Mapping[str, int]) -> str:
    opener, closer = (_terminals(marker, added_ids) for marker in reasoning[:2])
    # A closer that begins with plain text ends the reasoning where it first appears.
    rule = "thought" if closer[0].startswith("<") else "thought[lazy]"
    block = " ".join(["thought", *closer[1:], r"/\n{0,2}/"])
    if not reasoning.is_open:
        bypass = ["|", *_terminals(reasoning.bypass, added_ids)] if reasoning.bypass else []
        block = f"({' '.join([*opener, block, *bypass])})?"
    return f"start: {block} @answer\n{rule}: /(?s:.*)/ {closer[0]}"


def _terminals(marker: str, added_ids: Mapping[str, int]) -> list[str]:
    tokens = any_of(token for token in added_ids if token in marker)
    parts = filter(None, re.split(f"({tokens})", marker))
    return [f"<[{added_ids[part]}]>" if part in added_ids else quoted(part) for part in parts]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
