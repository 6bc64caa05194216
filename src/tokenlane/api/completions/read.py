"""A chat or completion body as a `GenerationRequest`, for generation, render and derender alike."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Annotated, Any, Literal

from msgspec import Meta

from tokenlane.api.fields import (
    GRAMMAR_KINDS,
    Alternatives,
    Body,
    Count,
    Object,
    Penalty,
    Positive,
    RawListOrNull,
    RawObject,
    Temperature,
    TokenId,
    TopK,
    TopP,
)
from tokenlane.api.translation import read_chat_fields
from tokenlane.errors import InvalidInput
from tokenlane.generation.request import (
    Fit,
    GenerationRequest,
    Grammar,
    SamplingOptions,
    Texts,
)
from tokenlane.reply.detokenizer import Stops

# A count, or -1 for as many as there is room for.
CountOrAll = Annotated[int, Meta(ge=-1, le=2**31)]
_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
_FOR_OTHER_SERVERS = (
    "kv_transfer_params",
    "ec_transfer_params",
    "best_of",
    "use_beam_search",
    "audio",
    "modalities",
    "web_search_options",
    "logprob_token_ids",
    "return_tokens_as_token_ids",
    "return_token_offsets",
    "vllm_xargs",
)
# Most bodies have none of these fields, which one comparison shows.
_RARE = ("response_format", "structured_outputs", *_GUIDED, *_FOR_OTHER_SERVERS)
_rare_fields = attrgetter(*_RARE)
_NONE_GIVEN = (None,) * len(_RARE)


class GenerationBody(Body, kw_only=True):
    """What chat and completion requests have in common."""

    min_tokens: Count = 0
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[TokenId] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    bad_words: list[str] | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[TokenId] | None = None
    prompt_logprobs: Count | None = None
    thinking_token_budget: CountOrAll | None = None
    response_format: Object | None = None
    structured_outputs: Object | None = None
    # Older names for the kinds of `structured_outputs`.
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None
    stream: bool | None = False
    stream_options: Object | None = None
    return_token_ids: bool | None = None
    return_token_offsets: bool | None = None
    truncate_prompt_tokens: CountOrAll | None = None
    truncation_side: Literal["left", "right"] | None = None
    request_id: str | None = None
    cache_salt: str | None = None
    priority: int = 0
    # The rest would change a reply elsewhere, so generation refuses them.
    kv_transfer_params: Object | None = None
    ec_transfer_params: Object | None = None
    best_of: Any = None
    use_beam_search: Any = None
    audio: Any = None
    modalities: Any = None
    web_search_options: Any = None
    logprob_token_ids: Any = None
    return_tokens_as_token_ids: Any = None
    vllm_xargs: Any = None


class ChatRequest(GenerationBody, kw_only=True):
    messages: list[RawObject]
    tools: RawListOrNull = None
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool | None = True
    include_reasoning: bool = True
    reasoning_effort: str | None = None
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
    # These would change the prompt or the answer elsewhere. They are read only to be refused.
    echo: Any = None
    functions: Any = None
    function_call: Any = None
    mm_processor_kwargs: Any = None

    def __post_init__(self) -> None:
        if self.functions or self.function_call:
            raise ValueError("functions and function_call are retired. Use tools and tool_choice")
        if self.mm_processor_kwargs:
            raise ValueError("mm_processor_kwargs is not supported. Resize the image instead")


class CompletionRequest(GenerationBody, kw_only=True):
    prompt: str | list[str | TokenId | list[TokenId]]
    max_tokens: Count | None = 16
    add_special_tokens: bool = True
    logprobs: Alternatives | None = None
    echo: bool | None = False
    suffix: str | None = None


def read_chat(body: ChatRequest, size: int) -> GenerationRequest:
    """`size` is the body's, in bytes."""
    if body.top_logprobs and not body.logprobs:
        raise InvalidInput("top_logprobs needs logprobs. Set that to true.", param="top_logprobs")
    chat = read_chat_fields(body, size, wants_offsets=bool(body.return_token_offsets))
    fit = Fit(
        max_prompt_tokens=body.max_prompt_tokens,
        overflow=body.overflow,
        truncate=body.truncate_prompt_tokens,
        side=body.truncation_side or "left",
    )
    has_rare = body.echo or _rare_fields(body) != _NONE_GIVEN
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    budget = body.thinking_token_budget
    return GenerationRequest(
        model=body.model,
        input=chat,
        fit=fit,
        n=body.n or 1,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        sampling=_sampling(body, logprobs, body.prompt_logprobs),
        stops=_stops(body),
        bad_words=body.bad_words,
        grammars=tuple(_grammars(body)) if has_rare else (),
        single_call=body.parallel_tool_calls is False,
        include_reasoning=body.include_reasoning,
        thinking_budget=None if budget == -1 else budget,
        priority=body.priority,
        for_other_servers=_for_other_servers(body) if has_rare else None,
    )


