"""`/tokenize` and `/detokenize`."""

from typing import Literal

from msgspec import UNSET, Raw, Struct, UnsetType

from tokenlane.prompt import count_ids, ids_json
from tokenlane.server.routing import Call, Route
from tokenlane.server.wire import Ids, Object, Positive, Request, TokenId, render_options
from tokenlane.service.prompts import Extras, Rendered, Room


class TokenizeRequest(Request, kw_only=True):
    """Has either `prompt` or `messages`."""

    prompt: str | list[str] | None = None
    messages: list[Object] | None = None
    # By default true for a prompt, and false for messages.
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = False
    tools: list[Object] | None = None
    tool_choice: str | Object | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Object | None = None
    documents: list[Object] | None = None
    cache_salt: str | None = None
    max_prompt_tokens: Positive | None = None
    overflow: Literal["error", "drop_oldest"] = "error"

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError('it needs exactly one of "prompt" and "messages"')


class TokenizeResponse(Struct):
    """For a list of prompts, `count`, `tokens` and `token_strs` have an entry for each."""

    count: int | list[int]
    max_model_len: int | None
    tokens: Ids
    token_strs: list[str | list[str]] | None
    dropped_messages: tuple[int, ...] | UnsetType = UNSET


class DetokenizeRequest(Request, kw_only=True):
    tokens: list[TokenId]
    skip_special_tokens: bool = False


class DetokenizeResponse(Struct):
    prompt: str


async def tokenized(call: Call, request: TokenizeRequest) -> list[Rendered]:
    service, special = call.service, request.add_special_tokens
    service.check_model(request.model)
    extras = Extras(
        add_special_tokens=request.messages is None if special is None else special,
        spellings=bool(request.return_token_strs),
    )
    room = Room(max_prompt_tokens=request.max_prompt_tokens, overflow=request.overflow)
    if request.messages is not None:
        options = render_options(request)
        return [await service.chat_prompt(request.messages, options, room, extras, call.body_bytes)]
    texts = request.prompt if isinstance(request.prompt, list) else [request.prompt or ""]
    return await service.text_prompts([*texts], room, extras, call.body_bytes)


async def tokenize(call: Call, request: TokenizeRequest) -> TokenizeResponse:
    """The ids of a text, of a list of texts, or of a chat. The context limit is not applied."""
    service, results = call.service, await tokenized(call, request)
    counts = [count_ids(result.prompt) for result in results]
    call.metrics.prompt_tokens += sum(counts)
    if isinstance(request.prompt, list):
        tokens = b"[%b]" % b",".join(ids_json(result.prompt) for result in results)
        spellings = [result.spellings or [] for result in results]
        return TokenizeResponse(
            counts,
            service.max_model_len,
            Raw(tokens),
            [*spellings] if request.return_token_strs else None,
        )
    prompt, spelt = results[0].prompt, results[0].spellings
    return TokenizeResponse(
        counts[0],
        service.max_model_len,
        Raw(ids_json(prompt)),
        None if spelt is None else [*spelt],
        prompt.dropped or UNSET,
    )


async def detokenize(call: Call, request: DetokenizeRequest) -> DetokenizeResponse:
    """The text of some ids. Special tokens are kept unless asked otherwise."""
    call.service.check_model(request.model)
    text = await call.service.detokenize(request.tokens, request.skip_special_tokens)
    return DetokenizeResponse(text)


ROUTES = [
    Route("POST", "/tokenize", tokenize, TokenizeRequest, TokenizeResponse, quick=True),
    Route("POST", "/detokenize", detokenize, DetokenizeRequest, DetokenizeResponse, quick=True),
]
