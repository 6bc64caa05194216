"""A schema's pattern is JavaScript's. This respells one so that Rust reads the same in it."""

import re

_ESCAPE = r"\\(?:[pPu]\{[^}]*}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[A-Za-z]|.)"
_PATTERN_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^]\\])*]|\{{\d+(?:,\d*)?}}|.", re.DOTALL)
_CLASS_ITEM = re.compile(f"{_ESCAPE}|.", re.DOTALL)
_SET = re.compile(r"\\(?:[dDwWsS]|[pP]\{.*)")
_SYNTAX = "^$\\.*+?()[]{}|/"


def portable(pattern: str) -> str:
    return _PATTERN_TOKEN.sub(lambda found: _portable_token(found[0]), pattern)


def _portable_token(token: str) -> str:
    if token in ("[]", "[^]"):
        return r"[^\s\S]" if token == "[]" else r"[\s\S]"
    if len(token) > 1 and token.startswith("["):
        opener = "[^" if token.startswith("[^") else "["
        return f"{opener}{_portable_class(token[len(opener) : -1])}]"
    if token in ("{", "}", "]"):  # No quantifier or class holds it, so it stands for itself.
        return f"\\{token}"
    return _portable_escape(token) if token.startswith("\\") else token


def _portable_class(inside: str) -> str:
    """In Rust, `[` opens an inner class, and `&&`, `--` and `~~` are operators."""
    items = _CLASS_ITEM.findall(inside)
    spelled = []
    # Whether the last item is one character that no range has taken.
    may_begin_range = False
    is_range_end = False
    for item, following in zip(items, [*items[1:], ""], strict=True):
        if item == "-" and may_begin_range and following and not _SET.fullmatch(following):
            spelled.append("-")
            may_begin_range = False
            is_range_end = True
            continue
        if item == r"\b":
            spelled.append(r"\x08")
        elif item in ("[", "&", "~", "-"):
            is_plain = item == "-" and not (spelled and following) and spelled[-1:] != ["-"]
            spelled.append(item if is_plain and following != "-" else f"\\x{ord(item):02x}")
        else:
            spelled.append(_portable_escape(item) if item.startswith("\\") else item)
        may_begin_range = not (is_range_end or _SET.fullmatch(item))
        is_range_end = False
    return "".join(spelled)


def _portable_escape(escape: str) -> str:
    """JavaScript lets any sign be escaped, and other readers only those with a meaning."""
    if len(escape) == 3 and escape[1] == "c":
        return f"\\x{ord(escape[2]) % 32:02x}"
    if escape == r"\0":
        return r"\x00"
    if len(escape) != 2 or escape[1].isalnum() or escape[1] in _SYNTAX:
        return escape
    return r"\x2d" if escape[1] == "-" else escape[1].replace("&", r"\x26").replace("~", r"\x7e")
