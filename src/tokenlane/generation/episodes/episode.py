"""One episode: its recorded turns, and how a request finds those that have come back."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any, Literal, TypeVar

from msgspec import Struct

from tokenlane.chat.bridge import Words
from tokenlane.engines.engine import WeightVersion
from tokenlane.generation.episodes.gist import CallIds, Gist, digests_from_the_end
from tokenlane.generation.episodes.resume import (
    Obstacle,
    Returned,
)
from tokenlane.generation.episodes.tree import Node, Tree
from tokenlane.prompt import Media
from tokenlane.tokenizer.core import Core

T = TypeVar("T")
Cause = Literal["choice", "retry", "edit", "new_conversation"] | Obstacle
# What the objects of an episode, of a turn and of an image take, besides their contents.
EPISODE_BYTES = 2000
TURN_BYTES = 1200
_MEDIA_BYTES = 400
# Of replies that say the same, only so many of the latest can be found again.
_MOST_TWINS = 256


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An option that is misspelt would change the training data, so it is refused."""

    keep_history: bool = False
    # Whether the engine is asked which experts it has routed each id to.
    routed_experts: bool = False


class Fork(Struct, frozen=True, gc=False):
    sequence: int
    position: int
    cause: Cause


class Extras(Struct, frozen=True, gc=False):
    """What few replies have. Places count from the reply's first id, except `experts_start`."""

    supplied: Sequence[int]
    weight_versions: Sequence[WeightVersion]
    routed_experts: str | None
    experts_start: int


class Turn(Struct, kw_only=True):
    """One sampled reply."""

    node: Node
    reply: Returned
    # Where the reply begins among the node's ids, and a double for each of its ids.
    start: int
    logprobs: bytes
    finish_reason: str
    request_id: str
    media: tuple[Media, ...]
    extras: Extras | None
    sequence: int = 0
    # The last reply that had come back in its conversation.
    follows: "Turn | None"
    # An earlier turn that said the same in the same conversation.
    twin: "Turn | None"
    # The number of its request, and its place among that one's choices.
    request: int
    choice: int
    # These two are as its gist has them.
    reasoning: bytes
    call_ids: CallIds
    # The ids of its calls as the model wrote them, which the client is not always told.
    written_ids: CallIds


class Usage:
    """The bytes that all the episodes of a server take."""

    bytes = 0
    # What the prompts of the replies under way will add.
    reserved = 0


