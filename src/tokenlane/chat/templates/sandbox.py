"""The environment that templates run in: transformers' settings, on Jinja's immutable sandbox."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial
from time import monotonic
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import BlockReference, LoopContext, Macro, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokenlane.chat.templates.budget import Budget, bounded_filters
from tokenlane.chat.templates.codegen import BoundedGenerator


class Refusal(TemplateError):
    """A template's own `raise_exception`."""


class _Variables(Namespace):
    """Jinja's `namespace()`, with its names kept as plain attributes for speed."""

    __getattribute__ = object.__getattribute__
    __setitem__ = object.__setattr__

    def __init__(self, values: dict[str, Any]) -> None:
        if "\0_" in "\0".join(["", *values]):
            raise SecurityError("a namespace cannot hold a name that starts with an underscore")
        self.__dict__.update(values)

    def __repr__(self) -> str:
        return "<Namespace>"


class _GenerationTag(Extension):
    """`{% generation %}` encloses assistant text for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = BoundedGenerator
    # Jinja computes constant expressions at compile time unless their operator is listed here.
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            extensions=[_GenerationTag, loopcontrols],
        )
        self.filters = bounded_filters()
        del self.globals["lipsum"]
        self.globals.update(
            dict=_dict, namespace=_namespace, raise_exception=_refuse, strftime_now=_strftime_now
        )

    def invoke(self, budget: Budget, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Every call that a template makes."""
        if function is _namespace:
            return _namespace(*args, **kwargs)
        budget.tick()
        if isinstance(function, Macro | LoopContext):
            return function(*args, **kwargs)
        if isinstance(function, BlockReference) and not (args or kwargs):
            # Jinja would join all that the block writes before the budget saw any of it.
            parts = function._stack[function._depth](function._context)
            return budget.made(budget.output(parts))
        args = tuple(
            [budget.made(item) for item in arg] if isinstance(arg, Iterator) else arg
            for arg in args
        )
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
        if type(method) is BuiltinMethodType and (args or kwargs):
            name = method.__name__
            if name in ("join", "format", "format_map"):
                # The filters of these names take other arguments.
                name = f"str.{name}"
            budget.before_growth(name, method.__self__, [*args, *kwargs.values()])
        return budget.made(function(*args, **kwargs))


class _Absent(dict[str, Undefined]):
    """One `Undefined` for each key that a template finds missing. Making a new one is slow."""

    def __missing__(self, key: str) -> Undefined:
        return self.setdefault(key, Undefined(obj={}, name=key))


def runtime() -> dict[str, Any]:
    """The names that one compiled template uses, beside Jinja's."""
    shared = {"ListLoop": ListLoop, "Variables": _Variables, "start_loop": start_loop}
    return {**shared, "partial": partial, "absent": _Absent()}


def _dict(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    return dict(*args, **kwargs)


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    return _Variables(dict(*args, **kwargs))


def _refuse(message: str) -> NoReturn:
    raise Refusal(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


class ListLoop(LoopContext):
    """Most of Jinja's properties need only `index0` and `length`. The other three are replaced."""

    length = depth0 = 0
    _recurse = None

    def __init__(self, budget: Budget, items: list[Any]) -> None:
        self._budget = budget
        self._items = items
        self.length = len(items)

    def __iter__(self) -> Iterator[tuple[Any, LoopContext]]:  # type: ignore[override]
        budget = self._budget
        for self.index0, item in enumerate(self._items):  # noqa: B020
            if monotonic() > budget.next_look:
                budget.tick()
            yield item, self

    @property
    def last(self) -> bool:
        return self.index == self.length

    @property
    def previtem(self) -> Any:
        if self.first:
            return Undefined("there is no previous item")
        return self._items[self.index0 - 1]

    @property
    def nextitem(self) -> Any:
        return Undefined("there is no next item") if self.last else self._items[self.index]


def start_loop(budget: Budget, items: Any, undefined: Any, *recursion: Any) -> LoopContext:
    if type(items) is list and not recursion:
        return ListLoop(budget, items)
    return LoopContext(budget.each(items), undefined, *recursion)
