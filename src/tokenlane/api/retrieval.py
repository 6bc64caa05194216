"""OpenAI's `/v1/embeddings`, `/v1/rerank` as Cohere, Jina and vLLM have it, and `/score`."""

import asyncio
import struct
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from tokenlane.api.fields import IMAGE_OPTIONS, Body, Count, Object, Positive, TokenId, id_lists
from tokenlane.api.json_parts import LongList
from tokenlane.api.reading import Fields, NoEffect, empty_or, refusing
from tokenlane.api.route import Call, Route
from tokenlane.engines.engine import Vector
from tokenlane.errors import InvalidInput
from tokenlane.generation import embeddings
from tokenlane.generation.request import Texts, check_prompt_count

_NOT_EMPTY = Meta(min_length=1)


class _Options(Body, kw_only=True):
    refused = (
        IMAGE_OPTIONS
        | refusing("lora_path", advice="Name the adapter as the model.")
        | refusing("padding", unless=empty_or("do_not_pad"))
    )

    prompt_name: str | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    use_activation: bool | None = None
    cache_salt: str | None = None

    user: NoEffect = None
    request_id: NoEffect = None
    rid: NoEffect = None
    priority: NoEffect = None

    def shared(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "prompt_name": self.prompt_name,
            "add_special_tokens": self.add_special_tokens,
            "truncation_side": self.truncation_side,
            "cache_salt": self.cache_salt,
        }


class EmbeddingsRequest(_Options, kw_only=True):
    """`input` is a text, its ids, or a list of either."""

    refused = (
        _Options.refused
        | refusing("add_generation_prompt", "chat_template", "continue_final_message")
        | refusing("embed_overrides", "late_chunking")
        | refusing("chat_template_kwargs", "task", advice="Use prompt_name.")
        | refusing("messages", advice="Send texts as input.")
        | refusing("normalize", advice="Use use_activation.", unless=lambda value: False)
        | refusing("output_dimension", advice="Use dimensions.")
        | refusing("embed_dtype", "output_dtype", unless=empty_or("float", "float32"))
    )

    input: str | Annotated[list[str | TokenId | list[TokenId]], _NOT_EMPTY]
    input_type: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    endianness: Literal["native", "little", "big"] | None = None
    dimensions: Positive | None = None
    # Jina's names for `use_activation`, for `encoding_format`, and for cutting to the context.
    normalized: bool | None = None
    embedding_type: Literal["float", "base64"] | None = None
    truncate: bool | None = None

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


class _Document(Fields):
    refused = refusing("image")

    text: str


class _PairOptions(_Options, kw_only=True):
    """For the two counts, 0 means no limit."""

    max_tokens_per_query: Count | None = None
    max_tokens_per_doc: Count | None = None
    # These two are variables for the model's template.
    instruction: str | None = None
    chat_template_kwargs: Object | None = None
    truncation: bool | None = None

    def reranking(self, query: str, documents: list[str]) -> embeddings.Reranking:
        variables = {} if self.instruction is None else {"instruction": self.instruction}
        return embeddings.Reranking(
            **self.shared(),
            query=query,
            documents=documents,
            template_kwargs=variables | (self.chat_template_kwargs or {}),
            truncate=self.truncate_prompt_tokens,
            max_query_tokens=self.max_tokens_per_query or None,
            max_document_tokens=self.max_tokens_per_doc or None,
            may_cut=self.truncation is not False,
            is_raw=self.use_activation is False,
        )


class RerankRequest(_PairOptions, kw_only=True):
    """For the three counts, 0 means no limit."""

    refused = (
        _Options.refused
        | refusing("instruct", advice="Use instruction or prompt_name.")
        | refusing("max_chunks_per_doc", advice="Split long documents yourself.")
        | refusing("max_doc_length", advice="Use max_tokens_per_doc.")
        | refusing("rank_fields", unless=empty_or(["text"]))
        | refusing("return_embeddings")
        | refusing("top_k", advice="Use top_n.")
    )

    query: str
    documents: str | Annotated[list[str | _Document], _NOT_EMPTY]
    top_n: Count | None = None
    return_documents: bool | None = True


class RerankResult(Struct):
    index: int
    relevance_score: float
    document: RankedDocument | UnsetType = UNSET


class RerankResponse(Struct):
    id: str
    model: str
    usage: InputUsage
    results: list[RerankResult]


_Side = str | Annotated[list[str], _NOT_EMPTY] | None


class ScoreRequest(_PairOptions, kw_only=True):
    """One query for all the documents, or one for each. Each side has several names in vLLM."""

    queries: _Side = None
    text_1: _Side = None
    data_1: _Side = None

    documents: _Side = None
    items: _Side = None
    text_2: _Side = None
    data_2: _Side = None

    def side(self, *names: str) -> list[str]:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise InvalidInput(f"Send exactly one of: {', '.join(names)}.", param=names[0])
        texts = _listed(getattr(self, given[0]))
        check_prompt_count(len(texts), given[0])
        return texts


