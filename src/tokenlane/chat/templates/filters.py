"""Jinja's filters under a `Budget`, and the `tojson` that chat templates expect."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from jinja2 import pass_context
from jinja2.filters import FILTERS

from tokenlane.chat.templates.budget import FREE_CHARS, Overrun

_Filter = Callable[..., Any]
# These need no charge: they build nothing, or nothing larger than what they are given.
_FREE = {"length", "count", "default", "d", "first", "last", "items", "int", "float", "abs", "trim"}
# These are lazy, and call a test or filter on each item.
_LOOPS = {"map", "select", "reject", "selectattr", "rejectattr", "unique"}
_INDENTS = (None, "\t", *range(17), *(" " * width for width in range(17)))
_pack = msgspec.msgpack.Encoder().encode


def bounded_filters() -> dict[str, _Filter]:
    filters: dict[str, _Filter] = {
        name: function if name in _FREE else _bounded(name, function)
        for name, function in FILTERS.items()
    }
    return filters | {"tojson": _tojson}


def _bounded(name: str, function: _Filter) -> _Filter:
    # Jinja passes some filters its context, its evaluation context or its environment first.
    wants = getattr(getattr(function, "jinja_pass_arg", None), "name", None)

    @pass_context
    def bounded(context: Any, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = context.budget
        budget.tick()
        if name in _LOOPS:
            subject = subject and budget.each(subject)
        else:
            if isinstance(subject, Iterator):
                subject = [budget.made(item) for item in subject]
            if args or kwargs:
                budget.before_growth(name, subject, [*args, *kwargs.values()])
        if wants is None:
            return budget.made(function(subject, *args, **kwargs))
        passed = {"context": context, "eval_context": context.eval_ctx}
        first = passed.get(wants, context.environment)
        return budget.made(function(first, subject, *args, **kwargs))

    return bounded


@pass_context
def _tojson(
    context: Any,
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> Any:
    """Unlike Jinja's own, it keeps key order and escapes neither HTML nor non-ASCII text."""
    # `map` gives an iterator. The test for one is slow, and most values are dicts.
    if type(value) is not dict and isinstance(value, Iterator):
        value = [context.budget.made(item) for item in value]
    options = (ensure_ascii, indent, separators, sort_keys)
    if (indent or separators) and (len(repr(options)) > 80 or indent not in _INDENTS):
        raise Overrun.because("it gives tojson a huge indent or separator")
    # Tools and calls come again with every turn, so their JSON is cached. The key is MessagePack,
    # which is ten times faster to write than this JSON.
    try:
        key = _pack((value, options, context.salt)) if context.cache else None
    except (TypeError, OverflowError, UnicodeEncodeError):
        key = None
    if key is None or (text := context.cache.get(key)) is None:
        text = json.dumps(
            value,
            ensure_ascii=ensure_ascii,
            indent=indent,
            separators=separators,
            sort_keys=sort_keys,
        )
        if key is not None:
            context.cache.put(key, text)
    return text if len(text) < FREE_CHARS else context.budget.made(text)
