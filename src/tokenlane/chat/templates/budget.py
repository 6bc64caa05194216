"""Bounds on one run of a template: the text it writes, the data it builds and its CPU time.

The bounds grow with the input, so a long conversation fits while a small one cannot be blown up.
"""

import gc
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import islice
from operator import length_hint
from string import Formatter
from time import monotonic, thread_time
from typing import Any, Literal

import msgspec
from jinja2 import pass_context
from jinja2.filters import FILTERS

from tokenlane.errors import InvalidInput

BASE_CHARS = 2**20
CHARS_PER_INPUT_CHAR = 16
BASE_SECONDS = 2.0
SECONDS_PER_INPUT_CHAR = 1e-6
MAX_INT_BITS = 4096
# A string this short is not charged when it is made. If many pile up, the list or the output that
# holds them is charged.
FREE_CHARS = 2**16
_LOOK_EVERY_SECONDS = 0.02
_SEQUENCES = (str, bytes, list, tuple)
# The part of a % field that holds its width and precision, and the character after that.
_PERCENT_FIELD = re.compile(r"%(?:\([^()]*\))?([-+ #\d*.]*)(.?)", re.DOTALL)
_PADS = {"center", "ljust", "rjust", "zfill"}
# A number that these are given is a position, a bound or a term, and never a size to build.
_TAKE_NO_SIZES = {
    *("truncate", "wordwrap", "sum", "replace", "join", "split", "rsplit", "count", "get"),
    *("find", "rfind", "index", "rindex", "startswith", "endswith"),
}
_COMPUTED = re.compile(r"\*|\{[^{}]*\}")
_NUMBER = re.compile(r"\d+")
_MAX_WIDTH_DIGITS = 9
_Filter = Callable[..., Any]
# These need no charge: they build nothing, or nothing larger than what they are given.
_FREE = {"length", "count", "default", "d", "first", "last", "items", "int", "float", "abs", "trim"}
# These are lazy, and call a test or filter on each item.
_LOOPS = {"map", "select", "reject", "selectattr", "rejectattr", "unique"}
_INDENTS = (None, "\t", *range(17), *(" " * width for width in range(17)))
_USUAL_OPTIONS = (False, None, None, False)
# A tool takes about so many bytes as objects and as text, for each character of its JSON.
_BYTES_A_TOOL_CHAR = 12
_pack = msgspec.msgpack.Encoder().encode


class Overrun(InvalidInput):
    """A template went past a bound."""

    @classmethod
    def because(cls, reason: str) -> "Overrun":
        return cls(f"The chat template was stopped: {reason}.", param="chat_template")


