"""OpenAI's `/v1/embeddings`, and `/v1/rerank` as Cohere, Jina and vLLM have it."""

import struct
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from tokenlane.api.fields import IMAGE_OPTIONS, Body, Count, Positive, TokenId, id_lists
from tokenlane.api.reading import NoEffect, empty_or, is_true, refusing
from tokenlane.api.route import Call, Route
from tokenlane.engines.engine import Vector
from tokenlane.generation import embeddings
from tokenlane.generation.request import Fit, Texts

_NOT_EMPTY = Meta(min_length=1)


class EmbeddingsRequest(Body, kw_only=True):
    """`input` is a text, its ids, or a list of either."""

    refused = (
        IMAGE_OPTIONS
        | refusing("cache_salt", "embed_overrides", "messages")
        | refusing("embed_dtype", unless=empty_or("float32"))
        | refusing("endianness", unless=empty_or("native", "little"))
        | refusing("lora_path", advice="Name the adapter as the model.")
        | refusing("padding", unless=empty_or("do_not_pad"))
        | refusing("use_activation", unless=is_true)
    )

    input: str | Annotated[list[str | TokenId | list[TokenId]], _NOT_EMPTY]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Positive | None = None
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None

    user: NoEffect = None
    request_id: NoEffect = None
    rid: NoEffect = None
    priority: NoEffect = None
    embed_override_token_id: NoEffect = None


class InputUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class Embedding(Struct):
    index: int
    # Bytes are written as base64.
    embedding: Vector | bytes
    object: Literal["embedding"] = "embedding"


class EmbeddingsResponse(Struct):
    data: list[Embedding]
    model: str
    usage: InputUsage
    object: Literal["list"] = "list"


class RankedDocument(Struct):
    text: str


class RerankRequest(Body, kw_only=True):
    """For the three counts, 0 means no limit."""

    query: str
    documents: Annotated[list[str | RankedDocument], _NOT_EMPTY]
    top_n: Count | None = None
    max_tokens_per_query: Count | None = None
    max_tokens_per_doc: Count | None = None
    return_documents: bool = True
    truncate_prompt_tokens: int | None = None


class RerankResult(Struct):
    index: int
    relevance_score: float
    document: RankedDocument | UnsetType = UNSET


class RerankResponse(Struct):
    id: str
    model: str
    usage: InputUsage
    results: list[RerankResult]


async def create_embeddings(call: Call, body: EmbeddingsRequest) -> EmbeddingsResponse:
    """A vector for each input. It needs an engine with an embedding model."""
    texts = Texts(
        size=call.body_bytes,
        prompts=[body.input] if isinstance(body.input, str) else id_lists(body.input, "input"),
        add_special_tokens=body.add_special_tokens,
        param="input",
    )
    request = embeddings.EmbeddingRequest(
        model=body.model,
        input=texts,
        fit=Fit(truncate=body.truncate_prompt_tokens, side=body.truncation_side or "right"),
        dimensions=body.dimensions,
    )
    result = await embeddings.embed(call.model, request, call.trace_headers())
    is_packed = body.encoding_format == "base64"
    data = [
        Embedding(index, _packed(vector) if is_packed else vector)
        for index, vector in enumerate(result.vectors)
    ]
    return EmbeddingsResponse(data, _name(call, body), _usage(call, result.prompt_tokens))


async def rerank_documents(call: Call, body: RerankRequest) -> RerankResponse:
    """The documents in order of relevance to a query. It needs an engine with a cross-encoder."""
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    request = embeddings.Reranking(
        model=body.model,
        query=body.query,
        documents=texts,
        max_pair_tokens=body.truncate_prompt_tokens,
        max_query_tokens=body.max_tokens_per_query or None,
        max_document_tokens=body.max_tokens_per_doc or None,
    )
    result = await embeddings.rerank(call.model, request, call.trace_headers())
    ranked = sorted(enumerate(result.scores), key=lambda item: item[1], reverse=True)
    results = [
        RerankResult(index, score, RankedDocument(texts[index]) if body.return_documents else UNSET)
        for index, score in ranked[: body.top_n or None]
    ]
    usage = _usage(call, result.prompt_tokens)
    return RerankResponse(f"rerank-{call.request_id}", _name(call, body), usage, results)


def _packed(vector: Vector) -> bytes:
    """Little-endian 32-bit floats."""
    return struct.pack(f"<{len(vector)}f", *vector)


def _name(call: Call, body: Body) -> str:
    return call.model.check_model(body.model) or call.model.name


def _usage(call: Call, tokens: int) -> InputUsage:
    call.count_prompt(tokens)
    return InputUsage(tokens, tokens)


ROUTES = [
    Route("POST", "/v1/embeddings", create_embeddings, EmbeddingsRequest, EmbeddingsResponse),
    Route("POST", "/v1/rerank", rerank_documents, RerankRequest, RerankResponse),
]
