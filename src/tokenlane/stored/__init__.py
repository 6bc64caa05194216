"""All that opens what a release stored: pickles, and the `stream_state` of the derender routes.

A pickle names only `restore`, so that function keeps its name and its place for good. Each public
class has `__reduce__ = stored.reduce`. This file imports nothing until it is used, which lets any
layer name it.
"""

from typing import Any


def reduce(value: object) -> tuple[Any, ...]:
    """A value as a call of `restore`, with its kind, a version and plain data."""
    from tokenlane.stored import pickles

    kind, data = pickles.write(value)
    return restore, (kind, pickles.VERSION, data)


def restore(kind: str, version: int, data: Any) -> Any:
    from tokenlane.stored import pickles

    return pickles.read(kind, version, data)
