"""A JSON schema, brought to a form that llguidance takes.

llguidance itself is asked which keywords it lacks, one at a time, so no list of them can go stale.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from tokenlane.errors import InvalidInput
from tokenlane.grammar.javascript_patterns import portable
from tokenlane.grammar.refusals import Subject, Unsupported, in_brief, is_lack
from tokenlane.schemas import NESTED, Schema, located, resolved, subschemas

# Up to this size, llguidance's own limits bound its stack and its time.
SAFE_CHARS = 2048
# A schema is searched for faults only until this many different keywords have been tried.
_MAX_TRIALS = 2000
NOTES = ("title", "description", "examples")
# These hold other schemas or plain values, and mean nothing by themselves.
_NOT_TRIED = {
    *("properties", "$defs", "definitions", "$ref", "$id", "default", "enum", "const", "required"),
    *NOTES,
    *NESTED,
} - {"propertyNames"}
_NEVER: Schema = {"not": {}}
# Other patterns that Rust refuses, such as a lookahead, may be sound in JavaScript.
_BROKEN_PATTERN = re.compile("error: (unclosed|unopened|repetition operator missing)")


class Fault(NamedTuple):
    """A keyword that llguidance refuses, in the part of a schema that a JSON pointer names."""

    pointer: str
    part: Schema
    keyword: str
    cause: str

    @property
    def is_lack(self) -> bool:
        """Whether the keyword may be sound, and only cannot be enforced."""
        if self.keyword == "pattern" and isinstance(self.part["pattern"], str):
            return not _BROKEN_PATTERN.search(self.cause)
        return is_lack(self.cause)

    def error(self, subject: Subject) -> InvalidInput:
        start = f"{subject.name} cannot be used at {self.pointer:.200}: {self.keyword:.60}"
        cause = in_brief(self.cause)
        if not self.is_lack:
            return InvalidInput(f"{start} is malformed ({cause}). Change it.", param=subject.param)
        return Unsupported(
            f"{start} cannot be enforced ({cause}). Change it, or turn strict off.",
            param=subject.param,
        )


def simplify(schema: Schema) -> None:
    """Remove what constrains nothing, such as a format that is not known. Respell patterns."""
    for part in reversed(list(subschemas(schema))):
        if isinstance(name := part.get("format"), str) and _refusal_of({"format": name[:64]}):
            del part["format"]
        if isinstance(part.get("pattern"), str):
            part["pattern"] = portable(part["pattern"])
        if isinstance(by_pattern := part.get("patternProperties"), dict):
            part["patternProperties"] = {portable(key): by_pattern[key] for key in by_pattern}
        if part.get("uniqueItems") is False:
            del part["uniqueItems"]
        if "propertyNames" in part and _takes_any_name(part["propertyNames"]):
            del part["propertyNames"]
        # zod writes "never" and "undefined" so.
        if isinstance(choices := part.get("anyOf"), list):
            part["anyOf"] = [choice for choice in choices if choice != _NEVER] or choices
        if isinstance(properties := part.get("properties"), dict):
            properties.update({name: False for name in properties if properties[name] == _NEVER})


def relax(schema: Schema) -> None:
    """Remove what cannot be enforced, so that the schema takes all that it took, and more."""
    for fault in list(_faults(schema)):
        if not fault.is_lack:
            continue
        removed = fault.part.pop(fault.keyword)
        if fault.keyword == "propertyNames":
            _list_names(fault.part, resolved(removed, schema))
        elif fault.keyword == "patternProperties":
            fault.part.pop("additionalProperties", None)  # It would now meet their keys too.
    for part in subschemas(schema):
        if "oneOf" in part:
            _as_any_of(part)


def first_fault(schema: Schema, compiles: Callable[[Schema], bool]) -> Fault | None:
    """Why a schema does not compile, if one keyword is the cause."""
    return next(_faults(schema), None) or _overlap(schema, compiles)


def _faults(schema: Schema) -> Iterator[Fault]:
    tried: set[str] = set()
    for pointer, part in located(schema):
        if str(part.get("$ref")).startswith("#/") and resolved(part, schema) is None:
            yield Fault(pointer, part, "$ref", "nothing stands there")
        for keyword in part:
            if keyword in _NOT_TRIED or keyword.startswith("x-"):
                continue
            alone = _alone(part, keyword)
            tried.add(repr(alone))
            if len(tried) > _MAX_TRIALS:
                return
            if cause := _refusal_of(alone):
                yield Fault(pointer, part, keyword, cause)


def _alone(part: Schema, keyword: str) -> Schema:
    """A schema of one keyword, with just what decides whether that can be enforced."""
    value = part[keyword]
    if keyword == "patternProperties" and isinstance(value, dict):
        return {keyword: dict.fromkeys(value, True)}
    if keyword in ("minProperties", "maxProperties"):
        listed, required = part.get("properties"), part.get("required")
        required = required if isinstance(required, list) else []
        if isinstance(listed, dict) and any(name not in required for name in listed):
            return {keyword: value, "properties": {"a": True, "b": True}}
    if keyword != "type" and isinstance(value, dict | list):
        return {keyword: type(value)()}  # What it holds may be large, and may have references.
    return {keyword: value}


def _refusal_of(schema: Schema) -> str:
    text = json.dumps(schema)
    return _validate(text) if len(text) <= SAFE_CHARS else ""


@lru_cache(1024)
def _validate(schema_json: str) -> str:
    from llguidance import LLMatcher

    return LLMatcher.validate_grammar(f'{{"grammars": [{{"json_schema": {schema_json}}}]}}')


def _overlap(schema: Schema, compiles: Callable[[Schema], bool]) -> Fault | None:
    """The first `oneOf` whose branches llguidance cannot tell apart. Halving finds it quickly."""

    def fails_with_first(count: int) -> bool:
        copy = json.loads(json.dumps(schema))
        for part in [part for part in subschemas(copy) if "oneOf" in part][count:]:
            _as_any_of(part)
        return not compiles(copy)

    unions = [(pointer, part) for pointer, part in located(schema) if "oneOf" in part]
    count = bisect_left(range(len(unions)), True, key=fails_with_first)
    if count == 0:
        return None
    return Fault(*unions[count - 1], "oneOf", "branches that may overlap are not supported")


def _as_any_of(part: Schema) -> None:
    choices = part.pop("oneOf")
    if "anyOf" not in part:
        part["anyOf"] = choices
    elif isinstance(part.setdefault("allOf", []), list):
        part["allOf"].append({"anyOf": choices})


def _takes_any_name(names: Any) -> bool:
    if not isinstance(names, dict):
        return names is True
    return {key: names[key] for key in names if key not in NOTES} in ({}, {"type": "string"})


def _list_names(part: Schema, names: Any) -> None:
    """A map whose keys come from an enum is much like an object with those properties."""
    keys = names.get("enum") if isinstance(names, dict) else None
    if not isinstance(keys, list) or part.keys() & {"properties", "patternProperties"}:
        return
    properties = dict.fromkeys(map(str, keys), part.get("additionalProperties", {}))
    if all(isinstance(key, str) for key in keys) and len(json.dumps(properties)) <= SAFE_CHARS:
        part.update(properties=properties, additionalProperties=False)
