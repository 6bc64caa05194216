"""A chat or completion body as a `GenerationRequest`, for generation, render and derender alike."""

from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from tokenlane.api.chat_fields import read_chat_fields
from tokenlane.api.fields import (
    Alternatives,
    Count,
    CountOrAll,
    Object,
    Positive,
    RawListOrNull,
    RawObject,
    TokenId,
)
from tokenlane.api.reading import Fields, NoEffect, empty_or, refusing, refusing_to_generate
from tokenlane.api.sampling import AnswerFormat, SamplingFields, request_of
from tokenlane.errors import InvalidInput
from tokenlane.generation.request import Chat, Fit, GenerationRequest, Texts, with_thinking


class StreamOptions(Fields, omit_defaults=True):
    refused = refusing("include_internal_content")

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: NoEffect = None


class GenerationBody(SamplingFields, kw_only=True):
    """What chat and completion requests have in common."""

    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    best_of: int | None = None
    prompt_logprobs: Count | None = None
    response_format: AnswerFormat | None = None
    stream_options: StreamOptions | None = None
    return_token_offsets: bool | None = None
    truncate_prompt_tokens: CountOrAll | None = None
    truncation_side: Literal["left", "right"] | None = None
    request_id: str | None = None

    length_penalty: NoEffect = None
    routed_experts_prompt_start: NoEffect = None
    routed_experts_start_len: NoEffect = None


class ChatThinking(Fields):
    """As SGLang takes it, under the name `thinking` or `reasoning`."""

    type: Literal["enabled", "disabled", "adaptive"] | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: Count | None = None


class ChatRequest(GenerationBody, kw_only=True):
    refused = (
        SamplingFields.refused
        | refusing("moderation", "task")
        | refusing("functions", advice="It is retired. Use tools.")
        | refusing(
            "function_call", advice="It is retired. Use tool_choice.", unless=empty_or("none")
        )
        | refusing_to_generate("audio", "echo")
        | refusing_to_generate("modalities", unless=empty_or(["text"]))
        # An empty object asks for a search with the usual options.
        | refusing_to_generate("web_search_options", unless=lambda value: value is False)
    )

    messages: list[RawObject]
    tools: RawListOrNull = None
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool | None = True
    include_reasoning: bool = True
    reasoning_effort: str | None = None
    thinking: ChatThinking | bool | None = None
    reasoning: ChatThinking | bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Object | None = None
    documents: list[Object] | None = None
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    max_prompt_tokens: Positive | None = None
    overflow: Literal["error", "drop_oldest"] = "error"
    logprobs: bool | None = False
    top_logprobs: Alternatives | None = None

    metadata: NoEffect = None
    safety_identifier: NoEffect = None
    store: NoEffect = None
    prediction: NoEffect = None
    prompt_cache_key: NoEffect = None
    prompt_cache_options: NoEffect = None
    prompt_cache_retention: NoEffect = None
    verbosity: NoEffect = None
    stream_reasoning: NoEffect = None
    sampling_logprobs_mode: NoEffect = None
    return_flat_raw_sampling_mask_b64: NoEffect = None
    return_flat_raw_top_logprobs_b64: NoEffect = None
    use_audio_in_video: NoEffect = None
    video_config: NoEffect = None


class CompletionRequest(GenerationBody, kw_only=True):
    refused = SamplingFields.refused | refusing("suffix", "prompt_embeds")

    prompt: str | list[str | TokenId | list[TokenId]]
    max_tokens: Count | None = 16
    add_special_tokens: bool = True
    logprobs: Alternatives | None = None
    echo: bool | None = False


def read_chat(body: ChatRequest, size: int) -> GenerationRequest:
    """`size` is the body's, in bytes."""
    if body.top_logprobs and not body.logprobs:
        raise InvalidInput("top_logprobs needs logprobs. Set that to true.", param="top_logprobs")
    chat = read_chat_fields(body, size, wants_offsets=bool(body.return_token_offsets))
    budget = None
    for thinking in (body.reasoning, body.thinking):
        if isinstance(thinking, bool):
            thinking = ChatThinking(enabled=thinking)
        if thinking:
            chat = _with_thinking(chat, thinking)
            budget = budget if thinking.budget_tokens is None else thinking.budget_tokens
    fit = Fit(
        max_prompt_tokens=body.max_prompt_tokens,
        overflow=body.overflow,
        truncate=body.truncate_prompt_tokens,
        side=body.truncation_side or "left",
    )
    request = request_of(
        body,
        chat,
        fit,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        n=body.n or 1,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
        grammars=body.response_format.grammars("response_format") if body.response_format else (),
        single_call=body.parallel_tool_calls is False,
        include_reasoning=body.include_reasoning,
        thinking_budget=budget,
    )
    return _with_fields_for_others(request, body)


def read_completion(body: CompletionRequest, size: int) -> GenerationRequest:
    texts = Texts(
        size=size,
        prompts=prompts_of(body.prompt, "prompt"),
        echo=bool(body.echo),
        add_special_tokens=body.add_special_tokens,
        cache_salt=body.cache_salt,
        wants_offsets=bool(body.return_token_offsets),
    )
    prompt_logprobs = body.prompt_logprobs
    if prompt_logprobs is None and body.echo:
        prompt_logprobs = body.logprobs
    request = request_of(
        body,
        texts,
        Fit(truncate=body.truncate_prompt_tokens, side=body.truncation_side or "left"),
        max_tokens=body.max_tokens,
        n=body.n or 1,
        logprobs=body.logprobs,
        prompt_logprobs=prompt_logprobs,
        grammars=body.response_format.grammars("response_format") if body.response_format else (),
    )
    return _with_fields_for_others(request, body)


def prompts_of(given: Any, param: str) -> list[str | list[int]]:
    """From one text, one list of ids, or a list of either."""
    if isinstance(given, str):
        return [given]
    kinds = set(map(type, given))
    if kinds == {int}:
        return [given]
    if not kinds or int in kinds:
        raise InvalidInput(
            f"{param} must be a text, a list of ids, or a list of at least one of those.",
            param=param,
        )
    return list(given)


def _with_thinking(chat: Chat, thinking: ChatThinking) -> Chat:
    if thinking.effort:
        chat = replace(chat, reasoning_effort=thinking.effort)
    is_on = thinking.type != "disabled" if thinking.type else thinking.enabled
    if is_on is None:
        return chat
    return replace(chat, template_kwargs=with_thinking(chat.template_kwargs, is_on))


def _with_fields_for_others(request: GenerationRequest, body: GenerationBody) -> GenerationRequest:
    """Add the members that render takes, and that generation refuses."""
    more: Object = {}
    if body.best_of and body.best_of > request.n:
        more["best_of"] = body.best_of
    if body.return_token_offsets:
        more["return_token_offsets"] = True
    if request.thinking_budget is not None and isinstance(request.input, Texts):
        more["thinking_token_budget"] = request.thinking_budget
    if not more:
        return request
    return replace(request, for_other_servers={**request.for_other_servers, **more})
