"""transformers' `response_template`, as a `ReplyFormat`."""

import re
from collections.abc import Mapping
from typing import Any

from tokenlane.errors import InvalidInput
from tokenlane.reply.formats.format import MAX_PATTERNS, ReplyFormat
from tokenlane.reply.formats.patterns import SLOT

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PLACEHOLDER = re.compile(r"\{(?:content\.)?(\w+)\}")

Spec = Mapping[str, Any]
_ATOM = re.compile(
    r"""(?: (?P<group>\( (?:\?P?<(?P<slot>\w+)> | \?:)? (?!\?))
          | (?P<set>\[\^?\]?(?:\\.|[^]\\])*\] | \\[wdSWD] | \.)
          | (?P<space>\\s)
          | (?P<edge>[$^] | \\[AZb])
          | (?P<char>\\[^a-zA-Z0-9] | \\[nrt] | [^\\()|*+?]) )""",
    re.VERBOSE,
)
_REPEAT = re.compile(r"(?:[*+?]|\{\d*,?\d+,?\})[?+]?|")
_ESCAPES = {"\\n": "\n", "\\r": "\r", "\\t": "\t"}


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


def spellings(regex: str, slots: dict[str, str]) -> list[str]:
    """One pattern for each alternative. `slots` says what stands for a named group.

    Raises ValueError for what the notation cannot say, such as a lookahead.
    """
    found, end = _alternatives(regex, 0, slots)
    if end < len(regex):
        raise ValueError(f"cannot stream {regex[end:]!r:.40} in a pattern")
    return list(dict.fromkeys(re.sub(r"(?<=\})(\{skip\})+", "{skip}", text) for text in found))


def _alternatives(regex: str, at: int, slots: dict[str, str]) -> tuple[list[str], int]:
    found = [""]
    while atom := _ATOM.match(regex, at):
        choices, at = _atom(atom, slots)
        repeat = _REPEAT.match(regex, at)
        assert repeat
        choices, at = _repeated(choices, repeat[0]), repeat.end()
        found = [start + choice for start in found for choice in choices]
        if len(found) > MAX_PATTERNS:
            raise ValueError(f"{regex!r:.60} has more than {MAX_PATTERNS} alternatives")
    if regex.startswith("|", at):
        others, at = _alternatives(regex, at + 1, slots)
        found += others
    return found, at


def _atom(atom: re.Match[str], slots: dict[str, str]) -> tuple[list[str], int]:
    if atom["group"]:
        inner, at = _alternatives(atom.string, atom.end(), slots)
        if not atom.string.startswith(")", at):
            raise ValueError(f"cannot stream {atom.string[at:]!r:.40} in a pattern")
        return [slots[atom["slot"]]] if atom["slot"] in slots else inner, at + 1
    if char := atom["char"]:
        return [_ESCAPES.get(char, char[-1])], atom.end()
    return ["{skip}" if atom["set"] else " " if atom["space"] else ""], atom.end()


def _repeated(choices: list[str], repeat: str) -> list[str]:
    if not repeat:
        return choices
    if all(choice.isspace() for choice in choices):
        return choices if repeat[0] == "?" else [" "]
    if repeat[0] == "?" and choices != ["{skip}"]:
        return [*choices, ""]
    if any(slot in choice for choice in choices for slot in ("{name}", "{key}", "{value}")):
        raise ValueError("cannot stream a repeated named group")
    return ["{skip}"]
