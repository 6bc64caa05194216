"""`Detokenizer`: one request's sampled ids to text."""

from collections.abc import Iterable, Sequence

from tokenlane.reply.stream import Reason, Stops, Stream, check_reason
from tokenlane.tokenizer.checks import check_list
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of


class Detokenizer(Stream):
    """Streams text that never splits a character, and ends at an end id or a stop."""

    __slots__ = ("_quick", "_stop_chars")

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
        # A token of `_quick` that has none of `_stop_chars` is its text, and needs no other work.
        # That table is empty while anything is held back.
        self._quick: Sequence[str | None] = ()
        self._stop_chars = self._stops.first_chars

    def push(self, ids: int | Iterable[int]) -> str:
        """The new text. After the end there is none."""
        if type(ids) is int and 0 <= ids < len(self._quick):
            text = self._quick[ids]
            if text and (not self._stop_chars or self._stop_chars.isdisjoint(text)):
                self.token_count += 1
                return text
        text = "".join(map(self._step, self._checked(ids)))
        decoder = self._decoder
        busy = self.finish_reason or self._stops.held or decoder.pending or decoder.at_start
        self._quick = () if busy else self._texts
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
        self._quick = ()
        return self._until_stop(text + self._decoder.flush()) + self._stops.flush()
