"""One reply of a request: sampled ids in, updates out. Generation and replay both use it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from tokenlane.errors import TokenlaneError
from tokenlane.reply.events import Event, Finish
from tokenlane.reply.stream import Reason
from tokenlane.reply.text_readers import Reader

# So many ids are read at a time. Then other requests get their turn.
IDS_AT_A_TIME = 64


class Score(NamedTuple):
    token_id: int
    token: bytes
    logprob: float


# For each id, its own score and then the best.
Scores = Sequence[Sequence[Score]]


class Update(Struct):
    """What is new in one reply."""

    # The reply's place among all those of the request.
    choice: int
    events: list[Event]
    # The ids that the reader took. Those after a stop are not among them.
    ids: list[int]
    scores: Scores = ()
    # The last event, if it ends the reply.
    finish: Finish | None = None
    # Why the reply broke off, if it did.
    error: TokenlaneError | None = None
    # What the engine tells of the prompt, once.
    cached_tokens: int | None = None
    prompt_scores: Scores = ()


class Choice:
    __slots__ = ("index", "reader")

    def __init__(self, index: int, reader: Reader) -> None:
        self.index = index
        self.reader = reader

    def read(
        self,
        ids: list[int],
        logprobs: Sequence[Iterable[tuple[int, float]]] = (),
        reason: Reason | None = None,
    ) -> Update:
        """With a `reason`, the reply ends after these ids, unless it ends sooner."""
        reader = self.reader
        before = reader.token_count
        events = reader.read(ids)
        if reason:
            events += reader.end(reason)
        update = Update(self.index, events, ids)
        if events and type(events[-1]) is Finish:
            update.finish = events[-1]
        taken = reader.token_count - before
        if taken < len(ids):
            update.ids = ids[:taken]
        if logprobs:
            update.scores = self.spelled(logprobs[:taken])
        return update

    def spelled(self, logprobs: Iterable[Iterable[tuple[int, float]]]) -> Scores:
        spell = self.reader.token_bytes
        return [
            [Score(token_id, spell(token_id), logprob) for token_id, logprob in scores]
            for scores in logprobs
        ]


def finish_as(update: Update, reason: str, stop_reason: str | int | None) -> None:
    """Give an update that ends its reply other reasons than the reader's."""
    assert update.finish
    update.finish = Finish(reason, stop_reason, update.finish.reasoning_tokens)
    update.events[-1] = update.finish
