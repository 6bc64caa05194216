"""transformers' `response_template`, as a `ReplyFormat`."""

import re
from collections.abc import Mapping
from typing import Any

from tokenlane.errors import InvalidInput
from tokenlane.formats.format import ReplyFormat
from tokenlane.formats.patterns import SLOT
from tokenlane.formats.regexes import spellings

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PLACEHOLDER = re.compile(r"\{(?:content\.)?(\w+)\}")

Spec = Mapping[str, Any]


def from_response_template(template: Any, *, calls: bool = True) -> ReplyFormat:
    try:
        return ReplyFormat("response_template", **_describe(template, calls))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        is_ours = type(error) in (ValueError, InvalidInput)
        fault = str(error).rstrip(".") if is_ours else f"it is malformed ({error!r:.80})"
        raise InvalidInput(
            f"The response_template cannot be used: {fault}. Name a format, or describe one "
            "with ReplyFormat.",
            param="reply_format",
        ) from None


def _describe(template: Spec, calls: bool) -> dict[str, Any]:
    if template.get("version", 1) != 1:
        raise ValueError(f"its version is {template['version']!r:.20}, not 1")
    starts = _anchors(template, "start_anchor")
    described: dict[str, Any] = {"turn_starts": [s for s in starts if not SLOT.search(s)]}
    for name, field in template["fields"].items():
        if name in REASONING_FIELDS:
            pad = " " if field.get("content_args", {}).get("strip", True) else ""
            tails = [f"\n\n{tail.strip()} " if pad else tail for tail in _anchors(field, "close")]
            heads = [head.lstrip() + pad for head in _anchors(field, "open")]
            described["reasoning"] = _around(heads, "{text}", tails)
        elif name == "tool_calls":
            described |= _calls(field) if calls else {}
        elif name == "content":
            opens, closes = (
                [text.strip() for text in _anchors(field, side) if text.strip()]
                for side in ("open", "close")
            )
            # A closer ends the turn only if content needs no opener: else more may follow it.
            # Such a model also repeats the start of its turn between two parts.
            framing = opens + closes + [start.strip() for start in starts if start.strip()]
            described |= {"ignore": framing} if opens else {"ends": closes}
        else:
            raise ValueError(f"an OpenAI message has no place for its field {name!r:.40}")
    return described


def _calls(field: Spec) -> dict[str, Any]:
    kind, options = field.get("content", "text"), field.get("content_args", {})
    name, arguments = _source(field, "name"), _source(field, "arguments")
    # Newlines before a call belong to it. Other whitespace would hold back every space.
    heads = ["\n\n" + head.lstrip() for head in _anchors(field, "open", {name: "{name}"})] or ["^"]
    tails = _anchors(field, "close") or [""]
    listed = {"call_lists": _around(heads, " [{calls}] ", tails), "separator": ","}
    if kind == "python-call-list":
        return listed | {"calls": "{name}{keywords}"}
    if ("{name}" in heads[0]) != (arguments == "content"):
        raise ValueError("a call needs its name in open_pattern, or beside its arguments")
    if kind == "xml-inline":
        return {"calls": _around(heads, "{pairs}", tails), "pairs": _pairs(options)}
    if kind != "json":
        raise ValueError(f"tool calls of the kind {kind!r:.40} cannot be streamed")
    delimiters = options.get("string_delims", [])
    lax = bool(delimiters or options.get("unquoted_keys"))
    if "{name}" in heads[0] and len(quotes := {q for pair in delimiters for q in pair}) <= 1:
        body = "{object}" if lax else "{arguments}"
        return {"calls": _around(heads, body, tails), "quote": "".join(quotes)}
    if lax:
        raise ValueError("its dialect of JSON needs the name in open_pattern, and a single quote")
    keys = {"name_keys": name, "argument_keys": arguments}
    if field.get("transform_each") or not (field.get("repeats") or field.get("transform")):
        return keys | listed | {"calls": "{call}"}
    return keys | {"calls": _around(heads, " {call} ", tails)}


def _source(field: Spec, key: str) -> str:
    """The group, or the key of the parsed content, that a call's name or arguments come from."""
    transform = field.get("transform")
    function = transform.get("function") if isinstance(transform, Mapping) else None
    if not isinstance(function, Mapping):
        return key
    if not (found := _PLACEHOLDER.fullmatch(function[key])):
        raise ValueError(f"a call cannot take its {key} from {function[key]!r:.40}")
    return found[1]


def _pairs(options: Spec) -> list[str]:
    """One group of the pattern may say, for each value, whether it is text or JSON."""
    if options.get("merge_duplicates"):
        raise ValueError("arguments with merge_duplicates cannot be streamed")
    regex, slots = options["tag_pattern"], {"key": "{key}", "value": "{value}"}
    if not (chooser := options.get("value_parser_by")):
        return spellings(regex, slots)
    pairs = []
    for flag, parser in chooser["parsers"].items():
        body = "{string}" if parser.get("name", "text") == "text" else "{json}"
        pairs += spellings(regex, slots | {"value": body, chooser["group"]: flag})
    return pairs + spellings(regex, slots)


def _anchors(spec: Spec, key: str, slots: dict[str, str] | None = None) -> list[str]:
    if f"{key}_pattern" in spec:
        return [text for text in spellings(spec[f"{key}_pattern"], slots or {}) if text.strip()]
    literals = spec.get(key, [])
    return [literals] if isinstance(literals, str) else list(literals)


def _around(heads: list[str], body: str, tails: list[str]) -> list[str]:
    if not (heads and tails):
        raise ValueError("its reasoning needs both an opener and a closer")
    return [head + body + tail for head in heads for tail in tails]
