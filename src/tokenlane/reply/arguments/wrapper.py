"""Arguments that a model has wrapped in one key of its own, as `{"input": {...}}`."""

import json
import re
from collections.abc import Collection

import msgspec

KEYS = ("arguments", "input", "parameters")
# The first key must be whole within this many characters.
_PATIENCE = 64
_FIRST_KEY = re.compile(r'\s*(?:\{\s*(?:"(\w*)("?))?)?')
_COLON = re.compile(r"\s*:\s*")
_decode = json.JSONDecoder().raw_decode


class Wrapper(msgspec.Struct):
    """Keeps the JSON of a call's arguments for as long as they may be wrapped."""

    kept: list[str] = []
    # Whether the first key is a wrapper's. Only the call's end then tells if it is the only key.
    is_likely: bool = False

    def keeps(self, text: str, declared: Collection[str]) -> bool:
        """Take more JSON. Once this gives False, the arguments are not wrapped."""
        self.kept.append(text)
        if self.is_likely:
            return True
        start = self.flush()
        found = _FIRST_KEY.match(start, 0, _PATIENCE)
        assert found
        key = found[1] or ""
        if found[2]:
            self.is_likely = key in KEYS and key not in declared
            return self.is_likely
        return found.end() == len(start) and any(each.startswith(key) for each in KEYS)

    def flush(self) -> str:
        return "".join(self.kept)

    def unwrap(self, declared: Collection[str]) -> str:
        """What the only key holds, if that is declared arguments, or else all as it was."""
        text = self.flush()
        key = _FIRST_KEY.match(text)
        colon = key and self.is_likely and _COLON.match(text, key.end())
        if not colon:
            return text
        try:
            value, end = _decode(text, colon.end())
            inner = value if isinstance(value, str) else text[colon.end() : end]
            arguments = json.loads(inner)
        except (ValueError, RecursionError):
            return text
        is_only_key = text[end:].strip() == "}"
        fits = isinstance(arguments, dict) and all(name in declared for name in arguments)
        return inner if is_only_key and fits else text
