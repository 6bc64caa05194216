"""A cheaper `loop` variable for the usual case, a loop over a list."""

from collections.abc import Iterator
from time import monotonic
from typing import Any

from jinja2.runtime import LoopContext, Undefined

from tokenlane.chat.templates.budget import Budget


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
