"""The derender routes: an engine's ids to an OpenAI response, whole or chunk by chunk."""

import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tokenlane.api.completions.custom_calls import reshape_custom_calls
from tokenlane.api.completions.read import (
    ChatRequest,
    CompletionRequest,
    read_chat,
    read_completion,
)
from tokenlane.api.completions.routes import echoes_of
from tokenlane.api.completions.write import Choice, Completion, Fold, object_name, usage_json
from tokenlane.api.fields import Body, Count, Object, RawObject, TokenId
from tokenlane.api.logprobs import ChatLogprobs, TextLogprobs
from tokenlane.api.route import Call, Route
from tokenlane.chat.messages.conversation import JsonMessages
from tokenlane.errors import InvalidInput
from tokenlane.generation.plan import Plan
from tokenlane.generation.replay import Sampled, replay
from tokenlane.generation.request import Chat, GenerationRequest, Texts
from tokenlane.generation.updates import Update
from tokenlane.prompt import Prompt

MAX_CHOICES = 128
Index = Annotated[int, Meta(ge=0, lt=2**31)]


class GivenScore(Struct):
    token_id: TokenId
    logprob: float


class GivenScores(GivenScore):
    top_logprobs: list[GivenScore] | None = None


_decode_scores = msgspec.json.Decoder(GivenScores).decode


class GivenLogprobs(Struct):
    """Each entry has a `token_id`, a `logprob`, and `top_logprobs` with those two fields."""

    # They stay JSON until they are read, since there can be millions of scores.
    content: list[RawObject] | None = None


class GenerateChoice(Struct):
    index: Index = 0
    token_ids: list[TokenId] | None = None
    finish_reason: str | None = None
    stop_reason: str | TokenId | None = None
    logprobs: GivenLogprobs | None = None

    def scores(self) -> Iterator[list[tuple[int, float]]]:
        """For each id, its own score and then the best."""
        for entry in (self.logprobs and self.logprobs.content) or ():
            try:
                own = _decode_scores(entry)
            except (ValueError, RecursionError) as error:
                raise InvalidInput(f"logprobs is not valid: {error}.", param="logprobs") from None
            yield [(score.token_id, score.logprob) for score in (own, *(own.top_logprobs or ()))]


class GenerateResponse(Struct):
    """A whole response, or one chunk of a stream."""

    choices: Annotated[list[GenerateChoice], Meta(max_length=MAX_CHOICES)]
    request_id: str = ""
    usage: Object | None = None
    prompt_token_ids: list[TokenId] | None = None
    kv_transfer_params: Object | None = None

    def counted(self, name: str) -> int:
        """One of the engine's counts in `usage`, or 0."""
        count = (self.usage or {}).get(name)
        return count if type(count) is int else 0


class ChoiceState(Struct, forbid_unknown_fields=True):
    stream: str
    text_offset: Count = 0


class StreamState(Struct, forbid_unknown_fields=True):
    """Opaque: send it back unchanged with the next chunk."""

    version: Literal[1]
    choices: Annotated[dict[Index, ChoiceState], Meta(max_length=MAX_CHOICES)]


class Derender(Body, kw_only=True):
    stream: bool = False
    generate_chunk: GenerateResponse | None = None
    stream_state: StreamState | None = None


class DerenderChat(Derender, kw_only=True):
    generate_response: GenerateResponse | None = None
    prompt_tokens: Count | None = None
    prompt_token_ids: list[TokenId] | None = None
    chat_request: ChatRequest | None = None


class DerenderCompletion(Derender, kw_only=True):
    """The prompt's count and ids come as lists, one for each response, unless it streams."""

    generate_responses: list[GenerateResponse] | None = None
    prompt_tokens: Count | list[Count] | None = None
    prompt_token_ids: list[TokenId | list[TokenId]] | None = None
    completion_request: CompletionRequest | None = None


class Streamed(Struct):
    chunk: Completion
    stream_state: StreamState


