"""What the work counts for the server's metrics."""

from bisect import bisect_left
from dataclasses import dataclass, field

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 60.0)
_TOKENS = tuple(4**power for power in range(2, 11))


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        # The last count is of values above every bound.
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times


@dataclass
class Counts:
    """Plain numbers that the work adds to, and that metrics read."""

    generated_tokens: int = 0
    engine_failures: int = 0
    prompt_tokens: Histogram = field(default_factory=lambda: Histogram(_TOKENS))
    seconds_to_first_token: Histogram = field(default_factory=lambda: Histogram(_SECONDS))
    seconds_between_tokens: Histogram = field(default_factory=lambda: Histogram(_SECONDS))
