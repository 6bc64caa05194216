"""The derender routes: an engine's ids to an OpenAI response, whole or chunk by chunk."""

import time
from collections.abc import Sequence
from typing import Any

from tokenlane.errors import InvalidInput
from tokenlane.pool.pool import run
from tokenlane.server.derender_wire import (
    ChoiceState,
    Derender,
    DerenderChat,
    DerenderCompletion,
    GenerateChoice,
    GenerateResponse,
    Streamed,
    StreamState,
)
from tokenlane.server.render import chat_prompt, completion_prompts
from tokenlane.server.routing import Call, Route
from tokenlane.server.shapes import (
    Choice,
    Completion,
    Scored,
    chat_logprobs,
    message_of,
    text_logprobs,
    usage_of,
)
from tokenlane.server.wire import STOP_OPTIONS, Generation, Object
from tokenlane.service.derender import Progress, Sampled, read_chats, read_texts
from tokenlane.tool_definitions import callable_tools, check_tools

# Reading ids costs this many times what encoding a text of the same size in bytes does.
_WEIGHT = 8


async def derender_chat(call: Call, body: DerenderChat) -> Completion | Streamed:
    """An engine's ids as a chat completion, or with `stream` as its next chunk."""
    request, service = body.chat_request, call.service
    service.check_model(body.model)
    given = [body.generate_response] if body.generate_response else None
    (response,), states = _responses(body, given, "generate_response"), _states(body)
    prompt_ids = body.prompt_token_ids or response.prompt_token_ids or []
    if request and not prompt_ids and _begins(response, states):
        prompt_ids = list((await chat_prompt(call, request)).prompt.ids)
    tools = request and callable_tools(check_tools(request.tools), request.tool_choice)
    template = request and request.chat_template
    if (
        template not in service.info.chat_templates
        and not service.settings.trust_request_chat_template
    ):
        template = None  # The render route has refused it, so it did not make these ids.
    sampled = [_sampled(body, choice, prompt_ids) for choice in response.choices]
    job = (read_chats, sampled, _options(request), tools, template)
    results = await run(service.pool, *job, chars=_WEIGHT * call.body_bytes)
    choices = []
    for choice, (deltas, progress) in zip(response.choices, results, strict=True):
        result = _choice(choice, progress, request)
        result.logprobs = chat_logprobs(_scored(choice, progress)) if choice.logprobs else None
        message = message_of(deltas, request, body.stream)
        if body.stream:
            result.delta = message | {"role": None if choice.index in states else "assistant"}
        else:
            result.message = message | {"role": "assistant"}
        states[choice.index] = ChoiceState(progress.state)
        choices.append(result)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return _answer(call, body, kind, [response], choices, body.prompt_tokens, states)


async def derender_completion(call: Call, body: DerenderCompletion) -> Completion | Streamed:
    """An engine's ids as a completion, or with `stream` as its next chunk."""
    request, service = body.completion_request, call.service
    service.check_model(body.model)
    responses, states = (
        _responses(body, body.generate_responses, "generate_responses"),
        _states(body),
    )
    prompts = await _completion_prompt_ids(call, body, responses)
    pairs = [(c, ids) for one, ids in zip(responses, prompts, strict=True) for c in one.choices]
    sampled = [_sampled(body, choice, ids) for choice, ids in pairs]
    job = (read_texts, sampled, _options(request), bool(request and request.echo))
    results = await run(service.pool, *job, chars=_WEIGHT * call.body_bytes)
    choices: list[Choice] = []
    for (choice, _), (echo, text, progress) in zip(pairs, results, strict=True):
        result = _choice(choice, progress, request)
        state = states.get(choice.index) if body.stream else None
        offset = state.text_offset if state else len(echo)
        if choice.logprobs:
            result.logprobs, offset = text_logprobs(_scored(choice, progress), offset)
        result.text, result.index = echo + text, choice.index if body.stream else len(choices)
        states[choice.index] = ChoiceState(progress.state, offset)
        choices.append(result)
    counts = body.prompt_tokens
    count = sum(counts) if isinstance(counts, list) else counts
    return _answer(call, body, "text_completion", responses, choices, count, states)


