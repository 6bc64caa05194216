"""One argument that is written as bare text, whose type only the tool's schema knows."""

import json
from json.encoder import encode_basestring
from typing import Annotated, NoReturn

import msgspec

from tokenlane.reply.arguments.loose import Loose, escape
from tokenlane.tools import type_name

# A value that may not be a string is kept until it ends or passes this length. So a short one
# that fails to parse can still become a string, and a long one still streams.
PATIENCE = 256
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class Value(msgspec.Struct, tag=True):
    types: Annotated[list[str], msgspec.Meta(max_length=8)]
    kept: list[str] = []
    size: int = 0
    is_string: bool = False
    loose: Loose | None = None

    def __post_init__(self) -> None:
        is_quoted = "".join(self.kept).lstrip().startswith('"')
        if not (self.may_be_text() or is_quoted) and sum(map(len, self.kept)) > PATIENCE:
            raise ValueError("a saved value keeps more than a stream would")

    def open(self) -> str:
        self.is_string = self.types == ["string"]
        return '"' if self.is_string else ""

    def write(self, text: str) -> str:
        if self.is_string:
            return escape(text)
        if self.loose:
            written, rest = self.loose.read(text)
            return written + (rest or "")
        self.kept.append(text)
        self.size += len(text)
        return self._commit() if self.size - len(text) <= PATIENCE < self.size else ""

    def close(self) -> str:
        if self.is_string:
            return '"'
        if self.loose:
            return self.loose.flush()
        text = "".join(self.kept)
        return next(filter(self._fits, self._readings(text.strip())), encode_basestring(text))

    def flush(self) -> str:
        return self.loose.flush() if self.loose else "".join(self.kept)

    def may_be_text(self) -> bool:
        return not self.types or "string" in self.types

    def is_whole(self) -> bool:
        """Whether it cannot be text, and is complete as something else."""
        if self.is_string or self.may_be_text():
            return False
        if self.loose:
            return self.loose.closed
        return any(map(self._fits, self._readings("".join(self.kept).strip())))

    def _commit(self) -> str:
        text = "".join(self.kept)
        if not self.may_be_text() and text.lstrip().startswith('"'):
            return ""  # It is a string in JSON's own quotes, which only its end can show.
        if not text.lstrip().startswith(("[", "{") if self.may_be_text() else ("[", "{", "(")):
            self.kept, self.is_string = [], True
            return '"' + escape(text)
        if self.may_be_text():
            return ""  # Only its end will tell JSON from text that looks like it.
        self.kept, self.loose = [], Loose()
        return self.write(text)

    def _readings(self, text: str) -> list[str]:
        # Some templates write Python's repr, and their models do the same.
        readings = [_PYTHON_CONSTANTS.get(text, text)]
        if not self.may_be_text():
            written, rest = Loose().read(f"[{text}]")
            if rest == "" and (not written.startswith('["') or text.startswith("'")):
                readings.append(written[1:-1])
        return readings

    def _fits(self, reading: str) -> bool:
        try:
            found = type_name(json.loads(reading, parse_constant=_refuse))
        except (ValueError, RecursionError):
            return False
        if not self.may_be_text():
            return True
        return found != "string" and (not self.types or found in self.types)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
