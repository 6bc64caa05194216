"""`Detokenizer`: one request's sampled ids to text."""

from collections.abc import Iterable, Sequence
from typing import Literal

from tokenlane.errors import InvalidInput
from tokenlane.reply.stops import StopMatcher, check_stops
from tokenlane.reply.text import TextDecoder
from tokenlane.tokenizer.checks import check_id, check_ids, check_list
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of


class Detokenizer:
    """Streams text that never splits a character, and ends at an end id or a stop string."""

    __slots__ = ("_core", "_decoder", "_quick", "_stops", "finish_reason", "stop_reason")

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        prompt_ids: Iterable[int] = (),
        skip_special_tokens: bool = True,
        stop: str | Iterable[str] = (),
    ) -> None:
        self._core = core_of(tokenizer)
        if not isinstance(prompt_ids, list):
            prompt_ids = check_list(prompt_ids, "prompt_ids", "token ids")
        self._decoder = TextDecoder(self._core, prompt_ids, skip_special_tokens)
        self._stops = StopMatcher(check_stops(stop))
        # The shared texts of tokens while nothing is pending or held back, else nothing.
        self._quick: Sequence[str | None] = ()
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None

    def push(self, ids: int | Iterable[int]) -> str:
        """The new text. After the end there is none."""
        if type(ids) is int and 0 <= ids < len(self._quick):
            text = self._quick[ids]
            first_chars = self._stops.first_chars
            if text and (not first_chars or first_chars.isdisjoint(text)):
                return text
        limit = self._core.sampled_limit
        if isinstance(ids, Iterable) and getattr(ids, "ndim", None) != 0:
            text = "".join(map(self._step, check_ids(ids, limit, "ids")))
        else:
            text = self._step(check_id(ids, limit, "ids"))
        decoder = self._decoder
        busy = self.finish_reason or self._stops.held or decoder.pending or decoder.at_start
        self._quick = () if busy else self._core.vocabulary().texts()
        return text

    def finish(self, reason: Literal["length", "abort", "error"] = "length") -> str:
        """End the stream, and give the text that was held back."""
        if reason not in ("length", "abort", "error"):
            raise InvalidInput(
                f'reason must be "length", "abort" or "error", not {reason!r:.40}.', param="reason"
            )
        return "" if self.finish_reason else self._end(reason)

    def _step(self, token_id: int) -> str:
        if self.finish_reason:
            return ""
        if token_id in self._core.end_ids:
            return self._end("stop")
        return self._send(self._decoder.push(token_id))

    def _send(self, text: str) -> str:
        text = self._stops.push(text)
        if self._stops.matched:
            self.finish_reason, self.stop_reason = "stop", self._stops.matched
        return text

    def _end(self, reason: str) -> str:
        self.finish_reason, self._quick = reason, ()
        return self._send(self._decoder.flush()) + self._stops.flush()
