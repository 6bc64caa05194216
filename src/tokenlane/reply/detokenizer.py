"""Sampled ids to text: whole characters, stop strings, and each way for a reply to end.

Of several stops, the match that ends first wins, and the order of the list breaks ties. Text is
held back only while it could still become a stop.
"""

from codecs import utf_8_decode
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from msgspec import Struct

from tokenlane.errors import InvalidInput
from tokenlane.tokenizer.checks import check_count, check_id, check_ids, check_list, check_text
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of

MAX_STOPS = 64
MAX_STOP_CHARS = 1024
Reason = Literal["length", "abort", "error", "stop"]
REASONS: tuple[Reason, ...] = get_args(Reason)


class TextDecoder:
    """One stream's place in the shared table of token bytes."""

    __slots__ = ("_skipped", "_vocabulary", "at_start", "borrowed", "pending")

    def __init__(self, core: Core, prompt_ids: Sequence[int], skip_special_tokens: bool) -> None:
        self._vocabulary = vocabulary = core.vocabulary()
        self._skipped = vocabulary.special_ids if skip_special_tokens else frozenset()
        tail = b""
        for index in range(len(prompt_ids) - 1, -1, -1):
            token_id = check_id(prompt_ids[index], core.sampled_limit, "prompt_ids", index)
            tail = self._bytes(token_id) + tail
            if len(tail) >= 3:
                break
        self.at_start = vocabulary.has_opening_rule and not tail
        # The prompt can end inside a character. Its last bytes wait here, so they finish it.
        self.pending = tail[utf_8_decode(tail, "replace", False)[1] :]
        self.borrowed = bool(self.pending)

    def push(self, token_id: int) -> str:
        data = self._bytes(token_id)
        if not data:
            return ""
        if self.at_start:
            data, self.at_start = self._vocabulary.opening_bytes(token_id), False
        if self.borrowed:
            self.borrowed = False
            if utf_8_decode(self.pending + data[:1], "replace", False)[0][:1] == "\ufffd" and (
                self.pending + data[:1] != "\ufffd".encode()
            ):
                self.pending = b""  # The prompt's broken character is not ours to report.
        data = self.pending + data
        text, used = utf_8_decode(data, "replace", False)
        self.pending = data[used:]
        return text

    def flush(self) -> str:
        """U+FFFD for a character that the output began and never finished."""
        pending, self.pending = self.pending, b""
        return "" if self.borrowed else pending.decode(errors="replace")

    def skips(self, token_id: int) -> bool:
        return token_id in self._skipped

    def _bytes(self, token_id: int) -> bytes:
        table = self._vocabulary.bytes
        return b"" if token_id >= len(table) or token_id in self._skipped else table[token_id]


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


