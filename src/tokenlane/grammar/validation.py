"""Whether a finished value fits the whole of a JSON schema, by the jsonschema-rs library."""

import json
from copy import deepcopy
from typing import Any

from tokenlane.grammar.enforceable import simplify
from tokenlane.grammar.refusals import Subject, Unsupported, in_brief
from tokenlane.schemas import Schema, resolved, subschemas

# References that each name the next one twice make a small schema take years to check.
_MOST_STEPS = 2**18


class Validator:
    """It never changes, so replies share one. A reference to another document is never fetched."""

    def __init__(self, schema: Schema, subject: Subject) -> None:
        import jsonschema_rs as library

        schema = deepcopy(schema)
        simplify(schema)
        try:
            is_small = _steps(schema, schema, {}) <= _MOST_STEPS
        except RecursionError:
            is_small = False
        if not is_small:
            raise _unchecked(subject, "it refers too much")
        if not any("$ref" in inner for inner in subschemas(schema)):
            schema.pop("$id", None)  # Only a reference reads it, and many are not valid.
        # A schema that names no draft is read by the newest in which it is valid.
        drafts = [library.validator_for, library.Draft7Validator, library.Draft4Validator]
        faults = []
        for draft in drafts:
            try:
                self._validator: Any = draft(schema, validate_formats=True, offline=True)
                return
            except ValueError as error:
                faults.append(str(error).partition("\n")[0])
        raise _unchecked(subject, in_brief(faults[0]))

    def misfit(self, text: str) -> str | None:
        """Where and why some JSON text does not fit, if it does not."""
        try:
            value = json.loads(text, parse_constant=_refuse)
            is_valid = self._validator.is_valid(value)
        except (ValueError, RecursionError) as fault:
            return f"it is not JSON ({fault!s:.200})."
        if is_valid:
            return None
        error = next(self._validator.iter_errors(value))
        place = "".join(f"/{step}" for step in error.instance_path)
        return f"at #{place:.200}, {error.message:.300}."


def _unchecked(subject: Subject, cause: str) -> Unsupported:
    return Unsupported(
        f"{subject.name} cannot be checked: {cause}. Change it.", param=subject.param
    )


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _steps(value: Any, root: Schema, known: dict[int, int]) -> int:
    """How many objects there are once each reference is written out. A circle counts once."""
    if isinstance(value, list):
        return sum(_steps(item, root, known) for item in value)
    if not isinstance(value, dict):
        return 0
    if id(value) not in known:
        known[id(value)] = 1
        inside = [item for key, item in value.items() if key not in ("$defs", "definitions")]
        if "$ref" in value:
            inside.append(resolved(value, root))
        known[id(value)] = 1 + _steps(inside, root, known)
    return known[id(value)]
