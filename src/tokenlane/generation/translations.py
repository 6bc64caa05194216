"""The JSON of other protocols' messages and tools, as a chat's.

A client sends its whole history with each turn. So what was translated before is found by its
bytes, and the result is then found by the renderer's message cache in the same way.
"""

from collections.abc import Callable, Iterable
from itertools import repeat
from typing import TypeVar

from tokenlane.chat.cache import Cache
from tokenlane.errors import InvalidInput

T = TypeVar("T")


class Translations:
    """A translation is a function of the bytes alone. Its result is shared, and never changes.

    The result tells its size by `__sizeof__`, and a `ValueError` is the client's fault.
    """

    def __init__(self, cache: Cache | None, salt: str | None) -> None:
        self._cache = cache or Cache(0)
        self._salt = salt

    def one(self, translate: Callable[[bytes], T], json: bytes, param: str) -> T:
        key = (translate, self._salt, json)
        result: T | None = self._cache.get(key)
        if result is None:
            try:
                result = translate(json)
            except (ValueError, RecursionError) as error:
                raise InvalidInput(f"{param} is not valid: {error!s:.300}", param=param) from None
            self._cache.put(key, result)
        return result

    def each(self, translate: Callable[[bytes], T], items: Iterable[bytes], param: str) -> list[T]:
        items = list(items)
        results = self._cache.get_many(list(zip(repeat(translate), repeat(self._salt), items)))
        for index, result in enumerate(results):
            if result is None:
                results[index] = self.one(translate, items[index], f"{param}[{index}]")
        return results
