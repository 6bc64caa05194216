"""The request fields that several routes share. Unknown fields are ignored, as in vLLM."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct

from tokenlane.errors import InvalidInput
from tokenlane.service.prompts import Room

Count = Annotated[int, Meta(ge=0, le=2**31)]
Positive = Annotated[int, Meta(ge=1, le=2**31)]
TokenId = Annotated[int, Meta(ge=0)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Object = dict[str, Any]
# A list of ids that is already JSON.
Ids = Annotated[Raw, Meta(extra_json_schema={"type": "array"})]
# The fields of a request that are options of `Detokenizer` and `ReplyStream`.
STOP_OPTIONS = (
    *("stop", "stop_token_ids", "min_tokens"),
    *("include_stop_str_in_output", "ignore_eos", "skip_special_tokens"),
)


class Request(Struct, kw_only=True):
    model: str | None = None


class Generation(Request, kw_only=True):
    """What OpenAI's chat and completion requests have in common, with vLLM's additions."""

    max_tokens: Positive | None = None
    min_tokens: Count = 0
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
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
    response_format: Object | None = None
    structured_outputs: Object | None = None
    stream: bool | None = False
    stream_options: Object | None = None
    return_token_ids: bool | None = None
    return_token_offsets: bool | None = False
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    request_id: str | None = None
    cache_salt: str | None = None
    priority: int = 0
    kv_transfer_params: Object | None = None
    ec_transfer_params: Object | None = None


class ChatRequest(Generation, kw_only=True):
    messages: list[Object]
    tools: list[Object] | None = None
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
    max_completion_tokens: Positive | None = None
    max_prompt_tokens: Positive | None = None
    overflow: Literal["error", "drop_oldest"] = "error"
    logprobs: bool | None = False
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    # These would change the prompt elsewhere. They are read only to be refused.
    functions: Any = None
    function_call: Any = None
    mm_processor_kwargs: Any = None

    def __post_init__(self) -> None:
        if self.functions or self.function_call:
            raise ValueError("functions and function_call are retired. Use tools and tool_choice")
        if self.mm_processor_kwargs:
            raise ValueError("mm_processor_kwargs is not supported. Resize the image instead")
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    def room(self, context: int | None) -> Room:
        return _room(self, context, self.max_prompt_tokens, self.overflow)


class CompletionRequest(Generation, kw_only=True):
    prompt: str | list[str | TokenId | list[TokenId]]
    max_tokens: Positive | None = 16
    add_special_tokens: bool = True
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    echo: bool | None = False
    suffix: str | None = None

    def room(self, context: int | None) -> Room:
        return _room(self, context, None, "error")

    def prompts(self) -> list[str | list[int]]:
        """One text, one list of ids, or a list of either."""
        given: Any = self.prompt
        kinds = set(map(type, given)) if type(given) is list else {int}
        if not kinds or (int in kinds and len(kinds) > 1):
            raise InvalidInput(
                "prompt must be a text, a list of ids, or a list of at least one of those.",
                param="prompt",
            )
        if self.suffix:
            raise InvalidInput("suffix is not supported. Leave it out.", param="suffix")
        return [given] if int in kinds else list(given)


def render_options(request: Any) -> dict[str, Any]:
    """The options of `Renderer.render`, from any request that has the chat fields."""
    variables = request.chat_template_kwargs
    if request.documents is not None:
        variables = {**(variables or {}), "documents": request.documents}
    return {
        "tools": request.tools,
        "tool_choice": request.tool_choice,
        "add_generation_prompt": request.add_generation_prompt,
        "continue_final_message": request.continue_final_message,
        "reasoning_effort": request.reasoning_effort,
        "template_kwargs": variables,
        "chat_template": request.chat_template,
        "cache_salt": request.cache_salt,
    }


def _room(
    request: Generation,
    context: int | None,
    max_prompt_tokens: int | None,
    overflow: Literal["error", "drop_oldest"],
) -> Room:
    return Room(
        context=context,
        reserved=request.max_tokens or 0,
        max_prompt_tokens=max_prompt_tokens,
        overflow=overflow,
        truncate=request.truncate_prompt_tokens,
        side=request.truncation_side or "left",
    )
