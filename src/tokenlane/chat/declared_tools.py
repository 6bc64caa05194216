"""The variables for a template that expects its tokenizer's code to have written the tools.

Kimi's templates from K2.5 on do. That code sorts the tools' keys, and adds their TypeScript text.
"""

from typing import Any

import msgspec

from tokenlane.chat.cache import SaltedCache
from tokenlane.chat.encoding.guard import Guard
from tokenlane.chat.templates.typescript import as_typescript
from tokenlane.tools import Tool

TYPESCRIPT_VARIABLE = "tools_ts_str"
# Python's objects take about this many times the bytes of their MessagePack.
_BYTES_A_PACKED_BYTE = 12
_pack = msgspec.msgpack.Encoder().encode


class _Declared(msgspec.Struct, frozen=True):
    """It is shared through the cache, so nothing may change it."""

    variables: dict[str, Any]
    needs_no_tag: bool
    size: int

    def __sizeof__(self) -> int:
        return self.size


def declared_tools(
    tools: list[Tool], guard: Guard, trusted: bool, cache: SaltedCache, kind: str
) -> dict[str, Any]:
    """`tools` and their text, with the guard's tags. `kind` stands for the guard in the cache."""
    try:
        key = _pack(tools)
    except (TypeError, OverflowError, UnicodeEncodeError):
        declared = _declare(tools, guard, 0)
    else:
        size = _BYTES_A_PACKED_BYTE * len(key)
        declared = cache.one(f"{kind}declared", key, lambda: _declare(tools, guard, size))
    if trusted or declared.needs_no_tag:
        return declared.variables
    # The whole text is guarded, since a marker may be spelled across two of a schema's strings.
    return {name: guard.value(value) for name, value in declared.variables.items()}


def _declare(tools: list[Tool], guard: Guard, size: int) -> _Declared:
    ordered = _with_sorted_keys(tools)
    text = as_typescript(ordered)
    variables = {"tools": ordered, TYPESCRIPT_VARIABLE: text}
    return _Declared(variables, guard.needs_no_tag(variables), size + text.__sizeof__())


def _with_sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_sorted_keys(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [_with_sorted_keys(item) for item in value]
    return value