def _responses(
    body: Derender, whole: list[GenerateResponse] | None, param: str
) -> list[GenerateResponse]:
    if body.stream:
        whole, param = [body.generate_chunk] if body.generate_chunk else None, "generate_chunk"
    if not whole:
        raise InvalidInput(f"{param} is missing. Send what the engine answered.", param=param)
    if not body.stream and not all(c.token_ids for response in whole for c in response.choices):
        raise InvalidInput(f"Each choice of {param} needs token_ids.", param=param)
    if any(len({c.index for c in one.choices}) < len(one.choices) for one in whole):
        raise InvalidInput(f"Each choice of {param} needs an index of its own.", param=param)
    return whole


def _states(body: Derender) -> dict[int, ChoiceState]:
    return dict(body.stream_state.choices) if body.stream and body.stream_state else {}


def _begins(response: GenerateResponse, states: dict[int, ChoiceState]) -> bool:
    """Only a choice's first chunk needs the prompt."""
    return any(choice.index not in states for choice in response.choices)


async def _completion_prompt_ids(
    call: Call, body: DerenderCompletion, responses: list[GenerateResponse]
) -> list[list[int]]:
    given: Any = body.prompt_token_ids
    request = body.completion_request
    if given:
        given = given if isinstance(given[0], list) else [given]
    elif request and _begins(responses[0], _states(body)):
        given = [list(one.prompt.ids) for one in await completion_prompts(call, request)]
    else:
        given = [response.prompt_token_ids or [] for response in responses]
    if len(given) != len(responses) or not all(isinstance(ids, list) for ids in given):
        raise InvalidInput(
            f"There are {len(given)} prompts for {len(responses)} responses. Send "
            "prompt_token_ids with one list of ids for each response.",
            param="prompt_token_ids",
        )
    return list(given)


def _options(request: Generation | None) -> dict[str, Any]:
    return {name: getattr(request, name) for name in STOP_OPTIONS} if request else {}


def _sampled(body: Derender, choice: GenerateChoice, prompt_ids: list[int]) -> Sampled:
    state = _states(body).get(choice.index)
    return Sampled(
        ids=choice.token_ids or [],
        prompt_ids=prompt_ids,
        finish_reason=choice.finish_reason or (None if body.stream else "stop"),
        stop_reason=choice.stop_reason,
        scored_ids=[score.token_id for scores in choice.scores for score in scores],
        state=state.stream if state else None,
    )


def _choice(choice: GenerateChoice, progress: Progress, request: Generation | None) -> Choice:
    wants_ids = request and request.return_token_ids
    return Choice(
        index=choice.index,
        logprobs=None,
        finish_reason=progress.finish_reason,
        stop_reason=progress.stop_reason,
        token_ids=(choice.token_ids or [])[: progress.taken] if wants_ids else None,
    )


def _scored(choice: GenerateChoice, progress: Progress) -> Scored:
    return [
        [(progress.token_bytes[score.token_id], score.logprob) for score in scores]
        for scores in choice.scores[: progress.taken]
    ]


def _usage(
    body: Derender, responses: Sequence[GenerateResponse], prompt_tokens: int | None
) -> Object | None:
    """The caller's count of the prompt wins over the engine's."""
    first = responses[0]
    if not body.stream:
        sampled = sum(len(c.token_ids or ()) for response in responses for c in response.choices)
    elif first.usage is None or prompt_tokens is None:
        return first.usage
    else:
        sampled = first.counted("completion_tokens")
    if prompt_tokens is None:
        prompt_tokens = sum(response.counted("prompt_tokens") for response in responses)
    details = (first.usage or {}).get("prompt_tokens_details") if len(responses) == 1 else None
    return usage_of(prompt_tokens, sampled) | (
        {"prompt_tokens_details": details} if details else {}
    )


def _answer(
    call: Call,
    body: Derender,
    kind: str,
    responses: Sequence[GenerateResponse],
    choices: list[Choice],
    prompt_tokens: int | None,
    states: dict[int, ChoiceState],
) -> Completion | Streamed:
    first = responses[0]
    completion = Completion(
        id=first.request_id,
        object=kind,
        created=int(time.time()),
        model=call.service.model_name,
        choices=choices,
        usage=_usage(body, responses, prompt_tokens),
        kv_transfer_params=first.kv_transfer_params,
    )
    return Streamed(completion, StreamState(1, states)) if body.stream else completion


_ANSWER = Completion | Streamed
ROUTES = [
    Route("POST", "/v1/chat/completions/derender", derender_chat, DerenderChat, _ANSWER),
    Route("POST", "/v1/completions/derender", derender_completion, DerenderCompletion, _ANSWER),
]
