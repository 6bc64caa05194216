"""Readers for replies that are not a chat's: plain text, and ids with no text at all."""

from collections.abc import Collection, Sequence
from typing import Protocol

from tokenlane.reply.detokenizer import Detokenizer, Reason, Stops
from tokenlane.reply.events import Blocks, Event, Finish
from tokenlane.tokenizer.tokenizer import Tokenizer


class Reader(Protocol):
    """Turns one reply's ids into events. After its `Finish`, it gives nothing more."""

    @property
    def token_count(self) -> int:
        """The ids taken so far. Those after the end are not."""

    def read(self, ids: list[int]) -> list[Event]: ...

    def take_plain(self, token_id: int) -> str | None:
        """Take an id if it only adds text to the open block, and give that text."""

    def end(self, reason: Reason) -> list[Event]: ...

    def token_bytes(self, token_id: int) -> bytes: ...


class TextReader:
    """All of the reply is one block of content."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stops: Stops) -> None:
        self.stream = Detokenizer(
            tokenizer,
            prompt_ids=prompt_ids,
            skip_special_tokens=stops.skip_special_tokens,
            stop=stops.stop,
            stop_token_ids=stops.stop_token_ids,
            min_tokens=stops.min_tokens,
            include_stop_str_in_output=stops.include_stop_str_in_output,
            ignore_eos=stops.ignore_eos,
        )
        self._blocks = Blocks()

    @property
    def token_count(self) -> int:
        return self.stream.token_count

    def read(self, ids: list[int]) -> list[Event]:
        if self.stream.finish_reason:
            return []
        return self._events(self.stream.push(ids[0] if len(ids) == 1 else ids))

    def take_plain(self, token_id: int) -> str | None:
        return self.stream.take_plain(token_id)

    def end(self, reason: Reason) -> list[Event]:
        if self.stream.finish_reason:
            return []
        return self._events(self.stream.finish(reason))

    def token_bytes(self, token_id: int) -> bytes:
        return self.stream.token_bytes(token_id)

    def _events(self, text: str) -> list[Event]:
        self._blocks.add("content", text)
        if not self.stream.finish_reason:
            return self._blocks.take()
        self._blocks.close()
        return [*self._blocks.take(), Finish(self.stream.finish_reason, self.stream.stop_reason)]


class IdReader:
    """For a server with no tokenizer: it only finds where a reply ends."""

    def __init__(self, end_ids: Collection[int], stops: Stops) -> None:
        self._end_ids = () if stops.ignore_eos else end_ids
        self._stop_ids = frozenset(stops.stop_token_ids or ())
        self._min_tokens = stops.min_tokens
        self._has_ended = False
        self.token_count = 0

    def read(self, ids: list[int]) -> list[Event]:
        if self._has_ended:
            return []
        for token_id in ids:
            self.token_count += 1
            if self.token_count <= self._min_tokens:
                continue
            if token_id in self._end_ids:
                return self.end("stop")
            if token_id in self._stop_ids:
                self._has_ended = True
                return [Finish("stop", token_id)]
        return []

    def take_plain(self, token_id: int) -> None:
        return None

    def end(self, reason: Reason) -> list[Event]:
        if self._has_ended:
            return []
        self._has_ended = True
        return [Finish(reason)]

    def token_bytes(self, token_id: int) -> bytes:
        """vLLM's name for a token without text."""
        return b"token_id:%d" % token_id
