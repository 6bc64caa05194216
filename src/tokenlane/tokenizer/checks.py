"""Checks of a caller's texts and ids."""

import operator
from collections.abc import Iterable
from typing import Any

from tokenlane.errors import InvalidInput

# Unicode's White_Space, which the backends strip. Plain `str.strip` would also strip U+001C to
# U+001F.
WHITESPACE = (
    "\t\n\v\f\r \x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u2028\u2029\u202f\u205f\u3000"
)


def check_text(text: object, param: str) -> None:
    if not isinstance(text, str):
        raise InvalidInput(f"{param} must be a string, not {type(text).__name__}.", param=param)
    if text.isascii():
        return
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(
            f"{param} has half of a surrogate pair (U+{ord(text[error.start]):04X}) at position "
            f"{error.start}. Send whole characters: the text was probably cut inside an emoji.",
            param=param,
        ) from None


def check_list(items: object, param: str, of: str) -> list[Any]:
    """Any ordered iterable as a list. Arrays and tensors give Python numbers."""
    if type(items) is list:
        return items
    if hasattr(items, "tolist"):
        items = items.tolist()
    if isinstance(items, str | bytes | dict | set) or not isinstance(items, Iterable):
        raise InvalidInput(
            f"{param} must be a list of {of}, not {type(items).__name__}.", param=param
        )
    return list(items)


def check_texts(texts: object, param: str) -> list[str]:
    items = check_list(texts, param, "strings")
    for index, text in enumerate(items):
        check_text(text, f"{param}[{index}]")
    return items


def check_ids(ids: object, limit: int, param: str) -> list[int]:
    """Ids as a list of ints below `limit`."""
    items = check_list(ids, param, "token ids")
    # The usual list of plain ints is checked without a loop in Python.
    if not items or (set(map(type, items)) == {int} and min(items) >= 0 and max(items) < limit):
        return items
    return [check_id(item, limit, param, index) for index, item in enumerate(items)]


def check_id(value: Any, limit: int, param: str, index: int | None = None) -> int:
    try:
        token_id = -1 if isinstance(value, bool) else operator.index(value)
    except TypeError:
        token_id = -1
    if 0 <= token_id < limit:
        return token_id
    name = param if index is None else f"{param}[{index}]"
    shown = "a huge number" if token_id.bit_length() > 128 else f"{value!r:.40}"
    raise InvalidInput(
        f"{name} is {shown}, but a token id is an integer from 0 to {limit - 1}.", param=param
    )


def check_count(value: object, param: str, least: int = 0) -> None:
    if type(value) is not int or value < least:
        raise InvalidInput(
            f"{param} must be an integer of at least {least}, not {value!r:.40}.", param=param
        )
