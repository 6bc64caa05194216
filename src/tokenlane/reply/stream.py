"""What the readers of text and of chats share: whole characters, and each way to end."""

from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from msgspec import Struct

from tokenlane.errors import InvalidInput
from tokenlane.reply.stops import StopMatcher, check_stops
from tokenlane.reply.text import TextDecoder
from tokenlane.tokenizer.checks import check_count, check_id, check_ids
from tokenlane.tokenizer.core import Core

Reason = Literal["length", "abort", "error", "stop"]
REASONS: tuple[Reason, ...] = get_args(Reason)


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
        # The texts of ordinary tokens, by id. The shortcuts that use them do not look for stop
        # ids, so they get no texts if an ordinary token is one.
        texts = core.vocabulary().texts()
        has_ordinary_stop = any(i < len(texts) and texts[i] for i in self._stop_ids)
        self._texts: Sequence[str | None] = () if has_ordinary_stop else texts
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        # The ids taken so far. The one that ends the reply is the last.
        self.token_count = 0

    def token_bytes(self, token_id: int) -> bytes:
        """A sampled id's true bytes, for logprobs. An id in the padded range has none."""
        table = self._core.vocabulary().bytes
        token_id = check_id(token_id, self._core.sampled_limit, "token_id")
        return table[token_id] if token_id < len(table) else b""

    def _checked(self, ids: int | Iterable[int]) -> list[int]:
        limit = self._core.sampled_limit
        if type(ids) is int and 0 <= ids < limit:
            return [ids]
        if isinstance(ids, Iterable) and getattr(ids, "ndim", None) != 0:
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