# These stand in where a client does not send its original request.
_ANY_CHAT = GenerationRequest(input=Chat(size=0, messages=JsonMessages()))
_ANY_COMPLETION = GenerationRequest(input=Texts(size=0, prompts=()))
# A chunk has all of these fields, as vLLM's has.
_EMPTY_DELTA = {"role": None, "content": None, "reasoning": None}


async def derender_chat(call: Call, body: DerenderChat) -> Completion | Streamed:
    """An engine's ids as a chat completion, or with `stream` as its next chunk."""
    whole = [body.generate_response] if body.generate_response else None
    replies = _Replies(call, body, whole, "generate_response")
    [response] = replies.responses
    given = body.chat_request
    request = read_chat(given, call.body_bytes) if given else _ANY_CHAT
    custom_tools = request.input.input_patterns if isinstance(request.input, Chat) else {}
    if custom_tools and body.stream:
        raise InvalidInput(
            "A custom tool is not supported in a derendered stream. Derender the whole reply.",
            param="tools",
        )
    prompt_ids = body.prompt_token_ids or response.prompt_token_ids or []
    if not replies.need_prompts:
        plan = await call.model.plan(request, [[]])
    elif given and not prompt_ids:
        plan = await call.model.plan(request)
    else:
        plan = await call.model.plan(request, [prompt_ids])
    choices = []
    for sampled in response.choices:
        is_first = sampled.index not in replies.states
        fold = Fold(ChatLogprobs() if sampled.logprobs else None)
        await replies.read(plan, plan.prompts[0].prompt, sampled, fold)
        choice = fold.choice(sampled.index, with_ids=bool(given and given.return_token_ids))
        if body.stream:
            choice.delta = _EMPTY_DELTA | fold.delta()
            choice.delta["role"] = "assistant" if is_first else None
        else:
            choice.message = fold.message()
            reshape_custom_calls(choice.message, custom_tools)
        choices.append(choice)
    return replies.answer(plan, choices, body.prompt_tokens)


async def derender_completion(call: Call, body: DerenderCompletion) -> Completion | Streamed:
    """An engine's ids as a completion, or with `stream` as its next chunk."""
    replies = _Replies(call, body, body.generate_responses, "generate_responses")
    given = body.completion_request
    request = read_completion(given, call.body_bytes) if given else _ANY_COMPLETION
    plan = await call.model.plan(request, _completion_prompt_ids(body, replies))
    if len(plan.prompts) != len(replies.responses):
        raise _prompts_do_not_match(len(plan.prompts), replies)
    echoes = await echoes_of(call, plan)
    choices: list[Choice] = []
    for at, response in enumerate(replies.responses):
        for sampled in response.choices:
            state = replies.states.get(sampled.index)
            echo = echoes[at] if echoes and not state else ""
            logprobs = TextLogprobs(state.text_offset if state else len(echo))
            fold = Fold(logprobs if sampled.logprobs else None)
            await replies.read(plan, plan.prompts[at].prompt, sampled, fold)
            index = sampled.index if body.stream else len(choices)
            choice = fold.choice(index, with_ids=bool(given and given.return_token_ids))
            choice.text = echo + fold.text()
            choices.append(choice)
            if body.stream:
                replies.states[sampled.index].text_offset = logprobs.offset
    counts = body.prompt_tokens
    return replies.answer(plan, choices, sum(counts) if isinstance(counts, list) else counts)


