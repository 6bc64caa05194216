"""One episode: its recorded turns, and how a request finds those that have come back."""

import dataclasses
import zlib
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any, Literal, TypeVar, overload

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tokenlane.chat.bridge import ReplyShape, Words
from tokenlane.chat.media.slots import check_image_count
from tokenlane.chat.messages.conversation import decode
from tokenlane.engines.engine import WeightVersion
from tokenlane.generation.episodes.gist import Gist, History, Said, digest, read_history, said_in
from tokenlane.generation.episodes.resume import (
    Markers,
    Obstacle,
    Rendition,
    Resumption,
    Returned,
    is_shortened,
    resume,
)
from tokenlane.generation.episodes.tape import Tape
from tokenlane.generation.episodes.tree import Node, Tree
from tokenlane.generation.prompts import PromptLimits, Rendered
from tokenlane.generation.request import Chat, GenerationRequest
from tokenlane.pool.pool import TokenizerPool, run
from tokenlane.prompt import Media, Run, count_ids, join_ids, new_prompt, runs_of
from tokenlane.reply.events import Transcript
from tokenlane.tokenizer.core import Core

T = TypeVar("T")
Cause = Literal["choice", "retry", "edit", "new_conversation"] | Obstacle
# What the objects of an episode, of a turn and of an image take, besides their contents.
EPISODE_BYTES = 2000
_TURN_BYTES = 1000
_MEDIA_BYTES = 400
# Reading what messages say is about so many times quicker than rendering them.
_READING_SPEEDUP = 8
_encode = msgspec.json.Encoder().encode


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


class Turn(Struct, gc=False, kw_only=True):
    """One sampled reply. It refers only to earlier turns, so there are no cycles."""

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
    # The checksum of its conversation, the number of its request, and its place among the choices.
    asked: int
    request: int
    choice: int
    # These two are as its gist has them.
    reasoning: bytes
    call_ids: tuple[str | None, ...]


class Usage:
    """The bytes that all the episodes of a server take."""

    bytes = 0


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
        self._usage: Usage | None = usage
        self._bytes = 0
        self._tree = Tree()
        # The latest turn for each digest of a conversation that ends in a reply.
        self._by_digest: dict[bytes, Turn] = {}
        # No reply stands later than this among the messages.
        self._last_index = -1
        self._requests = 0
        self._pictures: dict[str, bytes] = {}
        # Many turns have equal values, of which one copy is kept.
        self._shared: dict[object, Any] = {}
        self._charge(EPISODE_BYTES)

    def close(self) -> None:
        """Stop counting its bytes. A reply that is still running ends as usual."""
        self._charge(-self._bytes)
        self._usage = None

    async def next_turn(
        self, pool: TokenizerPool, chat: Chat, limits: PromptLimits, size: int
    ) -> "NextTurn":
        """The prompt for a chat, whose work is that of `size` characters. Nothing is recorded."""
        reading_size = size if chat.chat_template else size // _READING_SPEEDUP
        history = await run(pool, read_history, chat, chars=reading_size)
        returned = self._returned(history.gists, chat.continue_final_message)
        resumption = Resumption(
            _with_recorded_ids(history, returned),
            [turn.reply for turn in returned],
            self.words,
            self.options.keep_history,
            _checksum_of_options(chat),
        )
        rendition, markers = await run(pool, resume, chat, limits, resumption, chars=size)
        return NextTurn(self, chat, history, returned, resumption.options, rendition, markers)

    def count_request(self) -> int:
        self._requests += 1
        return self._requests

    def shared(self, value: T) -> T:
        kept: T = self._shared.setdefault(value, value)
        return kept

    def node_for(self, json: bytes, after: Turn | None) -> Node:
        if after is None:
            return self._tree.add(json)
        return self._tree.add(json, after.node, after.reply.count)

    def add(self, turn: Turn, key: bytes, after: Turn | None, cause: Cause) -> None:
        """`key` is the digest of its conversation, and its prompt begins with all of `after`."""
        turn.twin = self._by_digest.get(key)
        self._by_digest[key] = turn
        self._last_index = max(self._last_index, turn.reply.index)
        turn.media = self._kept(turn.media, after)
        if after and self.tips[after.sequence] is after:
            turn.sequence = after.sequence
            self.tips[turn.sequence] = turn
        else:
            turn.sequence = len(self.tips)
            self.forks.append(self._fork(turn, cause) if self.tips else None)
            self.tips.append(turn)
        self.turns.append(turn)
        size = _TURN_BYTES + len(turn.node.own) + len(turn.logprobs) + len(turn.reply.placeholder)
        if extras := turn.extras:
            size += len(extras.routed_experts or "") + 40 * len(extras.supplied)
            size += sum(200 + len(version) for version, _, _ in extras.weight_versions)
        self._charge(size)

    def _fork(self, turn: Turn, cause: Cause) -> Fork:
        for other in reversed(self.turns):
            if other.request == turn.request:
                cause = "choice"
                break
            if other.asked == turn.asked and other.reply.options == turn.reply.options:
                cause = "retry"
        base = turn.node.base
        sequence = self.turns[base.number].sequence if base else 0
        return Fork(sequence, turn.node.shared_count, cause)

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
        if self._usage:
            self._bytes += size
            self._usage.bytes += size

    def _returned(self, gists: list[Gist], continues_last: bool) -> list[Turn]:
        """The last reply that comes back after its own conversation, and those that it follows."""
        keys = [gist.key for gist in gists]
        for index in reversed(range(min(len(gists), self._last_index + 1))):
            gist = gists[index]
            if gist.role != "assistant":
                continue
            twins = []
            turn = self._by_digest.get(digest(b"".join(keys[: index + 1])))
            while turn:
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


