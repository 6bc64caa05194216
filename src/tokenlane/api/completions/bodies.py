"""The bodies of requests."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenlane.api.fields import (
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

# A count, or -1 for as many as there is room for.
CountOrAll = Annotated[int, Meta(ge=-1, le=2**31)]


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


class NamedFunction(Struct):
    name: str


class AllowedTool(Struct):
    function: NamedFunction


class AllowedTools(Struct):
    """What a `tool_choice` of the type "allowed_tools" holds."""

    tools: list[AllowedTool]
    mode: Literal["auto", "required"] = "auto"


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