class _Replies:
    """What the engine answered, and where the stream of each of its choices stands."""

    def __init__(
        self, call: Call, body: Derender, whole: list[GenerateResponse] | None, param: str
    ) -> None:
        call.model.check_model(body.model)
        self._call = call
        self._is_stream = body.stream
        if body.stream:
            chunks = [body.generate_chunk] if body.generate_chunk else None
            self.responses = _checked(chunks, "generate_chunk", needs_ids=False)
        else:
            self.responses = _checked(whole, param, needs_ids=True)
        self.states = dict(body.stream_state.choices) if body.stream and body.stream_state else {}
        # Only a choice's first chunk needs the prompt.
        indices = {choice.index for response in self.responses for choice in response.choices}
        self.need_prompts = not body.stream or not indices <= self.states.keys()

    async def read(self, plan: Plan, prompt: Prompt, given: GenerateChoice, fold: Fold) -> None:
        def deliver(update: Update) -> None:
            self._call.usage.add(update)
            fold.add(update)

        state = self.states.get(given.index)
        sampled = Sampled(
            choice=given.index,
            ids=given.token_ids or [],
            logprobs=given.scores(),
            finish_reason=given.finish_reason or (None if self._is_stream else "stop"),
            stop_reason=given.stop_reason,
            state=state.stream if state else None,
        )
        saved = await replay(plan, prompt, sampled, deliver)
        if self._is_stream:
            self.states[given.index] = ChoiceState(saved)

    def answer(
        self, plan: Plan, choices: list[Choice], prompt_tokens: int | None
    ) -> Completion | Streamed:
        first = self.responses[0]
        is_chat = isinstance(plan.request.input, Chat)
        completion = Completion(
            id=first.request_id,
            object=object_name(is_chat=is_chat, is_chunk=self._is_stream),
            created=int(time.time()),
            model=plan.adapter or self._call.model.name,
            choices=choices,
            usage=self._usage(plan, prompt_tokens),
            kv_transfer_params=first.kv_transfer_params,
        )
        return Streamed(completion, StreamState(1, self.states)) if self._is_stream else completion

    def _usage(self, plan: Plan, prompt_tokens: int | None) -> Object | None:
        """The caller's count of the prompt wins over the engine's, and that over ours."""
        responses = self.responses
        first = responses[0]
        if self._is_stream and (first.usage is None or prompt_tokens is None):
            return first.usage
        usage = self._call.usage
        if prompt_tokens is None:
            counted = sum(response.counted("prompt_tokens") for response in responses)
            prompt_tokens = counted or plan.prompt_tokens
        usage.prompt_tokens = prompt_tokens
        if self._is_stream:
            usage.completion_tokens = first.counted("completion_tokens")
        else:
            sampled = (choice.token_ids or () for each in responses for choice in each.choices)
            usage.completion_tokens = sum(map(len, sampled))
        json = usage_json(usage)
        if self._is_stream:
            del json["completion_tokens_details"]  # A state does not count the reasoning.
        if len(responses) == 1 and (details := (first.usage or {}).get("prompt_tokens_details")):
            json["prompt_tokens_details"] = details
        return json


def _checked(
    responses: list[GenerateResponse] | None, param: str, *, needs_ids: bool
) -> list[GenerateResponse]:
    if not responses:
        raise InvalidInput(f"{param} is missing. Send what the engine answered.", param=param)
    for response in responses:
        choices = response.choices
        if needs_ids and not all(choice.token_ids for choice in choices):
            raise InvalidInput(f"Each choice of {param} needs token_ids.", param=param)
        if len({choice.index for choice in choices}) < len(choices):
            raise InvalidInput(f"Each choice of {param} needs an index of its own.", param=param)
    return responses


def _completion_prompt_ids(body: DerenderCompletion, replies: _Replies) -> list[list[int]] | None:
    """The ids of each response's prompt, or None if they must be made from the request."""
    if not replies.need_prompts:
        return [[]]
    given: Any = body.prompt_token_ids
    if not given:
        if body.completion_request:
            return None
        return [response.prompt_token_ids or [] for response in replies.responses]
    lists: list[list[int]] = given if isinstance(given[0], list) else [given]
    if not all(isinstance(ids, list) for ids in lists):
        raise _prompts_do_not_match(len(lists), replies)
    return lists


def _prompts_do_not_match(count: int, replies: _Replies) -> InvalidInput:
    return InvalidInput(
        f"There are {count} prompts for {len(replies.responses)} responses. Send "
        "prompt_token_ids with one list of ids for each response.",
        param="prompt_token_ids",
    )


_ANSWER = Completion | Streamed
ROUTES = [
    Route("POST", "/v1/chat/completions/derender", derender_chat, DerenderChat, _ANSWER),
    Route("POST", "/v1/completions/derender", derender_completion, DerenderCompletion, _ANSWER),
]