def read_completion(body: CompletionRequest, size: int) -> GenerationRequest:
    if body.suffix:
        raise InvalidInput("suffix is not supported. Leave it out.", param="suffix")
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
    return GenerationRequest(
        model=body.model,
        input=texts,
        fit=Fit(truncate=body.truncate_prompt_tokens, side=body.truncation_side or "left"),
        n=body.n or 1,
        max_tokens=body.max_tokens,
        sampling=_sampling(body, body.logprobs, prompt_logprobs),
        stops=_stops(body),
        bad_words=body.bad_words,
        grammars=tuple(_grammars(body)),
        priority=body.priority,
        for_other_servers=_for_other_servers(body),
    )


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


def _sampling(
    body: ChatRequest | CompletionRequest, logprobs: int | None, prompt_logprobs: int | None
) -> SamplingOptions:
    return SamplingOptions(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        min_p=body.min_p,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        seed=body.seed,
        logit_bias=body.logit_bias,
        allowed_token_ids=body.allowed_token_ids,
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
    )


def _stops(body: ChatRequest | CompletionRequest) -> Stops:
    return Stops(
        stop=body.stop or None,
        stop_token_ids=body.stop_token_ids,
        min_tokens=body.min_tokens,
        include_stop_str_in_output=body.include_stop_str_in_output,
        ignore_eos=body.ignore_eos,
        skip_special_tokens=body.skip_special_tokens,
    )


def _grammars(body: ChatRequest | CompletionRequest) -> Iterator[Grammar]:
    if body.response_format and (grammar := _response_format(body.response_format)):
        yield grammar
    for key, source in (body.structured_outputs or {}).items():
        if key in GRAMMAR_KINDS and _is_given(source):
            yield Grammar(GRAMMAR_KINDS[key], source, "structured_outputs")
    for name in _GUIDED:
        if _is_given(source := getattr(body, name)):
            yield Grammar(GRAMMAR_KINDS[name.removeprefix("guided_")], source, name)


def _response_format(given: Object) -> Grammar | None:
    match given:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return Grammar("json_object", True, "response_format")
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)} as named}:
            strict = named.get("strict") is True
            return Grammar("json_schema", schema, "response_format", strict, not strict)
    raise InvalidInput(
        'response_format must have the type "text", "json_object", or "json_schema" with a '
        '"json_schema" that has a "schema".',
        param="response_format",
    )


def _for_other_servers(body: ChatRequest | CompletionRequest) -> Object:
    given = {name: getattr(body, name) for name in _FOR_OTHER_SERVERS}
    if isinstance(body, ChatRequest):
        given["echo"] = body.echo
    else:
        given["thinking_token_budget"] = body.thinking_token_budget
    given["structured_outputs"] = {
        key: value
        for key, value in (body.structured_outputs or {}).items()
        if key not in GRAMMAR_KINDS and _is_given(value)
    }
    # These values ask for nothing that we do not do.
    usual = {
        "best_of": body.n or 1,
        "modalities": ["text"],
        "vllm_xargs": {},
        "structured_outputs": {},
    }
    return {
        name: value
        for name, value in given.items()
        if _is_given(value) and value != usual.get(name)
    }


def _is_given(value: object) -> bool:
    return value is not None and value is not False
