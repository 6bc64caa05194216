"""The reasoning efforts that a template takes."""

from collections.abc import Callable
from typing import Any

from tokenlane.once import Once

# These go from the least effort to the most.
_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# Some templates have another word for "none".
_OFF = ("none", "no_think", "off")


class Efforts:
    def __init__(self, takes: Callable[[dict[str, Any]], bool]) -> None:
        """`takes` says whether the template writes a chat with these variables."""
        self._takes = takes
        self._words = Once(self._probe)

    def variables(self, effort: str) -> dict[str, Any]:
        """For the nearest level that the template takes. On a tie that is the higher one."""
        word = self._words().get(effort, effort)
        # A template that has no level for "none" may still have a switch for it.
        thinks = effort != "none" and word not in _OFF
        variables = {"reasoning_effort": word, "enable_thinking": thinks}
        # This is the name of Kimi's switch.
        return variables if thinks else variables | {"thinking": False}

    def _probe(self) -> dict[str, str]:
        """The word to give the template for each level."""
        taken: dict[int, str] = {}
        for rank, level in enumerate(_LEVELS):
            for word in _OFF if level == "none" else (level,):
                if self._takes({"reasoning_effort": word, "enable_thinking": level != "none"}):
                    taken[rank] = word
                    break
        # A template may take "none" only because it looks at no effort when it does not think.
        if not any(taken):
            return {}
        return {level: taken[_nearest(rank, taken)] for rank, level in enumerate(_LEVELS)}


def _nearest(rank: int, taken: dict[int, str]) -> int:
    return min(taken, key=lambda other: (abs(other - rank), -other))
