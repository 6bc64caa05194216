"""One regular expression for many literal strings."""

import re
from collections.abc import Iterable
from itertools import groupby

_NOTHING = "(?!)"


def any_of(literals: Iterable[str]) -> str:
    """A pattern for the longest of the literals at a position.

    It is shaped as a trie: Python tries a flat list of alternatives one by one, and some models
    have thousands of added tokens.
    """
    ordered = sorted(set(literals))
    return _trie(ordered, depth=0) if ordered else _NOTHING


def common_start(first: str, second: str) -> str:
    for length, (ours, theirs) in enumerate(zip(first, second, strict=False)):
        if ours != theirs:
            return first[:length]
    return min(first, second, key=len)


def _trie(ordered: list[str], depth: int) -> str:
    if len(ordered) == 1:
        return re.escape(ordered[0])
    if depth == 50:  # Python's regex parser recurses for each group.
        return f"(?:{'|'.join(map(re.escape, reversed(ordered)))})"
    # They are sorted, so all begin with what the first and the last share.
    stem = common_start(ordered[0], ordered[-1])
    tails = [literal[len(stem) :] for literal in ordered]
    branches = [
        _trie(list(group), depth + 1) for first, group in groupby(tails, lambda t: t[:1]) if first
    ]
    # An empty tail means that the stem is itself one of the literals.
    optional = "" if tails[0] else "?"
    return f"{re.escape(stem)}(?:{'|'.join(branches)}){optional}"
