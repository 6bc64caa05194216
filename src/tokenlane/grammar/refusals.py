"""llguidance's refusals, as our errors."""

import re
from typing import NamedTuple

from tokenlane.errors import InvalidInput

# How llguidance words a refusal of what it lacks, as against a grammar that is malformed.
_LACKS = re.compile(
    r"(?i)unimplemented|supported|unknown (format|common)|too |limit|exceed|fuel|not disjoint"
)
# It goes on to advise its own options, which no caller of ours can set.
_ADVICE = re.compile(r"\.? *(Enable|Set|Use|Consider) .*(coerce_one_of|lenient).*")


class Unsupported(InvalidInput):
    """A grammar that may be sound, and that is beyond llguidance or our limits."""


class Subject(NamedTuple):
    """How errors name a grammar, and the field that it came in."""

    name: str
    param: str

    @classmethod
    def of_kind(cls, kind: str) -> "Subject":
        return cls(f"This {kind}", kind)

    def refusal(self, cause: str) -> InvalidInput:
        error = Unsupported if is_lack(cause) else InvalidInput
        return error(f"{self.name} cannot be used: {in_brief(cause)}. Change it.", param=self.param)


def is_lack(cause: str) -> bool:
    return _LACKS.search(cause) is not None


def in_brief(cause: str) -> str:
    return _ADVICE.sub("", " ".join(cause.split()))[:300].rstrip(".")
