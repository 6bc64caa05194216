"""A generation's updates as a completion, whole or in chunks."""

import time
from collections.abc import Callable, Sequence

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from tokenlane.api.completions.custom_calls import WholeCustomCalls, reshape_custom_calls
from tokenlane.api.completions.read import ChatRequest, CompletionRequest, StreamOptions
from tokenlane.api.errors import HttpError, error_body, http_error
from tokenlane.api.fields import Object
from tokenlane.api.json_parts import encode, encode_in_parts
from tokenlane.api.logprobs import ChatLogprobs, TextLogprobs, prompt_logprobs
from tokenlane.api.route import Call, Usage, Writer
from tokenlane.generation.plan import Plan
from tokenlane.generation.request import Chat
from tokenlane.generation.updates import Scores, Update
from tokenlane.reply.events import Block, Delta, Transcript, joined_delta, message_of, text_delta

PromptLogprobs = list[dict[int, Object] | None]
# Most chunks differ only in their text. This keeps its place while the rest is written, once.
_PLACE = "the text"


class Choice(Struct, kw_only=True):
    index: int
    message: Object | UnsetType = UNSET
    delta: Object | UnsetType = UNSET
    text: str | UnsetType = UNSET
    logprobs: Object | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class Completion(Struct, kw_only=True):
    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: Object | None = None
    kv_transfer_params: Object | UnsetType | None = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
    dropped_messages: tuple[int, ...] | UnsetType = UNSET


class Fold:
    """Updates of one reply: all of them for a whole answer, and a few for a chunk."""

    def __init__(self, logprobs: ChatLogprobs | TextLogprobs | None) -> None:
        self.logprobs = logprobs
        self.prompt_scores: Scores = ()
        self._transcript = Transcript()
        self._ids: list[int] = []

    def add(self, update: Update) -> None:
        self._transcript.add(update.events)
        self._ids += update.ids
        self.prompt_scores = self.prompt_scores or update.prompt_scores
        if self.logprobs:
            self.logprobs.add(update.scores)

    def choice(self, index: int, *, with_ids: bool) -> Choice:
        """The caller adds the message, the delta or the text."""
        choice = Choice(index=index)
        if finish := self._transcript.finish:
            choice.finish_reason = finish.reason
            choice.stop_reason = finish.stop_reason
        if self.logprobs:
            choice.logprobs = self.logprobs.as_json()
        if with_ids:
            choice.token_ids = self._ids
        return choice

    def message(self) -> Object:
        message = message_of(self._transcript)
        if not message["tool_calls"]:
            del message["tool_calls"]
        message["refusal"] = None
        return message

    def delta(self) -> Object:
        return joined_delta(self._transcript)

    def text(self) -> str:
        return self._transcript.text_of("content")


