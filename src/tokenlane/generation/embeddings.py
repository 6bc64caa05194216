"""Vectors for texts, and a reranker's scores: sentence-transformers' numbers, or a refusal."""

import asyncio
import math
from array import array
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tokenlane.chat.messages.conversation import template_variables
from tokenlane.engines.engine import EncoderCall, Vector, refuse
from tokenlane.errors import EngineError, InvalidInput
from tokenlane.generation.encoder_inputs import (
    PairLimits,
    Wording,
    encode_inputs,
    fitted_pairs,
    read_query,
)
from tokenlane.generation.model import ServedModel
from tokenlane.generation.prompts import PromptLimits, Rendered
from tokenlane.generation.request import Fit, Texts, check_prompt_count
from tokenlane.model.encoder_config import ROUTES, EncoderConfig, Task
from tokenlane.pool.pool import run
from tokenlane.prompt import count_ids
from tokenlane.tokenizer.tokenizer import Side

# An engine gets a request in parts, which bounds the memory and each pause of the event loop.
_INPUTS_AT_ONCE = 256
_IDS_AT_ONCE = 2**18
_LARGEST_FLOAT32 = 3.4e38
# What a template takes to write one input, counted in characters to encode.
_TEMPLATE_CHARS = 2048
# Cohere's, Voyage's and NVIDIA's names for the two kinds of text that sentence-transformers knows.
_KINDS = {
    **dict.fromkeys(("query", "search_query"), "query"),
    **dict.fromkeys(("document", "search_document", "passage"), "document"),
}


class _Request(Struct, frozen=True, kw_only=True):
    model: str | None = None
    # One of the model's prompts, in place of its default one.
    prompt_name: str | None = None
    # As vLLM's `truncate_prompt_tokens`.
    truncate: int | None = None
    # Where these two are None, the model's files decide.
    truncation_side: Side | None = None
    add_special_tokens: bool | None = None
    cache_salt: str | None = None


class EmbeddingRequest(_Request, frozen=True, kw_only=True):
    input: Texts
    # Whether the texts are queries or documents. It picks a prompt too.
    input_type: str | None = None
    dimensions: int | None = None
    normalize: bool | None = None


class Embeddings(Struct):
    vectors: list["array[float]"]
    prompt_tokens: int


async def embed(
    model: ServedModel, request: EmbeddingRequest, headers: Mapping[str, str]
) -> Embeddings:
    engine = model.check_engine()
    call = await _call(model, request, headers, "embed")
    config = call.config
    if request.normalize is False and (config.normalizes or config.task is None):
        raise InvalidInput(
            "Normalizing cannot be turned off for this model. Leave use_activation and "
            "normalized out.",
            param="use_activation",
        )
    inputs, unpooled_ids = await _inputs(model, request)
    call = call._replace(unpooled_ids=unpooled_ids)
    counts = [count_ids(each.prompt) for each in inputs]
    if not all(counts):
        raise InvalidInput(
            f"input[{counts.index(0)}] has no tokens, so it has no vector.", param="input"
        )
    vectors = []
    async with model.engine_at_work():
        for part in _parts(counts):
            prompts = [each.prompt.ids for each in inputs[part]]
            for vector in await engine.run_embedder(prompts, call):
                # An array is a quarter of a list's size, and the garbage collector skips it.
                vectors.append(array("d", _finished(vector, request, config)))
                await asyncio.sleep(0)
    return Embeddings(vectors, sum(counts))


async def _inputs(model: ServedModel, request: EmbeddingRequest) -> tuple[list[Rendered], int]:
    config = model.encoder
    texts = request.input
    kind = _KINDS.get(request.input_type or "")
    name = request.prompt_name
    if name is None:
        name = kind if kind and request.input_type not in config.prompts else request.input_type
    wording = _wording(model, request, name, {"task": kind} if kind and config.templating else {})
    if name and wording.prompt and not all(isinstance(given, str) for given in texts.prompts):
        raise InvalidInput("Ids are used as they are, so they take no prompt.", param="prompt_name")
    adds = request.add_special_tokens
    texts = replace(texts, add_special_tokens=config.adds_special_tokens if adds is None else adds)
    fit = Fit(truncate=request.truncate, side=request.truncation_side or config.truncation_side)
    limits = PromptLimits(fit, model.facts.context)
    if model.tokenizer is None:
        return await model.render(texts, limits), 0
    check_prompt_count(len(texts.prompts), texts.param)
    size = texts.size + len(texts.prompts) * _chars_beside(wording)
    return await run(model.pool, encode_inputs, texts, limits, wording, chars=size)


def _finished(vector: Vector, request: EmbeddingRequest, config: EncoderConfig) -> Vector:
    length = math.hypot(*vector)
    if not length < _LARGEST_FLOAT32:
        raise EngineError("The engine gave a vector that 32-bit floats cannot hold. Check its log.")
    if request.dimensions and request.dimensions > len(vector):
        raise InvalidInput(
            f"dimensions is {request.dimensions}, but the model's vectors have {len(vector)}. "
            "Lower it.",
            param="dimensions",
        )
    kept = vector[: request.dimensions or config.truncate_dim]
    if request.normalize:
        length = 1.0
    # As at OpenAI, `dimensions` keeps a normalized vector's length. `truncate_dim` only cuts.
    elif not (request.dimensions and (config.normalizes or config.task is None)):
        return kept
    scale = length / (math.hypot(*kept) or 1.0)
    return [value * scale for value in kept]


