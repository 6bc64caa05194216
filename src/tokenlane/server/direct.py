"""A chat request that comes from Python: read as the route reads it, and answered as objects."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tokenlane.api.completions.read import ChatRequest, read_chat
from tokenlane.api.json_parts import encode
from tokenlane.api.reading import Reader, Unread
from tokenlane.api.route import Call, plan_generation
from tokenlane.errors import InvalidInput
from tokenlane.generation.episodes.episode import Episode
from tokenlane.generation.model import ServedModel
from tokenlane.generation.plan import Plan
from tokenlane.generation.updates import Receiver, Score, Scores, Update
from tokenlane.plain import check_strings, plain_copy
from tokenlane.prompt import Prompt
from tokenlane.reply.events import BlockStart, Delta, Transcript, call_delta, message_of, text_delta

Object = dict[str, Any]
_BODIES = Reader[ChatRequest](ChatRequest)


@dataclass(frozen=True, kw_only=True)
class ChatReply:
    """What `ChatModel.chat` gives."""

    # As `ReplyStream.message`. It can go into the next request's messages as it is.
    message: dict[str, Any]
    finish_reason: str
    stop_reason: str | int | None
    # What the engine was given, and what it sampled.
    prompt: Prompt
    ids: list[int]
    # One for each id, with `logprobs=True`. With `top_logprobs`, also the best ids at each place.
    logprobs: list[float] | None = field(repr=False)
    top_logprobs: list[dict[int, float]] | None = field(repr=False)
    # With `prompt_logprobs`: for each id of the prompt but the first, its own and the best.
    prompt_logprobs: list[dict[int, float]] | None = field(repr=False)
    # How many of the prompt's ids the engine had in its cache, if it says.
    cached_tokens: int | None
    # The other replies, if `n` was over 1.
    alternatives: tuple["ChatReply", ...] = ()


class DirectCall:
    def __init__(
        self,
        model: ServedModel,
        messages: Sequence[object],
        fields: Object,
        find_episode: Callable[[], Episode] | None,
    ) -> None:
        """The values are copied and checked at once."""
        self._model = model
        self._find_episode = find_episode
        self._call = Call(model, [])
        body, size = _body({"messages": messages, **fields})
        self._call.request_id = body.request_id or self._call.request_id
        self.request = read_chat(body, size)

    async def reply(self, receiver: "_Folds | None" = None) -> ChatReply:
        model = self._model
        call = self._call
        if self._find_episode:
            call.episode = self._find_episode()
        plan = await plan_generation(call, self.request)
        receiver = receiver or _Folds()
        await model.generation(plan, call.trace_headers(), receiver).run()
        first, *others = [receiver.folds[index].reply(plan) for index in range(self.request.n)]
        return replace(first, alternatives=tuple(others))


class ChatStream:
    """The deltas of one reply, as `ReplyStream` gives them. Get one from `ChatModel.stream`."""

    def __init__(self, request: DirectCall) -> None:
        if request.request.n > 1:
            raise InvalidInput("A stream has one reply. Leave n out, or use chat.", param="n")
        # The generator does not refer to the stream, so it is closed as soon as that is dropped.
        self._replies: list[ChatReply] = []
        self._deltas = _deltas(request, self._replies)

    @property
    def reply(self) -> ChatReply | None:
        """The whole reply, once the last delta has been read."""
        return self._replies[0] if self._replies else None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> dict[str, Any]:
        return await anext(self._deltas)

    async def aclose(self) -> None:
        """Cancel the engine's work, and wait until that is done."""
        await self._deltas.aclose()


class _Folds(Receiver):
    def __init__(self) -> None:
        self.folds: defaultdict[int, _Fold] = defaultdict(_Fold)

    def take(self, update: Update) -> None:
        if update.error:
            raise update.error
        self.folds[update.choice].add(update)


class _Deltas(_Folds):
    """The engine's stream waits while a delta is unread, as it does for a client."""

    is_streaming = True

    def __init__(self) -> None:
        super().__init__()
        self.waiting: deque[Object] = deque()
        self.has_news = asyncio.Event()
        self.is_read = asyncio.Event()

    def take(self, update: Update) -> None:
        super().take(update)
        for event in update.events:
            if type(event) is Delta:
                self.waiting.append(text_delta(event.block, event.text))
            elif type(event) is BlockStart and event.block.kind == "call":
                self.waiting.append(call_delta(event.block))
        self.is_behind = bool(self.waiting) and not update.finish

    async def catch_up(self) -> None:
        self.is_read.clear()
        self.has_news.set()
        await self.is_read.wait()
        self.is_behind = False


async def _deltas(request: DirectCall, replies: list[ChatReply]) -> AsyncGenerator[Object, None]:
    deltas = _Deltas()
    work = asyncio.create_task(request.reply(deltas))
    work.add_done_callback(lambda _: deltas.has_news.set())
    try:
        while deltas.waiting or not work.done():
            if deltas.waiting:
                yield deltas.waiting.popleft()
                continue
            deltas.has_news.clear()
            deltas.is_read.set()
            await deltas.has_news.wait()
        replies.append(work.result())
    finally:
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)


class _Fold:
    def __init__(self) -> None:
        self._transcript = Transcript()
        self._ids: list[int] = []
        self._scores: list[Sequence[Score]] = []
        self._prompt_scores: Scores = ()
        self._cached_tokens: int | None = None

    def add(self, update: Update) -> None:
        self._transcript.add(update.events)
        self._ids += update.ids
        self._scores += update.scores
        self._prompt_scores = self._prompt_scores or update.prompt_scores
        if update.cached_tokens is not None:
            self._cached_tokens = update.cached_tokens

    def reply(self, plan: Plan) -> ChatReply:
        finish = self._transcript.finish
        assert finish
        count = plan.request.sampling.logprobs
        return ChatReply(
            message=message_of(self._transcript),
            finish_reason=finish.reason,
            stop_reason=finish.stop_reason,
            prompt=plan.prompts[0].prompt,
            ids=self._ids,
            logprobs=None if count is None else [scores[0].logprob for scores in self._scores],
            top_logprobs=_by_id([scores[1:] for scores in self._scores]) if count else None,
            prompt_logprobs=_by_id(self._prompt_scores[1:]) if self._prompt_scores else None,
            cached_tokens=self._cached_tokens,
        )


def _by_id(places: Scores) -> list[dict[int, float]]:
    return [{score.token_id: score.logprob for score in scores} for scores in places]


def _body(fields: Object) -> tuple[ChatRequest, int]:
    """The body and its size. A field that nobody defines is most likely a misspelt keyword."""
    plain = {name: plain_copy(value, name) for name, value in fields.items()}
    unread = Unread()
    try:
        json = encode(plain)
        body = _BODIES.read(json, unread)
    except InvalidInput:
        raise
    except ValueError as error:
        for name, value in plain.items():
            check_strings(value, name)
        raise InvalidInput(f"The request is not valid: {error!s:.300}.") from None
    for name in unread.ignored:
        raise InvalidInput(f"A chat request has no field {name}. Leave it out.", param=name)
    if body.stream:
        raise InvalidInput("Leave stream out, and call `stream` for one.", param="stream")
    body.for_other_servers = unread.for_other_servers
    return body, len(json)