class Episode:
    """Only the event loop's thread touches it."""

    def __init__(self, options: Options, core: Core, usage: Usage) -> None:
        self.options = options
        self.turns: list[Turn] = []
        # For each sequence, its last turn, and where it parts from another.
        self.tips: list[Turn] = []
        self.forks: list[Fork | None] = []
        # When it was last named by a request, and when a reply last ended.
        self.asked_at = self.answered_at = monotonic()
        # How many of its replies are being generated.
        self.running = 0
        self.core = core
        self.words = Words.new()
        self.usage = usage
        self._is_closed = False
        self._bytes = 0
        self._tree = Tree()
        # The latest turn for each digest of a conversation that ends in a reply.
        self._by_digest: dict[bytes, Turn] = {}
        # The places among the messages at which replies stand.
        self._indices: set[int] = set()
        # The latest request that was answered, by the checksum of its conversation and options.
        self._asked: dict[int, int] = {}
        self._requests = 0
        self._pictures: dict[str, bytes] = {}
        # Many turns have equal values, of which one copy is kept.
        self._shared: dict[object, Any] = {}
        self._charge(EPISODE_BYTES)

    def close(self) -> None:
        """Stop counting its bytes. A reply that is still running ends as usual."""
        self._charge(-self._bytes)
        self._is_closed = True

    def count_request(self) -> int:
        self._requests += 1
        return self._requests

    def shared(self, value: T) -> T:
        kept: T = self._shared.setdefault(value, value)
        return kept

    def node_for(self, json: bytes, after: Turn | None, follows: Turn | None) -> Node:
        if after is None:
            return self._tree.add(json, follows.node if follows else None)
        return self._tree.add_after(json, after.node, after.reply.count)

    def add(self, turn: Turn, key: bytes, asked: int, after: Turn | None, cause: Cause) -> None:
        """`key` is the digest of its conversation, and its prompt begins with all of `after`."""
        turn.twin = self._by_digest.get(key)
        self._by_digest[key] = turn
        self._indices.add(turn.reply.index)
        if asked in self._asked:
            cause = "choice" if self._asked[asked] == turn.request else "retry"
        self._asked[asked] = turn.request
        turn.media = self._kept(turn.media, after)
        if after and self.tips[after.sequence] is after:
            turn.sequence = after.sequence
            self.tips[turn.sequence] = turn
        else:
            turn.sequence = len(self.tips)
            self.forks.append(self._fork(turn, cause) if self.tips else None)
            self.tips.append(turn)
        self.turns.append(turn)
        size = TURN_BYTES + len(turn.node.own) + len(turn.logprobs) + len(turn.reply.placeholder)
        if extras := turn.extras:
            size += len(extras.routed_experts or "") + 40 * len(extras.supplied)
            size += sum(200 + len(version) for version, _, _ in extras.weight_versions)
        self._charge(size)

    def _fork(self, turn: Turn, cause: Cause) -> Fork:
        base = turn.node.base
        sequence = self.turns[base.number].sequence if base else 0
        return Fork(sequence, turn.node.shared_count, cause)

    def size_of_new(self, media: Sequence[Media]) -> int:
        return sum(len(item.bytes) for item in media if item.hash not in self._pictures)

    def _kept(self, media: tuple[Media, ...], after: Turn | None) -> tuple[Media, ...]:
        """The same images, with one copy of each one's bytes."""
        earlier = after.media if after else ()
        kept = list(earlier)
        for item in media[len(earlier) :]:
            if item.hash not in self._pictures:
                self._pictures[item.hash] = item.bytes
                self._charge(len(item.bytes))
            kept.append(dataclasses.replace(item, bytes=self._pictures[item.hash]))
            self._charge(_MEDIA_BYTES)
        return tuple(kept) if len(kept) > len(earlier) else earlier

    def _charge(self, size: int) -> None:
        if not self._is_closed:
            self._bytes += size
            self.usage.bytes += size

    def returned(self, gists: list[Gist], continues_last: bool) -> list[Turn]:
        """The last reply that comes back after its own conversation, and those that it follows."""
        indices = sorted([index for index in self._indices if index < len(gists)])
        for index, key in digests_from_the_end(gists, indices):
            gist = gists[index]
            twins: list[Turn] = []
            turn = self._by_digest.get(key)
            while turn and len(twins) < _MOST_TWINS:
                twins.append(turn)
                turn = turn.twin
            if continues_last and index == len(gists) - 1:
                twins = [turn for turn in twins if not (turn.reply.shape.end or turn.call_ids)]
            for turn in sorted(twins, key=partial(_likelihood, gist), reverse=True):
                if chain := _chain(turn, gists):
                    return chain
        return []


def _likelihood(gist: Gist, turn: Turn) -> tuple[object, ...]:
    """Of replies that say the same, a client has most likely kept the one that ranks highest."""
    was_read = turn.finish_reason not in ("abort", "error")
    return turn.call_ids == gist.call_ids, was_read, turn.request, -turn.choice


def _chain(last: Turn, gists: list[Gist]) -> list[Turn]:
    """A turn after all that it follows, or none if the client has edited the reasoning of one."""
    chain = []
    turn: Turn | None = last
    later_index = -1
    while turn:
        index = turn.reply.index
        # A reply that was continued is only the beginning of its message.
        if index != later_index and gists[index].reasoning not in (b"", turn.reasoning):
            return []
        chain.append(turn)
        later_index = index
        turn = turn.follows
    return chain[::-1]
