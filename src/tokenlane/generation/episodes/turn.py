"""One request in an episode: its prompt, and how the replies to it become turns."""

import re
import zlib
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import overload

import msgspec
from msgspec.structs import replace

from tokenlane.chat.bridge import ReplyShape
from tokenlane.chat.media.slots import check_image_count
from tokenlane.generation.episodes.episode import TURN_BYTES, Cause, Episode, Extras, Turn
from tokenlane.generation.episodes.gist import (
    CallIds,
    Gist,
    History,
    Said,
    digest,
    read_history,
    said_in,
)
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
from tokenlane.generation.prompts import PromptLimits, Rendered
from tokenlane.generation.request import Chat, GenerationRequest
from tokenlane.pool.pool import TokenizerPool, run
from tokenlane.prompt import Media, Run, count_ids, join_ids, new_prompt, runs_of
from tokenlane.reply.events import Transcript
from tokenlane.tokenizer.core import Core

# Reading what messages say is about so many times quicker than rendering them.
_READING_SPEEDUP = 8
_TRAILING_ID = re.compile(r'}\s*,\s*"id"\s*:\s*"([A-Za-z0-9]{9})"\s*}')
_encode = msgspec.json.Encoder().encode


async def next_turn(
    episode: Episode, pool: TokenizerPool, chat: Chat, limits: PromptLimits, size: int
) -> "NextTurn":
    """The prompt for a chat, whose work is that of `size` characters. Nothing is recorded yet."""
    reading_size = size if chat.chat_template else size // _READING_SPEEDUP
    history = await run(pool, read_history, chat, chars=reading_size)
    returned = episode.returned(history.gists, chat.continue_final_message)
    resumption = Resumption(
        history.messages,
        _renamed_results(history, returned),
        [turn.reply for turn in returned],
        episode.words,
        episode.options.keep_history,
        _checksum_of_options(chat),
    )
    rendition, markers = await run(pool, resume, chat, limits, resumption, chars=size)
    if rendition.last_mark and returned[-1].reply.mark is None:
        returned[-1].reply = replace(returned[-1].reply, mark=rendition.last_mark)
    return NextTurn(episode, chat, history, returned, resumption.options, rendition, markers)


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
        self._asked = zlib.crc32(b"".join(keys), options)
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
        # `_new` has the prompt's ids, less those of the turn that it goes on from.
        if self._after and (bridge := rendition.bridge):
            self._new = Run.of(bridge.ids)
            self.rendered = self._joined(self._after, bridge.media)
        else:
            # The runs are joined once, both for the engine and for the tree.
            prompt = self.rendered.prompt
            self._new = Run(b"".join([run.json for run in runs_of(prompt)]), count_ids(prompt))
            self.rendered = replace(self.rendered, prompt=new_prompt([self._new], like=prompt))
        # The most that the prompt adds to the episode.
        self.new_bytes = TURN_BYTES + len(self._new.json)
        if media := self.rendered.prompt.media:
            self.new_bytes += episode.size_of_new(media)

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
        self._episode.usage.reserved += self.new_bytes

    def end(self) -> None:
        self._episode.running -= 1
        self._episode.usage.reserved -= self.new_bytes
        self._episode.answered_at = monotonic()

    def tape(self, request: GenerationRequest, request_id: str, choice: int) -> Tape:
        return Tape(partial(self._record, request, request_id, choice))

    def _joined(self, after: Turn, new_media: list[Media]) -> Rendered:
        media = (*after.media, *new_media)
        check_image_count(len(media))
        runs = [Run(after.node.json(), after.reply.count), self._new]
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
        written_ids = self._written_ids(tape.ids, gist.call_ids)
        prompt = self.rendered.prompt
        start = count_ids(prompt)
        reply = Returned(
            index=self._index,
            placeholder=self._placeholder(said, shape, written_ids),
            shape=episode.shared(shape),
            count=start + len(tape.ids),
            mark=self._mark,
            options=episode.shared(self._options),
            obstacle=obstacle,
            began_anew=self._cause == "template" and self._after is None,
        )
        extras = None
        if tape.supplied or tape.weight_versions or tape.routed_experts:
            experts_start = self.experts_start or 0
            extras = Extras(tape.supplied, tape.weight_versions, tape.routed_experts, experts_start)
        json = self._new.json + Run.of(tape.ids).json
        turn = Turn(
            node=episode.node_for(json, self._after, self._follows),
            reply=reply,
            start=start,
            logprobs=tape.logprobs.tobytes(),
            finish_reason=reason,
            request_id=request_id,
            media=prompt.media,
            extras=extras,
            follows=self._follows,
            twin=None,
            request=self._number,
            choice=choice,
            reasoning=gist.reasoning,
            call_ids=gist.call_ids,
            written_ids=written_ids,
        )
        episode.add(turn, digest(self._keys + gist.key), self._asked, self._after, self._cause)

    def _shape(self, ids: list[int], said: Said, reasoning: str, is_shown: bool) -> ReplyShape:
        """`reasoning` is the reply's own, which is empty unless the client `is_shown` it."""
        core = self._episode.core
        markers = self._markers
        end = core.spelling(ids[-1]) if ids[-1] < core.vocab_size else ""
        closer = markers.reasoning_closer
        if closer in core.added_ids:
            has_closer = core.added_ids[closer] in ids
        else:
            has_closer = closer in _text_of(core, ids)
        return ReplyShape(
            end=end if end in markers.end_tokens else "",
            call_count=len(said.calls),
            has_reasoning=bool(reasoning.strip()) if is_shown else has_closer,
            has_closer=has_closer,
        )

    def _written_ids(self, ids: list[int], given: CallIds) -> CallIds:
        """An id that follows its arguments comes too late for a stream, so the client gets ours."""
        if not (given and self._markers.has_short_call_ids):
            return given
        found = _TRAILING_ID.findall(_text_of(self._episode.core, ids))
        return tuple(found) if len(found) == len(given) else given

    def _placeholder(self, said: Said, shape: ReplyShape, call_ids: CallIds) -> bytes:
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
        calls = list(zip(call_ids, [name for _, name, _ in said.calls], strict=True))
        if not (follows_template or self._markers.parallel_calls):
            calls = calls[:1]  # Otherwise the template would write a result between two calls.
        has_text = follows_template and bool(said.content.strip())
        message["content"] = begun.content + words.other if has_text else ""
        message["tool_calls"] = words.calls(calls)
        return _encode(message)


