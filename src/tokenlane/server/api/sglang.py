"""SGLang's `/v1/tokenize` and `/v1/detokenize`."""

import msgspec
from msgspec import Struct

from tokenlane.server.api.fields import Body, IdsOrLists, id_lists
from tokenlane.server.api.vllm.tokenize import TokenizeRequest, TokenizeResponse, tokenize
from tokenlane.server.errors import HttpError, error_body
from tokenlane.server.routing import Call, Route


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
