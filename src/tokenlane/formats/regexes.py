"""The regular expressions of a `response_template`, rewritten in the notation of formats."""

import re

from tokenlane.formats.format import MAX_PATTERNS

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
