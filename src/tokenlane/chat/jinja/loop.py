"""A cheaper `loop` variable for the usual case, a loop over a list."""

from collections.abc import Iterator
from time import monotonic
from typing import Any

from jinja2.runtime import LoopContext, Undefined

from tokenlane.chat.jinja.budget import Budget

# These are plain attributes of a `ListLoop`, which compiled templates read directly.
LOOP_ATTRIBUTES = frozenset({"index0", "index", "first", "last", "length"})


class ListLoop(LoopContext):
    first = last = False
    index = length = 0

    def __init__(self, budget: Budget, items: list[Any], undefined: type[Undefined]) -> None:
        self._budget, self._items, self._undefined = budget, items, undefined
        self.length, self.depth0, self._recurse = len(items), 0, None

    def __iter__(self) -> Iterator[tuple[Any, LoopContext]]:  # type: ignore[override]
        budget, final = self._budget, self.length - 1
        for at, item in enumerate(self._items):
            if monotonic() > budget.next_look:
                budget.tick()
            self.index0, self.index, self.first, self.last = at, at + 1, at == 0, at == final
            yield item, self

    @property
    def previtem(self) -> Any:
        return (
            self._undefined("there is no previous item")
            if self.first
            else self._items[self.index0 - 1]
        )

    @property
    def nextitem(self) -> Any:
        return self._undefined("there is no next item") if self.last else self._items[self.index]


def start_loop(
    budget: Budget, items: Any, undefined: type[Undefined], *recursion: Any
) -> LoopContext:
    if type(items) is list and not recursion:
        return ListLoop(budget, items, undefined)
    return LoopContext(budget.each(items), undefined, *recursion)