def _with_recorded_ids(history: History, returned: list[Turn]) -> list[bytes]:
    """The messages, whose results name each call as the model did and not as the client does."""
    messages = list(history.messages)
    gists = history.gists
    for turn in returned:
        given = gists[turn.reply.index].call_ids
        if given == turn.call_ids or not turn.call_ids:
            continue
        # A client may give several calls the same id, or none.
        waiting = list(zip(given, turn.call_ids, strict=True))
        for index in range(turn.reply.index + 1, len(gists)):
            gist = gists[index]
            if gist.role == "assistant":
                break
            pair = next((pair for pair in waiting if pair[:1] == gist.call_ids), None)
            if pair:
                waiting.remove(pair)
                result = decode(messages[index], "messages")
                messages[index] = _encode(result | {"tool_call_id": pair[1]})
    return messages


def _checksum_of_options(chat: Chat) -> int:
    """Of all that shapes a prompt besides its messages."""
    options = [chat.tool_choice, chat.reasoning_effort, chat.template_kwargs, chat.chat_template]
    return zlib.crc32(chat.tools or b"", zlib.crc32(repr(options).encode()))


class NextTurn:
    """A prompt in an episode, and all that is needed to record the replies to it."""

    def __init__(
        self,
        episode: Episode,
        chat: Chat,
        history: History,
        returned: list[Turn],
        options: int,
        rendition: Rendition,
        markers: Markers,
    ) -> None:
        self._episode = episode
        self._options = options
        self._mark = rendition.mark
        self._markers = markers
        self._follows = returned[-1] if returned else None
        self._number = episode.count_request()
        keys = [gist.key for gist in history.gists]
        self._asked = zlib.crc32(b"".join(keys))
        self._cause = rendition.obstacle or _cause(history.gists, returned)
        # A reply that continues the last message comes back as the rest of that message.
        self._begun = Said()
        self._begun_placeholder = Said()
        if chat.continue_final_message and history.gists[-1].role == "assistant":
            keys.pop()
            self._begun = self._begun_placeholder = said_in(history.messages[-1:])
            if self._follows and self._follows.reply.index == len(keys):
                self._begun_placeholder = said_in([self._follows.reply.placeholder])
        self._index = len(keys)
        self._keys = b"".join(keys)

        self.rendered = rendition.rendered
        self._after = None if rendition.base is None else returned[rendition.base]
        self._is_shortened = self._after is None and is_shortened(self.rendered)
        # The prompt's ids, less those of the turn that it goes on from.
        self._new_runs = runs_of(self.rendered.prompt)
        if self._after and (bridge := rendition.bridge):
            self._new_runs = [Run.of(bridge.ids)]
            self.rendered = self._joined(self._after, bridge.media)

    @property
    def new_bytes(self) -> int:
        """The most that the prompt adds to the episode."""
        return _TURN_BYTES + sum(len(run.json) for run in self._new_runs)

    @property
    def experts_start(self) -> int | None:
        """The first id for which to ask for routed experts. The turn before has the others."""
        if not self._episode.options.routed_experts:
            return None
        after = self._after
        if after and after.extras and after.extras.routed_experts:
            # The engine had not yet run the last id of that reply.
            return after.reply.count - 1
        return 0

    def begin(self) -> None:
        self._episode.running += 1

    def end(self) -> None:
        self._episode.running -= 1
        self._episode.answered_at = monotonic()

    def tape(self, request: GenerationRequest, request_id: str, choice: int) -> Tape:
        return Tape(partial(self._record, request, request_id, choice))

    def _joined(self, after: Turn, new_media: list[Media]) -> Rendered:
        media = (*after.media, *new_media)
        check_image_count(len(media))
        runs = [Run(after.node.json(), after.reply.count), *self._new_runs]
        texts = _Decoded(self._episode.core, runs)
        prompt = new_prompt(runs, like=self.rendered.prompt, _texts=texts, media=media)
        return replace(self.rendered, prompt=prompt)

    def _record(self, request: GenerationRequest, request_id: str, choice: int, tape: Tape) -> None:
        episode = self._episode
        transcript = Transcript(tape.events)
        assert transcript.finish
        reason = transcript.finish.reason
        reasoning = transcript.text_of("reasoning")
        said = Said(
            self._begun.content + transcript.text_of("content"),
            self._begun.reasoning + reasoning,
            [(call.block.id, call.block.name, call.text) for call in transcript.calls],
        )
        gist = said.gist()
        shape = self._shape(tape.ids, said, reasoning, request.include_reasoning)
        obstacle: Obstacle | None = None
        if self._is_shortened:
            obstacle = "length"
        elif request.single_call and reason == "tool_calls" and not shape.end:
            # Its ids go on into a second call, of which the client knows nothing.
            obstacle = None if episode.options.keep_history else "cut"
        prompt = self.rendered.prompt
        start = count_ids(prompt)
        reply = Returned(
            index=self._index,
            placeholder=self._placeholder(said, shape),
            shape=episode.shared(shape),
            count=start + len(tape.ids),
            mark=self._mark,
            options=episode.shared(self._options),
            obstacle=obstacle,
        )
        extras = None
        if tape.supplied or tape.weight_versions or tape.routed_experts:
            experts_start = self.experts_start or 0
            extras = Extras(tape.supplied, tape.weight_versions, tape.routed_experts, experts_start)
        json = b"".join([run.json for run in (*self._new_runs, Run.of(tape.ids))])
        turn = Turn(
            node=episode.node_for(json, self._after),
            reply=reply,
            start=start,
            logprobs=tape.logprobs.tobytes(),
            finish_reason=reason,
            request_id=request_id,
            media=prompt.media,
            extras=extras,
            follows=self._follows,
            twin=None,
            asked=self._asked,
            request=self._number,
            choice=choice,
            reasoning=gist.reasoning,
            call_ids=gist.call_ids,
        )
        episode.add(turn, digest(self._keys + gist.key), self._after, self._cause)

    def _shape(self, ids: list[int], said: Said, reasoning: str, is_shown: bool) -> ReplyShape:
        """`reasoning` is the reply's own, which is empty unless the client `is_shown` it."""
        core = self._episode.core
        markers = self._markers
        end = core.spelling(ids[-1]) if ids[-1] < core.vocab_size else ""
        closer = markers.reasoning_closer
        if closer in core.added_ids:
            has_closer = core.added_ids[closer] in ids
        else:
            has_closer = closer in core.vocabulary().decode(ids, False)
        return ReplyShape(
            end=end if end in markers.end_tokens else "",
            call_count=len(said.calls),
            has_reasoning=bool(reasoning.strip()) if is_shown else has_closer,
            has_closer=has_closer,
        )

    def _placeholder(self, said: Said, shape: ReplyShape) -> bytes:
        """It has each part of the reply, so that an outline shows if the template removes one."""
        episode = self._episode
        words = episode.words
        begun = self._begun_placeholder
        follows_template = not episode.options.keep_history
        message: dict[str, object] = {"role": "assistant", "content": begun.content + words.last}
        if follows_template and (begun.reasoning or shape.has_reasoning):
            message["reasoning"] = begun.reasoning + words.thought * shape.has_reasoning
        if not said.calls:
            return episode.shared(_encode(message))
        calls = [(call_id, name) for call_id, name, _ in said.calls]
        if not (follows_template or self._markers.parallel_calls):
            calls = calls[:1]  # Otherwise the template would write a result between two calls.
        has_text = follows_template and bool(said.content.strip())
        message["content"] = begun.content + words.other if has_text else ""
        message["tool_calls"] = words.calls(calls)
        return _encode(message)


def _cause(gists: list[Gist], returned: list[Turn]) -> Cause:
    """Why a prompt that the template would let go on may yet begin another sequence."""
    if returned or any(gist.role == "assistant" for gist in gists):
        return "edit"
    return "new_conversation"


class _Decoded(Sequence[str]):
    """A prompt's one piece of text, which is decoded only if somebody reads it."""

    def __init__(self, core: Core, runs: list[Run]) -> None:
        self._core = core
        self._runs = runs

    def __len__(self) -> int:
        return 1

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[str]: ...
    def __getitem__(self, index: int | slice) -> str | Sequence[str]:
        return [self._core.vocabulary().decode(join_ids(self._runs), False)][index]
