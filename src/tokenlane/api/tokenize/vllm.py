"""vLLM's body for `/tokenize` and its `/detokenize`, and SGLang's twins of those under `/v1`."""

from typing import Literal

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from tokenlane.api.chat_fields import read_chat_fields
from tokenlane.api.errors import HttpError, error_body
from tokenlane.api.fields import (
    IMAGE_OPTIONS,
    Body,
    IdsOrLists,
    Object,
    Positive,
    RawList,
    RawListOrNull,
    RawObject,
    TokenId,
    id_lists,
)
from tokenlane.api.ignored import name_ignored_in
from tokenlane.api.route import Call, Route
from tokenlane.generation.prompts import PromptLimits, Rendered
from tokenlane.generation.request import Chat, Fit, Texts
from tokenlane.prompt import count_ids, ids_json


class TokenizeRequest(Body, kw_only=True):
    """Has either `prompt` or `messages`."""

    refused = IMAGE_OPTIONS

    prompt: str | list[str] | None = None
    messages: list[RawObject] | None = None
    # By default true for a prompt, and false for messages.
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = False
    tools: RawListOrNull = None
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
    tokens: RawList
    token_strs: list[str | list[str]] | None
    dropped_messages: tuple[int, ...] | UnsetType = UNSET


class DetokenizeRequest(Body, kw_only=True):
    tokens: list[TokenId]
    skip_special_tokens: bool = False


class DetokenizeResponse(Struct):
    prompt: str


async def tokenized(call: Call, body: TokenizeRequest) -> list[Rendered]:
    call.model.check_model(body.model)
    limits = PromptLimits(Fit(max_prompt_tokens=body.max_prompt_tokens, overflow=body.overflow))
    results = await call.model.render(_read(body, call.body_bytes), limits)
    if body.messages is not None:
        name_ignored_in(call, results[0])
    return results


def _read(body: TokenizeRequest, size: int) -> Chat | Texts:
    if body.messages is None:
        return Texts(
            size=size,
            prompts=body.prompt if isinstance(body.prompt, list) else [body.prompt or ""],
            add_special_tokens=body.add_special_tokens is not False,
            wants_spellings=bool(body.return_token_strs),
        )
    return read_chat_fields(body, size, wants_spellings=bool(body.return_token_strs))


async def tokenize(call: Call, body: TokenizeRequest) -> TokenizeResponse:
    results = await tokenized(call, body)
    context = call.model.facts.context
    counts = [count_ids(result.prompt) for result in results]
    call.count_prompt(sum(counts))
    if isinstance(body.prompt, list):
        tokens = b"[%b]" % b",".join(ids_json(result.prompt) for result in results)
        spellings = [result.spellings or [] for result in results]
        return TokenizeResponse(
            counts, context, Raw(tokens), [*spellings] if body.return_token_strs else None
        )
    [result] = results
    return TokenizeResponse(
        counts[0],
        context,
        Raw(ids_json(result.prompt)),
        None if result.spellings is None else [*result.spellings],
        result.prompt.dropped or UNSET,
    )


async def detokenize(call: Call, body: DetokenizeRequest) -> DetokenizeResponse:
    """The text of some ids. Special tokens are kept unless asked otherwise."""
    call.model.check_model(body.model)
    text = await call.model.detokenize(body.tokens, body.skip_special_tokens)
    return DetokenizeResponse(text)


class SglangDetokenizeRequest(Body, kw_only=True):
    tokens: IdsOrLists
    skip_special_tokens: bool = True


class SglangText(Struct):
    text: str | list[str]


async def sglang_tokenize(call: Call, body: TokenizeRequest) -> TokenizeResponse:
    """As `/tokenize`, for `prompt` or `messages`."""
    return await tokenize(call, body)


async def sglang_detokenize(call: Call, body: SglangDetokenizeRequest) -> SglangText:
    """The text of some ids, or of each list of them. Special tokens are left out by default."""
    call.model.check_model(body.model)
    lists = id_lists(body.tokens, "tokens")
    texts = await call.model.detokenize_each(lists, body.skip_special_tokens, "tokens")
    is_nested = bool(body.tokens) and isinstance(body.tokens[0], list)
    return SglangText(texts if is_nested else texts[0])


def _error_body(error: HttpError) -> object:
    return {"object": "error", **msgspec.structs.asdict(error_body(error).error)}


ROUTES = [
    Route("POST", "/detokenize", detokenize, DetokenizeRequest, DetokenizeResponse),
    Route(
        "POST",
        "/v1/tokenize",
        sglang_tokenize,
        TokenizeRequest,
        TokenizeResponse,
        error_body=_error_body,
    ),
    Route(
        "POST",
        "/v1/detokenize",
        sglang_detokenize,
        SglangDetokenizeRequest,
        SglangText,
        error_body=_error_body,
    ),
]
