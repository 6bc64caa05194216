"""OpenAI's `/v1/embeddings`, and `/v1/rerank` as Cohere, Jina and vLLM have it."""

import asyncio
import struct
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from tokenlane.api.fields import Body, Count, Object, Positive, TokenId, id_lists
from tokenlane.api.json_parts import LongList
from tokenlane.api.route import Call, Route
from tokenlane.engines.engine import Vector
from tokenlane.errors import InvalidInput
from tokenlane.generation import embeddings
from tokenlane.generation.request import Texts

_NOT_EMPTY = Meta(min_length=1)
# Fields that other servers have, and that would change the result.
_NOT_FOR_EMBEDDINGS = {
    "task": "Use prompt_name.",
    "late_chunking": "Leave it out.",
    "messages": "Send texts as input.",
    "chat_template": "Leave it out.",
    "chat_template_kwargs": "Use prompt_name.",
    "add_generation_prompt": "Leave it out.",
    "continue_final_message": "Leave it out.",
    "output_dimension": "Use dimensions.",
}
_NOT_FOR_RERANKING = {
    "max_chunks_per_doc": "Split long documents yourself.",
    "max_doc_length": "Use max_tokens_per_doc.",
    "return_embeddings": "Leave it out.",
    "instruct": "Use instruction or prompt_name.",
    "top_k": "Use top_n.",
}


class _Options(Body, kw_only=True):
    """A field whose type has one value is refused with any other, which would change the result."""

    prompt_name: str | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    use_activation: bool | None = None
    cache_salt: str | None = None
    padding: Literal["do_not_pad"] | None = None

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

    input: str | Annotated[list[str | TokenId | list[TokenId]], _NOT_EMPTY]
    input_type: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: Literal["float32"] | None = None
    endianness: Literal["native", "little", "big"] | None = None
    dimensions: Positive | None = None
    # Jina's names for `use_activation`, for `encoding_format`, and for cutting to the context.
    normalized: bool | None = None
    embedding_type: Literal["float", "base64"] | None = None
    truncate: bool | None = None
    # These are read only to be refused.
    task: Any = None
    late_chunking: Any = None
    messages: Any = None
    chat_template: Any = None
    chat_template_kwargs: Any = None
    add_generation_prompt: Any = None
    continue_final_message: Any = None
    normalize: None = None
    output_dimension: Any = None
    output_dtype: Literal["float"] | None = None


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


class _Document(Struct):
    text: str
    image: None = None


class RerankRequest(_Options, kw_only=True):
    """For the three counts, 0 means no limit."""

    query: str
    documents: Annotated[list[str | _Document], _NOT_EMPTY]
    top_n: Count | None = None
    max_tokens_per_query: Count | None = None
    max_tokens_per_doc: Count | None = None
    return_documents: bool | None = True
    # These two are variables for the model's template.
    instruction: str | None = None
    chat_template_kwargs: Object | None = None
    truncation: bool | None = None
    # These are read only to be refused.
    rank_fields: list[Literal["text"]] | None = None
    max_chunks_per_doc: Any = None
    max_doc_length: Any = None
    return_embeddings: Any = None
    instruct: Any = None
    top_k: Any = None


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
    _refuse_fields(body, _NOT_FOR_EMBEDDINGS)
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
    _refuse_fields(body, _NOT_FOR_RERANKING)
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    variables = {} if body.instruction is None else {"instruction": body.instruction}
    request = embeddings.Reranking(
        **body.shared(),
        query=body.query,
        documents=texts,
        template_kwargs=variables | (body.chat_template_kwargs or {}),
        truncate=body.truncate_prompt_tokens,
        max_query_tokens=body.max_tokens_per_query or None,
        max_document_tokens=body.max_tokens_per_doc or None,
        may_cut=body.truncation is not False,
        is_raw=body.use_activation is False,
    )
    result = await embeddings.rerank(call.model, request, call.trace_headers())
    ranked = sorted(enumerate(result.scores), key=lambda item: item[1], reverse=True)
    has_texts = body.return_documents is not False
    results = [
        RerankResult(index, score, RankedDocument(texts[index]) if has_texts else UNSET)
        for index, score in ranked[: body.top_n or None]
    ]
    usage = _usage(call, result.prompt_tokens)
    return RerankResponse(f"rerank-{call.request_id}", _name(call, body), usage, results)


def _refuse_fields(body: Body, advice_by_name: dict[str, str]) -> None:
    for name, advice in advice_by_name.items():
        if getattr(body, name):
            raise InvalidInput(f"{name} is not supported. {advice}", param=name)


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
]