def usage_json(usage: Usage) -> Object:
    json: Object = {
        "prompt_tokens": usage.prompt_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "completion_tokens": usage.completion_tokens,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
    if usage.cached_tokens is not None:
        json["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
    return json


class CompletionWriter(Writer):
    """`echoes` has the text that each prompt's replies begin with, if there is such."""

    def __init__(
        self,
        call: Call,
        body: ChatRequest | CompletionRequest,
        plan: Plan,
        echoes: Sequence[str] = (),
    ) -> None:
        self._usage = call.usage
        self._body = body
        self._plan = plan
        self._echoes = echoes
        self._is_chat = isinstance(body, ChatRequest)
        self._id = completion_id(call, body)
        self._model = plan.adapter or call.model.name
        self._created = int(time.time())
        self._with_ids = bool(body.return_token_ids or plan.facts.tokenizer is None)
        self._is_scored = plan.request.sampling.logprobs is not None
        options = body.stream_options or StreamOptions()
        if call.model.settings.always_streams_usage:
            options = StreamOptions(include_usage=True, continuous_usage_stats=True)
        self._ends_with_usage = bool(options.include_usage)
        self._counts_always = self._ends_with_usage and bool(options.continuous_usage_stats)
        source = plan.request.input
        self._custom_tools = source.input_patterns if isinstance(source, Chat) else {}
        self._custom_calls: dict[int, WholeCustomCalls] = {}
        self._has_plain_chunks = not (
            self._with_ids or self._is_scored or self._counts_always or self._custom_tools
        )
        # The latest fold of each choice that has begun.
        self._folds: dict[int, Fold] = {}
        # For a choice and a block, the bytes before and after the text of a plain chunk.
        self._frames: dict[object, list[bytes]] = {}
        self._error: HttpError | None = None

    def add(self, update: Update) -> None:
        fold = self._folds.get(update.choice) or self._next_fold(update)
        fold.add(update)

    def whole(self) -> Completion:
        choices = [self._choice(index, is_first=True) for index in sorted(self._folds)]
        completion = self._completion(choices, is_first=True)
        completion.usage = usage_json(self._usage)
        return completion

    def stream(self, update: Update) -> bytes:
        events = update.events
        is_first = update.choice not in self._folds
        if self._has_plain_chunks and len(events) == 1 and not is_first:
            event = events[0]
            if type(event) is Delta:
                return encode(event.text).join(self._frame(update.choice, event.block))
        if update.error:
            self._error = self._error or http_error(update.error)
        if self._custom_tools:
            calls = self._custom_calls.setdefault(
                update.choice, WholeCustomCalls(self._custom_tools)
            )
            update = replace(update, events=calls.pass_on(events))
        begins_stream = not self._folds
        self._next_fold(update).add(update)
        chunk = self._completion([self._choice(update.choice, is_first)], begins_stream)
        if self._counts_always:
            chunk.usage = usage_json(self._usage)
        return _event(chunk)

    def text_writer(self, block: Block) -> Callable[[str], bytes] | None:
        if not self._has_plain_chunks:
            return None
        frame = self._frame(0, block)
        return lambda text: encode(text).join(frame)

    def end_stream(self) -> bytes:
        """Clients raise only on an event of its own, so an error follows all the choices."""
        end = _event(error_body(self._error)) if self._error else b""
        if self._ends_with_usage:
            chunk = self._completion([], is_first=False)
            chunk.usage = usage_json(self._usage)
            end += _event(chunk)
        return end + b"data: [DONE]\n\n"

    def _frame(self, index: int, block: Block) -> list[bytes]:
        if frame := self._frames.get((index, block)):
            return frame
        choice = Choice(index=index)
        if self._is_chat:
            choice.delta = text_delta(block, _PLACE)
        else:
            choice.text = _PLACE
        chunk = _event(self._completion([choice], is_first=False))
        frame = self._frames[index, block] = chunk.rsplit(encode(_PLACE), 1)
        return frame

    def _next_fold(self, update: Update) -> Fold:
        logprobs: ChatLogprobs | TextLogprobs | None = None
        if self._is_scored and self._is_chat:
            logprobs = ChatLogprobs()
        elif self._is_scored:
            last = self._folds.get(update.choice)
            goes_on = last and last.logprobs
            logprobs = TextLogprobs(goes_on.offset if isinstance(goes_on, TextLogprobs) else 0)
            if self._echoes and update.prompt_scores:
                logprobs.add_prompt(update.prompt_scores)
                logprobs.offset = len(self._echoes[update.choice // self._plan.request.n])
        fold = self._folds[update.choice] = Fold(logprobs)
        return fold

    def _choice(self, index: int, is_first: bool) -> Choice:
        fold = self._folds[index]
        choice = fold.choice(index, with_ids=self._with_ids)
        if self._is_chat:
            if not self._body.stream:
                choice.message = fold.message()
            elif is_first:
                choice.delta = {"role": "assistant", **fold.delta()}
            else:
                choice.delta = fold.delta()
            if self._custom_tools:
                reshape_custom_calls(choice.message or choice.delta or {}, self._custom_tools)
            return choice
        choice.text = fold.text()
        if is_first:
            prompt_index = index // self._plan.request.n
            if self._echoes:
                choice.text = self._echoes[prompt_index] + choice.text
            if self._body.return_token_ids:
                choice.prompt_token_ids = self._plan.prompts[prompt_index].prompt.ids
            if self._body.prompt_logprobs is not None:
                choice.prompt_logprobs = prompt_logprobs(fold.prompt_scores)
        return choice

    def _completion(self, choices: list[Choice], is_first: bool) -> Completion:
        completion = Completion(
            id=self._id,
            object=object_name(is_chat=self._is_chat, is_chunk=bool(self._body.stream)),
            created=self._created,
            model=self._model,
            choices=choices,
        )
        if is_first and self._is_chat:
            prompt = self._plan.prompts[0].prompt
            if self._with_ids:
                completion.prompt_token_ids = prompt.ids
            if prompt.dropped:
                completion.dropped_messages = prompt.dropped
            if self._body.prompt_logprobs is not None:
                scores = self._folds[choices[0].index].prompt_scores
                completion.prompt_logprobs = prompt_logprobs(scores)
        return completion


def completion_id(call: Call, body: ChatRequest | CompletionRequest) -> str:
    prefix = "chatcmpl" if isinstance(body, ChatRequest) else "cmpl"
    return f"{prefix}-{body.request_id or call.request_id}"


def object_name(*, is_chat: bool, is_chunk: bool) -> str:
    if not is_chat:
        return "text_completion"
    return "chat.completion.chunk" if is_chunk else "chat.completion"


def _event(value: object) -> bytes:
    return b"data: %b\n\n" % b"".join(encode_in_parts(value))