class Reranking(_Request, frozen=True, kw_only=True):
    """A pair is cut to `truncate` ids, or to the context length if that is None or -1."""

    query: str
    documents: list[str]
    template_kwargs: Mapping[str, Any] | None = None
    max_query_tokens: int | None = None
    max_document_tokens: int | None = None
    # If not, a pair that is too long is refused.
    may_cut: bool = True
    # Whether the scores are wanted as they are before the model's activation.
    is_raw: bool = False


class Relevances(Struct):
    # One for each document, in the documents' order.
    scores: list[float]
    prompt_tokens: int


async def rerank(model: ServedModel, request: Reranking, headers: Mapping[str, str]) -> Relevances:
    engine = model.check_engine()
    call = await _call(model, request, headers, "score")
    call = call._replace(is_raw=request.is_raw)
    documents = request.documents
    check_prompt_count(len(documents), "documents")
    variables = template_variables(request.template_kwargs)
    wording = _wording(model, request, request.prompt_name, variables)
    if request.add_special_tokens is False and not call.config.templating:
        raise InvalidInput(
            "A pair needs its special tokens. Leave add_special_tokens out.",
            param="add_special_tokens",
        )
    limits = _pair_limits(model, request)
    size = len(request.query) + sum(map(len, documents))
    query = await run(model.pool, read_query, request.query, documents, limits, wording, chars=size)
    # Each pair repeats the query, so only some pairs are made at a time.
    repeated = len(query.text) + _chars_beside(wording)
    counts = [len(query.ids) + len(text) for text in documents]
    result = Relevances([], 0)
    async with model.engine_at_work():
        for part in _parts([min(count, limits.pair or count) + repeated // 8 for count in counts]):
            texts = documents[part]
            size = sum(repeated + len(text) for text in texts)
            pairs = await run(model.pool, fitted_pairs, query, texts, limits, wording, chars=size)
            result.scores += await engine.run_reranker(pairs, call)
            result.prompt_tokens += sum(len(pair.ids) for pair in pairs)
        if not all(map(math.isfinite, result.scores)):
            raise EngineError("The engine gave a score that is not a finite number. Check its log.")
    return result


def _pair_limits(model: ServedModel, request: Reranking) -> PairLimits:
    config = model.encoder
    limit = PromptLimits(Fit(truncate=request.truncate or -1), model.facts.context).kept
    forbidden_by = None
    if (request.truncation_side or config.truncation_side) == "left":
        forbidden_by = 'the truncation_side "left"'
    if not request.may_cut:
        forbidden_by = "truncation turned off"
    return PairLimits(limit, request.max_query_tokens, request.max_document_tokens, forbidden_by)


async def _call(
    model: ServedModel, request: _Request, headers: Mapping[str, str], task: Task
) -> EncoderCall:
    if model.check_engine().needs_probe() or not model.serves(request.model):
        await model.refresh()  # The context, by which texts are cut, may have changed too.
    adapter = model.check_model(request.model)
    config = model.encoder
    if config.unknown:
        raise InvalidInput(config.refusal, param="model")
    if config.task not in (None, task):
        raise InvalidInput(f"This model is one for {ROUTES[config.task]}.", param="model")
    takes_salt = model.check_engine().takes_cache_salt
    if request.cache_salt and not takes_salt:
        raise refuse(model.settings.engine_kind or "", "cache_salt")
    salt = model.salt_for(request.cache_salt) if takes_salt else None
    return EncoderCall(config, adapter, headers, salt, bool(request.cache_salt))


def _wording(
    model: ServedModel, request: _Request, prompt_name: str | None, variables: dict[str, Any]
) -> Wording:
    config = model.encoder
    if prompt_name is not None and prompt_name not in config.prompts:
        raise InvalidInput(
            f"This model has no prompt named {prompt_name!r:.60}. It has: "
            f"{', '.join(config.prompts) or 'none'}.",
            param="prompt_name",
        )
    if variables and not config.templating:
        raise InvalidInput(
            f"This model puts no template around texts, so {min(variables)!r:.60} would be lost. "
            "Leave it out.",
            param=min(variables),
        )
    if request.add_special_tokens and config.templating:
        raise InvalidInput(
            "This model's template writes its special tokens. Leave add_special_tokens out.",
            param="add_special_tokens",
        )
    prompt = config.default_prompt if prompt_name is None else config.prompts[prompt_name]
    return Wording(config, prompt, variables, model.settings.trust_control_tokens)


def _chars_beside(wording: Wording) -> int:
    """The work that each input takes besides its own text, by which the pool places a job."""
    if not wording.config.templating:
        return len(wording.prompt) + 256
    return len(wording.prompt) + _TEMPLATE_CHARS + len(str(wording.variables))


def _parts(counts: list[int]) -> Iterator[slice]:
    """Runs of inputs, given about how many ids each has. Eight characters weigh as one."""
    start = 0
    total = 0
    for index, count in enumerate(counts):
        if index > start and (index - start == _INPUTS_AT_ONCE or total + count > _IDS_AT_ONCE):
            yield slice(start, index)
            start = index
            total = 0
        total += count
    yield slice(start, len(counts))
