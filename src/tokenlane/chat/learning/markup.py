"""Comparing texts a marker at a time, so that no marker is ever cut in half."""

import re

# A tag, or a token such as `<|end|>`, `[INST]` or `[|user|]`.
_MARKER = r"<[^<>\n]{1,80}>|\[/?[A-Z][A-Z_ ]{1,40}\]|\[\|\w+\|\]"
MARKER = re.compile(_MARKER)
# Besides whole markers there are slots, fences, and tags that a key has cut short.
_ATOM = re.compile(rf"{_MARKER}|<[^<>\n]*\Z|\{{\w+\}}|```|\w+|\S")
_THINKS = re.compile(r"think|thought|reason", re.IGNORECASE)
# What tells an opener from its closer.
_SIDES = re.compile(r"begin|start|end|prefix|suffix|open|close|[\W_]", re.IGNORECASE)


def shared_start(text: str, *others: str) -> str:
    """As much of the first text as all the others begin with, whitespace aside."""
    shared = _shared([list(_ATOM.finditer(each)) for each in (text, *others)])
    return text[: shared[-1].end()] if shared else ""


def shared_end(text: str, other: str) -> str:
    shared = _shared([list(_ATOM.finditer(each))[::-1] for each in (text, other)])
    return text[shared[-1].start() :] if shared else ""


def loosened(text: str, is_spaced: bool = True) -> str:
    """As a pattern, in which whitespace is free. With `is_spaced`, so it is between markers."""
    if is_spaced:
        text = re.sub(rf"({_MARKER})(?=[<\[\]])|(?<=\])(?=<)", lambda found: found[0] + " ", text)
    if '":' in text or '{"' in text:
        text = re.sub(r'(?<=")(?=[:,])|(?<=[{:,])(?=")', " ", text)
    return re.sub(r"\s+", " ", text)


def last_marker_at(text: str) -> int:
    """0 for a text that has none."""
    return max((found.start() for found in MARKER.finditer(text)), default=0)


def before_reasoning(text: str) -> str:
    """A text up to the marker or the line that first speaks of reasoning."""
    found = _THINKS.search(text)
    if found is None:
        return text
    for marker in MARKER.finditer(text):
        if marker.start() < found.start() <= marker.end():
            return text[: marker.start()]
    return text[: text.rfind("\n", 0, found.start()) + 1]


def reasoning_pair(text: str) -> tuple[str, str] | None:
    """The first two markers that speak of reasoning, and of which one closes the other."""
    found = list(dict.fromkeys(filter(_THINKS.search, MARKER.findall(text))))
    for at, first in enumerate(found):
        for second in found[at + 1 :]:
            if are_a_pair(first, second):
                return (second, first) if _closes(first) else (first, second)
    return None


def are_a_pair(first: str, second: str) -> bool:
    return first != second and _SIDES.sub("", first) == _SIDES.sub("", second)


def _closes(marker: str) -> bool:
    return bool(re.search(r"/|end|suffix|close", marker, re.IGNORECASE))


def _shared(lists: list[list[re.Match[str]]]) -> list[re.Match[str]]:
    shared = []
    for column in zip(*lists, strict=False):
        if len({found[0] for found in column}) > 1:
            break
        shared.append(column[0])
    return shared
