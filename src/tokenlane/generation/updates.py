"""`Update`: what is new in a reply, how ids become one, and whom it is for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from tokenlane.errors import EngineError, TokenlaneError
from tokenlane.generation.check import JsonCheck
from tokenlane.reply.detokenizer import Reason
from tokenlane.reply.events import Block, Event, Finish
from tokenlane.reply.text_readers import Reader

_CUT_SHORT = ("length", "abort", "error")


class Score(NamedTuple):
    token_id: int
    token: bytes
    logprob: float


# For each id, its own score and then the best.
Scores = Sequence[Sequence[Score]]
# It takes the text of one id, in place of an update with only that id and its `Delta`.
TakeText = Callable[[str], None]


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


class Receiver(ABC):
    """Whom a request's updates are for: a client's connection, or a Python program."""

    # Whether somebody waits for each token, and not only for the whole reply.
    is_streaming = False
    # Whether it holds what it could not pass on yet. The engine then waits for `catch_up`.
    is_behind = False

    @abstractmethod
    def take(self, update: Update) -> None:
        """It never waits, so it can be called from the callback of the engine's socket."""

    def text_taker(self, block: Block) -> TakeText | None:
        """A shortcut for more of the block whose text it took last, if it has one for now."""
        return None

    async def catch_up(self) -> None:
        """Pass on what is held. Nothing may be lost if this is cancelled."""
        self.is_behind = False


class ChoiceReader:
    __slots__ = ("_check", "index", "reader")

    def __init__(self, index: int, reader: Reader, check: JsonCheck | None) -> None:
        self._check = check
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
        if self._check:
            _end_at_fault(update, self._check)
        return update

    def checking(self, block: Block, take_text: TakeText) -> TakeText | None:
        """The shortcut with the reply's check before it. Content can show a fault at any id."""
        check = self._check
        if check is None or block.kind == "reasoning":
            return take_text
        if block.kind == "content":
            return None

        def take_arguments(text: str) -> None:
            check.add_arguments(text)
            take_text(text)

        return take_arguments

    def spelled(self, logprobs: Iterable[Iterable[tuple[int, float]]]) -> Scores:
        spell = self.reader.token_bytes
        return [
            [Score(token_id, spell(token_id), logprob) for token_id, logprob in scores]
            for scores in logprobs
        ]


def _end_at_fault(update: Update, check: JsonCheck) -> None:
    """The event that shows a fault is not sent, so no client takes its block for whole."""
    events = update.events
    is_cut = update.finish is not None and update.finish.reason in _CUT_SHORT
    for index, event in enumerate(events):
        if fault := check.fault(event, is_cut_short=is_cut and index >= len(events) - 2):
            update.error = EngineError(fault)
            update.finish = Finish("error", fault)
            events[index:] = [update.finish]
            return


def finish_as(update: Update, reason: str, stop_reason: str | int | None) -> None:
    """Give an update that ends its reply other reasons than the reader's."""
    assert update.finish
    update.finish = Finish(reason, stop_reason, update.finish.reasoning_tokens)
    update.events[-1] = update.finish