class Stops(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where a reply ends, and what its text leaves out."""

    stop: str | Iterable[str] | None = None
    stop_token_ids: Iterable[int] | None = None
    min_tokens: int = 0
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True


class Stream:
    __slots__ = (
        "__weakref__",
        "_core",
        "_decoder",
        "_end_ids",
        "_include_stop",
        "_min_tokens",
        "_plain_texts",
        "_special_chars",
        "_stop_ids",
        "_stops",
        "_texts",
        "finish_reason",
        "stop_reason",
        "token_count",
    )

    def __init__(
        self, core: Core, prompt_ids: Sequence[int], end_ids: frozenset[int], stops: Stops
    ) -> None:
        check_count(stops.min_tokens, "min_tokens")
        stop_ids = [] if stops.stop_token_ids is None else stops.stop_token_ids
        self._core = core
        self._min_tokens = stops.min_tokens
        self._decoder = TextDecoder(core, prompt_ids, stops.skip_special_tokens)
        self._include_stop = stops.include_stop_str_in_output
        self._stops = StopMatcher(check_stops(stops.stop), self._include_stop)
        self._stop_ids = frozenset(check_ids(stop_ids, core.sampled_limit, "stop_token_ids"))
        self._end_ids = frozenset() if stops.ignore_eos else end_ids
        # The texts of ordinary tokens, by id. The shortcut that uses them does not look for stop
        # ids, so it gets no texts if an ordinary token is one.
        texts = core.vocabulary().texts()
        has_ordinary_stop = any(i < len(texts) and texts[i] for i in self._stop_ids)
        self._texts: Sequence[str | None] = () if has_ordinary_stop else texts
        # These two serve `take_plain`. The table is empty while anything is held back.
        self._plain_texts: Sequence[str | None] = ()
        self._special_chars = self._stops.first_chars
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        # The ids taken so far. The one that ends the reply is the last.
        self.token_count = 0

    def take_plain(self, token_id: object) -> str | None:
        """The shortcut for most tokens, which only add their text to what is being sent.

        Any other id is not taken, and gives None.
        """
        if type(token_id) is int and 0 <= token_id < len(self._plain_texts):
            text = self._plain_texts[token_id]
            if text and (not self._special_chars or self._special_chars.isdisjoint(text)):
                self.token_count += 1
                return text
        return None

    def token_bytes(self, token_id: int) -> bytes:
        """A sampled id's true bytes, for logprobs. An id in the padded range has none."""
        table = self._core.vocabulary().bytes
        token_id = check_id(token_id, self._core.sampled_limit, "token_id")
        return table[token_id] if token_id < len(table) else b""

    def _checked(self, ids: int | Iterable[int]) -> list[int]:
        limit = self._core.sampled_limit
        if type(ids) is int and 0 <= ids < limit:
            return [ids]
        if type(ids) is list or (isinstance(ids, Iterable) and getattr(ids, "ndim", None) != 0):
            return check_ids(ids, limit, "ids")
        return [check_id(ids, limit, "ids")]

    def _take(self, token_id: int) -> bool:
        """Count an id, and say whether it ends the reply."""
        self.token_count += 1
        if self.token_count <= self._min_tokens:
            return False
        if token_id in self._end_ids:
            return True
        if token_id in self._stop_ids:
            self.stop_reason = token_id
            return True
        return False

    def _until_stop(self, text: str) -> str:
        text = self._stops.push(text, self.token_count > self._min_tokens)
        if self._stops.matched:
            self.finish_reason = "stop"
            self.stop_reason = self._stops.matched
        return text


def check_reason(reason: object) -> None:
    if reason not in REASONS:
        raise InvalidInput(
            f'reason must be "length", "abort", "error" or "stop", not {reason!r:.40}.',
            param="reason",
        )


class Detokenizer(Stream):
    """Streams text that never splits a character, and ends at an end id or a stop."""

    __slots__ = ()

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        prompt_ids: Iterable[int] = (),
        skip_special_tokens: bool = True,
        stop: str | Iterable[str] | None = (),
        stop_token_ids: Iterable[int] | None = (),
        min_tokens: int = 0,
        include_stop_str_in_output: bool = False,
        ignore_eos: bool = False,
    ) -> None:
        core = core_of(tokenizer)
        if not isinstance(prompt_ids, list):
            prompt_ids = check_list(prompt_ids, "prompt_ids", "token ids")
        stops = Stops(
            skip_special_tokens=skip_special_tokens,
            stop=stop,
            stop_token_ids=stop_token_ids,
            min_tokens=min_tokens,
            include_stop_str_in_output=include_stop_str_in_output,
            ignore_eos=ignore_eos,
        )
        super().__init__(core, prompt_ids, core.end_ids, stops)

    def push(self, ids: int | Iterable[int]) -> str:
        """The new text. After the end there is none."""
        if text := self.take_plain(ids):
            return text
        text = "".join(map(self._step, self._checked(ids)))
        decoder = self._decoder
        busy = self.finish_reason or self._stops.held or decoder.pending or decoder.at_start
        self._plain_texts = () if busy else self._texts
        return text

    def finish(self, reason: Reason = "length") -> str:
        """End the stream, and give the text that was held back."""
        check_reason(reason)
        return "" if self.finish_reason else self._end(reason, "")

    def _step(self, token_id: int) -> str:
        if self.finish_reason:
            return ""
        if self._take(token_id):
            return self._end("stop", self._decoder.push(token_id) if self._include_stop else "")
        return self._until_stop(self._decoder.push(token_id))

    def _end(self, reason: str, text: str) -> str:
        self.finish_reason = reason
        self._plain_texts = ()
        return self._until_stop(text + self._decoder.flush()) + self._stops.flush()
