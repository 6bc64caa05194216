"""Stop strings in a stream of text.

The match that ends first wins, and the order of the list breaks ties. Text is held back only
while it could still become a stop.
"""

from collections.abc import Iterable

from tokenlane.errors import InvalidInput
from tokenlane.tokenizer.checks import check_list, check_text

MAX_STOPS = 64
MAX_STOP_CHARS = 1024


def check_stops(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else check_list(stop or (), "stop", "strings")
    if len(stops) > MAX_STOPS:
        raise InvalidInput(f"There are {len(stops)} stops; the limit is {MAX_STOPS}.", param="stop")
    for text in stops:
        check_text(text, "stop")
        if not 0 < len(text) <= MAX_STOP_CHARS:
            raise InvalidInput(
                f"A stop must have 1 to {MAX_STOP_CHARS} characters, not {len(text)}.", param="stop"
            )
    return tuple(stops)


class StopMatcher:
    __slots__ = ("_include", "first_chars", "held", "matched", "stops")

    def __init__(self, stops: tuple[str, ...], include: bool) -> None:
        self.stops, self._include = stops, include
        self.first_chars = frozenset(stop[0] for stop in stops)
        # What may begin a stop. If stops are included, it is only remembered: it has been sent.
        self.held = ""
        self.matched: str | None = None

    def push(self, text: str, armed: bool) -> str:
        """The text that is now safe to send. A match counts if it ends in armed text."""
        if not self.held and self.first_chars.isdisjoint(text):
            return text
        old, text = len(self.held), self.held + text
        cut, end = len(text), len(text) + 1
        for stop in self.stops:
            if stop[0] not in text:
                continue
            at = text.find(stop, max(old - len(stop) + 1, 0)) if armed and stop in text else -1
            if at < 0:
                cut = _partial_match(text, stop, cut)
            elif at + len(stop) < end:
                end, self.matched = at + len(stop), stop
        if self.matched:
            self.held = ""
            return text[old:end] if self._include else text[: end - len(self.matched)]
        self.held = text[cut:]
        return text[old:] if self._include else text[:cut]

    def flush(self) -> str:
        held, self.held = self.held, ""
        return "" if self._include else held


def _partial_match(text: str, stop: str, limit: int) -> int:
    """Where the longest end of `text` that begins `stop` starts, if that is before `limit`."""
    # A negative start counts from the end, and is clamped to the beginning.
    at = text.find(stop[0], 1 - len(stop), limit) if len(stop) > 1 else -1
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1, limit)
    return limit if at < 0 else at