class PairScore(Struct):
    index: int
    score: float
    object: Literal["score"] = "score"


class ScoreUsage(InputUsage):
    completion_tokens: int = 0


class ScoreResponse(Struct):
    id: str
    created: int
    model: str
    data: list[PairScore]
    usage: ScoreUsage
    object: Literal["list"] = "list"


async def create_embeddings(call: Call, body: EmbeddingsRequest) -> EmbeddingsResponse:
    """A vector for each input. It needs an engine with an embedding model."""
    texts = Texts(
        size=call.body_bytes,
        prompts=[body.input] if isinstance(body.input, str) else id_lists(body.input, "input"),
        param="input",
    )
    truncate = body.truncate_prompt_tokens
    request = embeddings.EmbeddingRequest(
        **body.shared(),
        input=texts,
        input_type=body.input_type,
        truncate=-1 if truncate is None and body.truncate else truncate,
        dimensions=body.dimensions,
        normalize=body.normalized if body.use_activation is None else body.use_activation,
    )
    result = await embeddings.embed(call.model, request, call.trace_headers())
    is_packed = "base64" in (body.encoding_format, body.embedding_type)
    data: Any = LongList()
    for index, vector in enumerate(result.vectors):
        written = _packed(vector, body.endianness) if is_packed else vector.tolist()
        data.extend([Embedding(index, written)])
        await asyncio.sleep(0)
    return EmbeddingsResponse(data, _name(call, body), _usage(call, result.prompt_tokens))


async def rerank_documents(call: Call, body: RerankRequest) -> RerankResponse:
    """The documents in order of relevance to a query. It needs an engine with a cross-encoder."""
    texts = _listed(body.documents)
    request = body.reranking(body.query, texts)
    result = await embeddings.rerank(call.model, request, call.trace_headers())
    ranked = sorted(enumerate(result.scores), key=lambda item: item[1], reverse=True)
    has_texts = body.return_documents is not False
    results = [
        RerankResult(index, score, RankedDocument(texts[index]) if has_texts else UNSET)
        for index, score in ranked[: body.top_n or None]
    ]
    usage = _usage(call, result.prompt_tokens)
    return RerankResponse(f"rerank-{call.request_id}", _name(call, body), usage, results)


async def score_pairs(call: Call, body: ScoreRequest) -> ScoreResponse:
    """The relevance of each document to its query. It needs an engine with a cross-encoder."""
    queries = body.side("queries", "text_1", "data_1")
    documents = body.side("documents", "items", "text_2", "data_2")
    if len(queries) == 1:
        queries *= len(documents)
    if len(queries) != len(documents):
        raise InvalidInput(
            f"There are {len(queries)} queries for {len(documents)} documents. Send one query, or "
            "one for each document.",
            param="queries",
        )
    places: dict[str, list[int]] = {}
    for index, query in enumerate(queries):
        places.setdefault(query, []).append(index)
    scores: dict[int, float] = {}
    tokens = 0
    async with call.model.deadlines.watch():  # All the queries share one deadline.
        for query, indices in places.items():
            request = body.reranking(query, [documents[index] for index in indices])
            result = await embeddings.rerank(call.model, request, call.trace_headers())
            scores.update(zip(indices, result.scores, strict=True))
            tokens += result.prompt_tokens
    call.count_prompt(tokens)
    return ScoreResponse(
        id=f"score-{call.request_id}",
        created=int(time.time()),
        model=_name(call, body),
        data=[PairScore(index, scores[index]) for index in sorted(scores)],
        usage=ScoreUsage(tokens, tokens),
    )


def _listed(given: str | Sequence[str | _Document]) -> list[str]:
    if isinstance(given, str):
        return [given]
    return [each if isinstance(each, str) else each.text for each in given]


def _packed(vector: Sequence[float], endianness: str | None) -> bytes:
    """As 32-bit floats."""
    return struct.pack(f"{'>' if endianness == 'big' else '<'}{len(vector)}f", *vector)


def _name(call: Call, body: Body) -> str:
    return call.model.check_model(body.model) or call.model.name


def _usage(call: Call, tokens: int) -> InputUsage:
    call.count_prompt(tokens)
    return InputUsage(tokens, tokens)


ROUTES = [
    Route("POST", "/v1/embeddings", create_embeddings, EmbeddingsRequest, EmbeddingsResponse),
    Route("POST", "/v1/rerank", rerank_documents, RerankRequest, RerankResponse),
    Route("POST", "/v2/rerank", rerank_documents, RerankRequest, RerankResponse),
    Route("POST", "/rerank", rerank_documents, RerankRequest, RerankResponse),
    Route("POST", "/score", score_pairs, ScoreRequest, ScoreResponse),
    Route("POST", "/v1/score", score_pairs, ScoreRequest, ScoreResponse),
]