def _renamed_results(history: History, returned: list[Turn]) -> dict[int, dict[int, str | None]]:
    """For each reply whose calls the client has renamed, the model's own id for each result."""
    gists = history.gists
    renamed: dict[int, dict[int, str | None]] = {}
    for turn in returned:
        given = gists[turn.reply.index].call_ids
        if given == turn.written_ids or not turn.written_ids:
            continue
        results = renamed[turn.reply.index] = {}
        # A client may give several calls the same id, or none.
        waiting = list(zip(given, turn.written_ids, strict=True))
        for index in range(turn.reply.index + 1, len(gists)):
            gist = gists[index]
            if gist.role == "assistant":
                break
            pair = next((pair for pair in waiting if pair[:1] == gist.call_ids), None)
            if pair:
                waiting.remove(pair)
                results[index] = pair[1]
    return renamed


def _checksum_of_options(chat: Chat) -> int:
    """Of all that shapes a prompt besides its messages."""
    options = [chat.tool_choice, chat.reasoning_effort, chat.template_kwargs, chat.chat_template]
    return zlib.crc32(
        chat.tools if chat.tools and chat.has_tools else b"", zlib.crc32(repr(options).encode())
    )


def _cause(gists: list[Gist], returned: list[Turn]) -> Cause:
    """Why a prompt that the template would let go on may yet begin another sequence."""
    if returned or any(gist.role == "assistant" for gist in gists):
        return "edit"
    return "new_conversation"


def _text_of(core: Core, ids: list[int]) -> str:
    """A model can sample an id from the padding beyond its vocabulary, which has no text."""
    known = [token_id for token_id in ids if token_id < core.vocab_size]
    return core.vocabulary().decode(known, False)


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
        return [_text_of(self._core, join_ids(self._runs))][index]