def weigh(value: object, enough: int) -> int:
    """About how long a value is as text. Counting stops at `enough`, as lists can share items."""
    total = 0
    stack = [value]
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
        """Raise if the run has had its time."""
        if monotonic() < self.next_look:
            return
        # The bound is on CPU time, so that no render fails for waiting on other threads. That clock
        # is slow to read, so it is first read once the run has lasted a while.
        self._cpu_start = self._cpu_start or thread_time()
        limit = BASE_SECONDS + SECONDS_PER_INPUT_CHAR * self._input()
        if thread_time() - self._cpu_start > limit:
            raise Overrun.because(f"it ran for over {limit:.1f} seconds")
        self.next_look = monotonic() + _LOOK_EVERY_SECONDS

    def each(self, items: Iterable[Any]) -> Iterator[Any]:
        """The items, with a look at the clock before each."""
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
            # The room may have grown, and `weigh` stopped counting at the old amount.
            size = weigh(value, self._left)
            self.require(size)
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
            self.before_format(left, right, "%")
            return self.made(left % right)
        return left % right

    def concat(self, values: Iterable[Any]) -> str:
        return "".join([self.made(str(value)) for value in values])

    def output(self, parts: Iterable[str]) -> str:
        """Join what a macro wrote."""
        return "".join(self.collect(parts))

    def collect(self, parts: Iterable[str]) -> list[str]:
        """What a template or a macro wrote, part by part."""
        kept: list[str] = []
        size = 0
        rest = iter(parts)
        while some := list(islice(rest, 16)):
            kept += some
            size += sum(map(len, some))
            if size > BASE_CHARS and size > (limit := self._output_limit()):
                raise Overrun.because(f"it writes over {limit} characters")
        return kept

    def before_format(self, pattern: object, values: object, style: Literal["%", "{"]) -> None:
        """At worst, each field of the pattern holds all the values, padded to its width."""
        text = str(pattern)
        specs = _percent_specs(text) if style == "%" else _brace_specs(text)
        self.require(len(specs) * weigh(values, self._left))
        sizes = " ".join(specs)
        if _COMPUTED.search(sizes):
            # A width that comes from the values is no longer than the longest number in them.
            digits = max(map(len, _NUMBER.findall(str(values))), default=0)
            sizes = _COMPUTED.sub("9" * min(digits, _MAX_WIDTH_DIGITS + 1), sizes)
        widths = _NUMBER.findall(sizes)
        if any(len(width) > _MAX_WIDTH_DIGITS for width in widths):
            raise Overrun.because("it formats a value to a huge width")
        self.require(sum(map(int, widths)))

    def before_growth(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """For filters and methods whose result can be far larger than what they are given."""
        if name in ("format", "str.format", "str.format_map"):
            # Jinja's `format` filter uses % fields, and the string methods use braces.
            self.before_format(subject, arguments, "%" if name == "format" else "{")
            return
        if name == "replace" and len(arguments) > 1:
            places = str(subject).count(str(arguments[0]))
        elif name == "str.join" and arguments:
            places = len(arguments[0])
            arguments = [subject]
        elif name == "indent":
            places = len(str(subject).splitlines()) + 1
        elif name in _PADS:
            places = 1
        else:
            places = len(subject) + 1 if isinstance(subject, Sized) else 1
        if name in _TAKE_NO_SIZES:
            arguments = [argument for argument in arguments if not isinstance(argument, int)]
        # At worst, every argument is repeated at every place.
        sizes = (abs(a) if isinstance(a, int) else weigh(a, self._left) for a in arguments)
        self.require(places * sum(sizes))

    def _output_limit(self) -> int:
        return BASE_CHARS + CHARS_PER_INPUT_CHAR * self._input()

    def _input(self) -> int:
        if self._input_chars is None:
            # This does what `weigh` does without a loop over the items, as the input is plain JSON.
            level = [self._variables]
            self._input_chars = 0
            while level := gc.get_referents(*level):
                self._input_chars += sum(map(length_hint, level)) + 8 * len(level)
        return self._input_chars


def _percent_specs(pattern: str) -> list[str]:
    specs = []
    for spec, conversion in _PERCENT_FIELD.findall(pattern):
        if conversion == "(":
            raise Overrun.because("it formats with a key that holds parentheses")
        specs.append(spec)
    return specs


def _brace_specs(pattern: str) -> list[str]:
    """A star is only a fill character here, so it is left out."""
    fields = Formatter().parse(pattern)
    return [spec.replace("*", " ") for _, _, spec, _ in fields if spec is not None]


def _check_bits(bits: int) -> None:
    if bits > MAX_INT_BITS:
        raise Overrun.because("it computes a huge number")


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


class WrittenTools(dict[int, str]):
    """What `tojson` writes for each of some tools that never change, by the tool's identity."""

    def __init__(self, tools: list[Any]) -> None:
        texts = {id(tool): json.dumps(tool, ensure_ascii=False) for tool in tools}
        super().__init__({key: text for key, text in texts.items() if len(text) < FREE_CHARS})
        # While the tools live, no other value can have their identities.
        self._tools = tools
        self._size = _BYTES_A_TOOL_CHAR * sum(map(len, texts.values()))

    def __sizeof__(self) -> int:
        return self._size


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
    if options == _USUAL_OPTIONS and id(value) in context.written:
        return context.written[id(value)]
    if (indent or separators) and (len(repr(options)) > 80 or indent not in _INDENTS):
        raise Overrun.because("it gives tojson a huge indent or separator")

    def write() -> str:
        return json.dumps(
            value,
            ensure_ascii=ensure_ascii,
            indent=indent,
            separators=separators,
            sort_keys=sort_keys,
        )

    # Tools and calls come again with every turn, so their JSON is cached. The key is MessagePack,
    # which is ten times faster to write than this JSON.
    try:
        key = _pack((value, options))
    except (TypeError, OverflowError, UnicodeEncodeError):
        text = write()
    else:
        text = context.cache.one("tojson", key, write)
    return text if len(text) < FREE_CHARS else context.budget.made(text)
