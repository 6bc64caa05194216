"""How long a data set's records are."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

_PERCENTILES = (50, 90, 95, 99)


@dataclass
class Totals:
    tokens: int = 0
    bad_records: int = 0
    bytes_read: int = 0
    # How many records have each length. It grows with the longest record, not with their number.
    lengths: Counter[int] = field(default_factory=Counter)

    @property
    def records(self) -> int:
        return self.lengths.total()

    def longer_than(self, limit: int) -> int:
        return sum(count for length, count in self.lengths.items() if length > limit)

    def percentile(self, percent: int) -> int | None:
        """The least length that so many percent of the records do not exceed."""
        wanted = math.ceil(self.records * percent / 100)
        seen = 0
        for length in sorted(self.lengths):
            seen += self.lengths[length]
            if seen >= wanted:
                return length
        return None

    def histogram(self) -> list[tuple[range, int]]:
        """Ranges of lengths that double, so that a long tail shows, with the records in each."""
        # All lengths of one number of bits lie between two powers of two.
        by_bits: Counter[int] = Counter()
        for length, count in self.lengths.items():
            by_bits[length.bit_length()] += count
        return [
            (range(2**bits // 2, 2**bits), by_bits[bits])
            for bits in range(min(by_bits, default=1), max(by_bits, default=0) + 1)
        ]

    def to_dict(self, context_length: int | None) -> dict[str, Any]:
        return {
            "records": self.records,
            "count": self.tokens,
            "min": self.percentile(0),
            **{f"p{percent}": self.percentile(percent) for percent in _PERCENTILES},
            "max": self.percentile(100),
            "max_model_len": context_length,
            "too_long": None if context_length is None else self.longer_than(context_length),
            "bad_records": self.bad_records,
        }
