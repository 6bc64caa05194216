"""Vectors for texts, and a cross-encoder's scores. tokenlane encodes and truncates."""

import math
from collections.abc import Mapping

from msgspec import Struct

from tokenlane.chat.renderer import Renderer
from tokenlane.engines.engine import TextPair, Vector
from tokenlane.errors import InvalidInput
from tokenlane.generation.model import ServedModel
from tokenlane.generation.prompts import PromptLimits, check_runs
from tokenlane.generation.request import Fit, Texts, check_prompt_count
from tokenlane.pool.pool import run
from tokenlane.tokenizer.checks import check_text, check_texts
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.pairs import longest_first
from tokenlane.tokenizer.tokenizer import core_of


class EmbeddingRequest(Struct, frozen=True, kw_only=True):
    model: str | None = None
    input: Texts
    fit: Fit = Fit()
    dimensions: int | None = None


class Embeddings(Struct):
    vectors: list[Vector]
    prompt_tokens: int


async def embed(
    model: ServedModel, request: EmbeddingRequest, headers: Mapping[str, str]
) -> Embeddings:
    engine = model.check_engine()
    adapter = model.check_model(request.model)
    rendered = await model.render(request.input, PromptLimits(request.fit, model.facts.context))
    prompts = [each.prompt.ids for each in rendered]
    if not all(prompts):
        raise InvalidInput(
            f"input[{prompts.index([])}] has no tokens, so it has no vector.", param="input"
        )
    async with model.engine_at_work():
        vectors = await engine.embed(prompts, adapter, headers)
    if request.dimensions:
        vectors = [_shortened(vector, request.dimensions) for vector in vectors]
    return Embeddings(vectors, sum(map(len, prompts)))


def _shortened(vector: Vector, dimensions: int) -> Vector:
    """The first numbers, scaled so that the vector keeps its length. That is usually 1."""
    if dimensions > len(vector):
        raise InvalidInput(
            f"dimensions is {dimensions}, but the model's vectors have {len(vector)}. Lower it.",
            param="dimensions",
        )
    kept = vector[:dimensions]
    scale = math.hypot(*vector) / (math.hypot(*kept) or 1.0)
    return [value * scale for value in kept]


class Reranking(Struct, frozen=True, kw_only=True):
    model: str | None = None
    query: str
    documents: list[str]
    # The most ids of a pair. It is the context length if it is None or -1.
    max_pair_tokens: int | None = None
    max_query_tokens: int | None = None
    max_document_tokens: int | None = None


class Relevances(Struct):
    # One for each document, in the documents' order.
    scores: list[float]
    prompt_tokens: int


async def rerank(model: ServedModel, request: Reranking, headers: Mapping[str, str]) -> Relevances:
    engine = model.check_engine()
    adapter = model.check_model(request.model)
    check_prompt_count(len(request.documents), "documents")
    limit = PromptLimits(Fit(truncate=request.max_pair_tokens or -1), model.facts.context).kept
    size = len(request.query) + sum(len(text) + 256 for text in request.documents)
    pairs = await run(model.pool, fitted_pairs, request, limit, chars=size)
    async with model.engine_at_work():
        scores = await engine.score(pairs, adapter, headers)
    return Relevances(scores, sum(len(pair.ids) for pair in pairs))


def fitted_pairs(renderer: Renderer, request: Reranking, limit: int | None) -> list[TextPair]:
    """The longer text of a pair loses its end first, as in transformers."""
    core = core_of(renderer.tokenizer)
    template = core.pair_template()
    room = None if limit is None else limit - template.special_count
    if room is not None and room < 2:
        raise InvalidInput(
            f"A pair needs {template.special_count + 2} tokens at least, but the limit is {limit}.",
            param="truncate_prompt_tokens",
        )
    check_text(request.query, "query")
    check_runs(request.query, "query")
    query = _Text(core, request.query, request.max_query_tokens)
    pairs = []
    for text in check_texts(request.documents, "documents"):
        check_runs(text, "documents")
        document = _Text(core, text, request.max_document_tokens)
        kept = (len(query.ids), len(document.ids))
        if room is not None:
            kept = longest_first(*kept, room)
        joined = template.join(query.ids[: kept[0]], document.ids[: kept[1]], True)
        texts = query.cut_to(kept[0]), document.cut_to(kept[1])
        pairs.append(TextPair(*texts, joined.ids, joined.type_ids))
    return pairs


class _Text:
    """A text and its ids, of which at most `limit` are kept."""

    def __init__(self, core: Core, text: str, limit: int | None) -> None:
        self._core = core
        self._text = text
        ids, self._spans = core.encode_with_offsets(text, "all")
        self.ids = ids[:limit]

    def cut_to(self, count: int) -> str:
        """The longest start of the text that has at most `count` ids."""
        if count >= len(self._spans):
            return self._text
        # A start can take more ids alone than it did in the whole, as when it splits a character.
        for _, end in reversed(self._spans[:count]):
            if len(self._core.encode(self._text[:end])) <= count:
                return self._text[:end]
        return ""
