"""Bounds on one run of a template: the text it writes, the data it builds and its CPU time.

The bounds grow with the input, so a long conversation fits while a small one cannot be blown up.
"""

import gc
import re
from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from operator import length_hint
from time import monotonic, thread_time
from typing import Any

from tokenlane.errors import InvalidInput

BASE_CHARS = 2**20
CHARS_PER_INPUT_CHAR = 16
BASE_SECONDS = 2.0
SECONDS_PER_INPUT_CHAR = 1e-6
MAX_INT_BITS = 4096
# A string this short need not be charged: wherever many pile up, they are charged there.
FREE_CHARS = 2**16
_LOOK_EVERY_SECONDS = 0.02
_SEQUENCES = (str, bytes, list, tuple)
_WIDE_FIELD = re.compile(r"[%{][^%{}\s]*(\d{5}|\*|\{)")


class Overrun(InvalidInput):
    """A template went past a bound."""

    @classmethod
    def because(cls, reason: str) -> "Overrun":
        return cls(f"The chat template was stopped: {reason}.", param="chat_template")


def weigh(value: object, enough: int) -> int:
    """About how long a value is as text. Counting stops at `enough`, as lists can share items."""
    total, stack = 0, [value]
    while stack and total <= enough:
        item = stack.pop()
        if isinstance(item, str | bytes):
            total += len(item) + 1
        elif isinstance(item, list | tuple | dict):
            total += len(item) + 1
            stack += item
            if isinstance(item, dict):
                stack += item.values()
        else:
            total += len(item) if isinstance(item, range) else 4
    return total


class Budget:
    """Compiled templates call these methods in place of Python's own operators."""

    __slots__ = ("_cpu_start", "_input_chars", "_left", "_raised", "_variables", "next_look")

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self._left = BASE_CHARS
        # Most runs end within the base bounds, and never pay for weighing their input.
        self._raised = False
        self._input_chars: int | None = None
        self.next_look = monotonic() + _LOOK_EVERY_SECONDS
        self._cpu_start: float | None = None

    def tick(self) -> None:
        if monotonic() < self.next_look:
            return
        # CPU time, so that waiting for the GIL fails nobody. Reading it is slow, so it starts late.
        self._cpu_start = self._cpu_start or thread_time()
        limit = BASE_SECONDS + SECONDS_PER_INPUT_CHAR * self._input()
        if thread_time() - self._cpu_start > limit:
            raise Overrun.because(f"it ran for over {limit:.1f} seconds")
        self.next_look = monotonic() + _LOOK_EVERY_SECONDS

    def each(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            if monotonic() > self.next_look:
                self.tick()
            yield item

    def require(self, chars: int) -> None:
        """Raise unless there is room to build this much."""
        if chars > self._left and not self._raised:
            # Templates that append to a string for each message copy it each time.
            self._left += self._output_limit() * max(16, len(self._variables["messages"]))
            self._raised = True
        if chars > self._left:
            raise Overrun.because("it builds too much text for its input")

    def made(self, value: Any) -> Any:
        """Charge for a value that the template has built."""
        if type(value) is int:
            return value
        size = len(value) if type(value) is str else weigh(value, self._left)
        if size > self._left:
            self.require(size)
            self.require(size := weigh(value, self._left))
        self._left -= size
        return value

    def multiply(self, left: Any, right: Any) -> Any:
        for sequence, times in ((left, right), (right, left)):
            if isinstance(sequence, _SEQUENCES) and isinstance(times, int):
                self.require(len(sequence) * times)
        if isinstance(left, int) and isinstance(right, int):
            _check_bits(left.bit_length() + right.bit_length())
        return self.made(left * right)

    def power(self, base: Any, exponent: Any) -> Any:
        if isinstance(base, int) and isinstance(exponent, int):
            _check_bits(base.bit_length() * exponent)
        return base**exponent

    def modulo(self, left: Any, right: Any) -> Any:
        if isinstance(left, str | bytes):
            self.before_format(left, right)
            return self.made(left % right)
        return left % right

    def concat(self, values: Iterable[Any]) -> str:
        return "".join([self.made(str(value)) for value in values])

    def output(self, parts: Iterable[str]) -> str:
        """Join what a template or a macro wrote."""
        kept: list[str] = []
        size, limit, rest = 0, BASE_CHARS, iter(parts)
        while some := list(islice(rest, 16)):
            kept += some
            size += sum(map(len, some))
            if size > limit and size > (limit := self._output_limit()):
                raise Overrun.because(f"it writes over {limit} characters")
        return "".join(kept)

    def before_format(self, pattern: Any, values: Any) -> None:
        pattern = str(pattern)
        if _WIDE_FIELD.search(pattern):
            raise Overrun.because("it formats a value to a width that is huge or computed")
        self.require((pattern.count("%") + pattern.count("{")) * weigh(values, self._left))

    def before_growth(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """For filters and methods whose result can be far larger than what they are given."""
        if name in ("format", "format_map"):
            self.before_format(subject, arguments)
            return
        if name == "replace" and len(arguments) > 1:
            places = str(subject).count(str(arguments[0]))
        elif name == "str.join" and arguments:
            places, arguments = len(arguments[0]), [subject]
        elif name == "indent":
            places = len(str(subject).splitlines()) + 1
        else:
            places = len(subject) + 1 if isinstance(subject, Sized) else 1
        # At worst, every argument is repeated at every place.
        sizes = (abs(a) if isinstance(a, int) else weigh(a, self._left) for a in arguments)
        self.require(places * sum(sizes))

    def _output_limit(self) -> int:
        return BASE_CHARS + CHARS_PER_INPUT_CHAR * self._input()

    def _input(self) -> int:
        if self._input_chars is None:
            # `weigh` at C speed, which is possible as the input is plain JSON.
            level, self._input_chars = [self._variables], 0
            while level := gc.get_referents(*level):
                self._input_chars += sum(map(length_hint, level)) + 8 * len(level)
        return self._input_chars


def _check_bits(bits: int) -> None:
    if bits > MAX_INT_BITS:
        raise Overrun.because("it computes a huge number")
