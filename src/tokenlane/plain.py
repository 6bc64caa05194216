"""A caller's values as plain JSON data, which is all that a template may be given."""

import gc
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from tokenlane.errors import InvalidInput
from tokenlane.tokenizer.checks import check_text

MAX_NESTING = 64


def plain_copy(value: object, param: str) -> Any:
    """A deep copy that shares only strings and numbers, so the caller's value is never changed."""
    try:
        copy = msgspec.to_builtins(value, enc_hook=_as_plain, builtin_types=(bytes,))
        if not is_too_deep(copy):
            return copy
    except RecursionError:
        pass
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{param} must hold only JSON values: {error}.", param=param) from None
    raise too_deep(param)


def too_deep(param: str) -> InvalidInput:
    return InvalidInput(
        f"{param} is nested over {MAX_NESTING} levels deep. Flatten it.", param=param
    )


def is_too_deep(value: object) -> bool:
    """Raises `TypeError` for bytes, which msgspec would write as base64."""
    for depth, level in enumerate(levels(value)):
        if bytes in map(type, level):
            raise TypeError("decode bytes to a string first")
        if depth > MAX_NESTING:
            return True
    return False


def levels(value: object) -> Iterator[list[Any]]:
    """A plain value, then its items, then theirs, without a loop over them in Python."""
    # The garbage collector lists what each container holds, and strings and numbers hold nothing.
    level = [value]
    while level:
        yield level
        level = gc.get_referents(*level)


def check_strings(value: object, param: str) -> None:
    """Raise for the first string that is not valid Unicode, saying where it is."""
    for path, text in _strings(value, param):
        try:
            check_text(text, path)
        except InvalidInput as error:
            raise InvalidInput(str(error), param=param) from None


def _as_plain(value: object) -> object:
    if hasattr(value, "model_dump"):  # The openai client's messages.
        return value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return str.__str__(value)
    raise TypeError(f"a {type(value).__name__} is not one")


def _strings(value: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _strings(key, f"A key of {path}")
            yield from _strings(item, f"{path}.{key!s:.40}")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _strings(item, f"{path}[{index}]")
