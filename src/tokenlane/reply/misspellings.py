"""The ways in which a model gets a pattern slightly wrong, as further patterns.

They are worked out from a format's own patterns, so every format has them.
"""

import re

from tokenlane.reply.formats.patterns import SLOT, words

# Whitespace parts two markers, except inside a tag.
_MARKER = re.compile(r"(?:<[^<>]*>|\S)+")
_NAMESPACE = re.compile(r"(\w+)[.:]\{name\}(?:[.:]\{id\})?")
_TOKEN = re.compile(r"<\|\w+\|>")
_PREFIXED_TAG = re.compile(r"(</?)(\S+) (.+)")


def markers(pattern: str) -> list[str]:
    return _MARKER.findall(pattern)


def leading_newlines(pattern: str) -> str:
    return pattern[: len(pattern) - len(pattern.lstrip("\n"))]


def without_first_marker(start: str) -> list[str]:
    """A call's start without its outer opener, if a tag of its own is left to begin it."""
    rest = start.partition(markers(start)[0])[2].lstrip()
    if not (rest.startswith("<") and "{name}" in rest):
        return []
    return [leading_newlines(start) + rest]


def without_last_marker(head: str) -> list[str]:
    """A call's head without the marker that parts its name from its arguments."""
    after_name = words(head.partition("{name}")[2])
    return [head.rpartition(after_name[-1])[0].rstrip()] if after_name else []


def with_last_marker_twice(head: str) -> list[str]:
    after_name = words(head.partition("{name}")[2])
    return [f"{head.rstrip()} {after_name[-1]}"] if after_name else []


def namespace(head: str) -> str:
    """The word before a name, as `functions` in `functions.{name}:{id}`."""
    found = _NAMESPACE.search(head)
    return found[1] if found else ""


def with_whole_header_as_name(head: str) -> str:
    """A call's head in which the name's slot also takes the namespace and the id."""
    return _NAMESPACE.sub(" {name}", head)


def of_pair_head(head: str) -> list[str]:
    """Where two markers follow a key: the first one doubled, and either one left out."""
    before, key, after = head.partition("{key}")
    found = markers(after)
    if len(found) != 2 or not all(marker.startswith("<") for marker in found):
        return []
    first, second = found
    return [f"{before}{key}{rest}" for rest in (first + after, f" {second}", f"{first}\n")]


def from_key_on(head: str) -> list[str]:
    """A pair's head without what stands before its key."""
    rest = head[head.index("{key}") :]
    return [rest] if words(rest) else []


def of_closing_tag(tag: str) -> list[str]:
    """A tag such as `</｜DSML｜ parameter>`, with its prefix left out or doubled.

    Of a tag such as `<|close|>argument<|sep|>`, either token may be all that is left.
    """
    if len(tokens := _TOKEN.findall(tag)) > 1:
        return tokens
    found = _PREFIXED_TAG.fullmatch(tag)
    if not found or SLOT.search(tag):
        return []
    bracket, prefix, rest = found.groups()
    return [bracket + rest, f"{bracket}{prefix}{prefix} {rest}"]
