"""Embeddings and scores from an engine behind a URL.

An engine computes in its own way, whatever a model's files say. So each class here holds what its
engine is known to compute, and a model that needs anything else is refused.
"""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import Raw, Struct

from tokenlane.engines.engine import (
    BaseEngine,
    EncoderCall,
    Sampling,
    Sink,
    TextPair,
    Vector,
    refuse,
)
from tokenlane.engines.http import Http, Refused
from tokenlane.errors import EngineError, InvalidInput
from tokenlane.model.encoder_config import BOTH_WAYS, DENSE
from tokenlane.prompt import Run, new_prompt
from tokenlane.tokenizer.core import Core

T = TypeVar("T")
# How engines say that their model, or their flags, do not allow a route.
_NOT_OFFERED = (403, 404, 501)
_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "Identity": float,
    "Sigmoid": lambda logit: 1 / (1 + math.exp(min(-logit, 700))),
    "Tanh": math.tanh,
}
_USUAL_POOLING = ("cls", "mean", "lasttoken")
_BERTS = ("bert", "roberta", "xlm-roberta")
# A vector of 16-bit numbers that was normalized has a length this near to 1.
_UNIT_TOLERANCE = 5e-3
_REPLIES_AT_ONCE = 16
_SURE_BIAS = 100.0
_MOST_LOGPROBS = 20


class _Embedding(Struct):
    index: int
    # Decoding all the vectors at once would hold up other requests.
    embedding: Raw


class _Embeddings(Struct):
    data: list[_Embedding]


class _Usage(Struct):
    prompt_tokens: int | None = None


class _Result(Struct):
    index: int
    relevance_score: float


class _Results(Struct):
    results: list[_Result]
    usage: _Usage | None = None


class RemoteEncoder:
    """For one call. `fields` go into each body that is sent for it."""

    name: ClassVar[str]
    # Those of a config's `extras` that the engine computes.
    extras: ClassVar[tuple[str, ...]] = ()
    # Whether its classifier takes ids. They are exact, where a text cannot end on every token.
    scores_ids: ClassVar[bool] = True

    def __init__(
        self,
        engine: BaseEngine,
        http: Http,
        core: Core | None,
        call: EncoderCall,
        fields: Mapping[str, Any],
    ) -> None:
        self._engine = engine
        self._http = http
        self._core = core
        self._call = call
        self._config = call.config
        self._fields = fields
        for extra in call.config.extras:
            if extra not in self.extras:
                raise self._cannot(extra)

    async def embed(self, prompts: Sequence[list[int]]) -> list[Vector]:
        config = self._config
        body: dict[str, Any] = {"input": prompts}
        if config.task:
            if self._call.unpooled_ids:
                raise self._cannot("include_prompt: false")
            if config.pooling not in _USUAL_POOLING:
                raise self._cannot(f"{config.pooling:.60} pooling")
            body |= await self._embedding_fields()
        answer = await self._post("/v1/embeddings", body, _Embeddings)
        vectors = []
        for json in self._in_order({item.index: item.embedding for item in answer.data}, prompts):
            try:
                vectors.append(self._checked(msgspec.json.decode(json, type=Vector)))
            except msgspec.ValidationError as error:
                raise EngineError(f"{self._http.name} gave a bad vector ({error}).") from None
            await asyncio.sleep(0)
        return vectors

    async def score(self, pairs: Sequence[TextPair]) -> list[float]:
        config = self._config
        if config.task is None:
            if self._call.is_raw:
                raise refuse(self.name, "use_activation")
            return await self._rerank_all(pairs)
        wanted = "Identity" if self._call.is_raw else config.activation
        applied = "Identity" if config.answer_ids else await self._check_reranker()
        activation = _ACTIVATIONS.get(wanted) if applied == "Identity" else None
        if wanted != applied and activation is None:
            raise self._cannot(f"the activation {wanted:.60}")
        if config.answer_ids:
            scores = await self._answer_logits(pairs, config.answer_ids)
        elif config.templating or (self.scores_ids and not config.has_token_types):
            scores = await self._classify([pair.ids for pair in pairs])
        else:
            scores = await self._rerank_all(pairs)
        return list(map(activation or float, scores))

    async def _embedding_fields(self) -> dict[str, Any]:
        """Refuse if the engine pools in another way. Else give what makes it normalize, or not."""
        raise NotImplementedError

    async def _check_reranker(self) -> str:
        """Refuse if the engine scores in another way. Else give the activation that it applies."""
        return "Identity"

    async def _classify(self, prompts: list[list[int]]) -> list[float]:
        """The scores of ids, for the engines that take them."""
        raise self._cannot("a chat template around its pairs")

    async def _rerank(self, query: str, documents: list[str]) -> tuple[list[float], int | None]:
        """The scores, and how many tokens the engine made of the texts, if it says."""
        body = {"query": query, "documents": documents, "return_documents": False}
        answer = await self._post("/v1/rerank", body | self._score_fields(), _Results)
        by_index = {item.index: item.relevance_score for item in answer.results}
        count = answer.usage.prompt_tokens if answer.usage else None
        return self._in_order(by_index, documents), count

    def _score_fields(self) -> dict[str, Any]:
        return {}

    def _salt_fields(self, salt: str) -> dict[str, Any]:
        if self._call.asks_for_salt:
            raise refuse(self.name, "cache_salt")
        return {}

    def _checked(self, vector: Vector) -> Vector:
        config = self._config
        if config.task is None:
            return vector
        if config.dense_width not in (None, len(vector)):
            raise self._cannot(DENSE)
        length = math.hypot(*vector)
        is_unit = abs(length - 1) < _UNIT_TOLERANCE
        if config.normalizes and not is_unit and 0 < length < math.inf:
            return [value / length for value in vector]
        return vector

    async def _rerank_all(self, pairs: Sequence[TextPair]) -> list[float]:
        """No engine takes token types beside ids, so it gets the texts, and encodes them again.

        A request has one query, and the query may be cut shorter beside a long document.
        """
        by_query = attrgetter("query")
        scores: dict[tuple[str, str], float] = {}
        for query, found in groupby(sorted(pairs, key=by_query), by_query):
            group = list(found)
            documents = [pair.document for pair in group]
            given, count = await self._rerank(query, documents)
            if self._config.task and count is not None:
                await self._check_count(count, group)
            scores.update(zip([(query, text) for text in documents], given, strict=True))
        return [scores[pair.query, pair.document] for pair in pairs]

    async def _check_count(self, count: int, pairs: list[TextPair]) -> None:
        """Another count shows another tokenizer, other separators or a template of the engine's."""
        ours = sum(len(pair.ids) for pair in pairs)
        # A text that was cut inside a character has fewer ids than were kept of it.
        if count != ours and count != await asyncio.to_thread(self._recount, pairs):
            raise InvalidInput(
                f"The engine {self.name} made {count} tokens of texts that have {ours} with this "
                "model's tokenizer, so its scores are not the model's. Serve the same files in "
                "both, or use --engine local.",
                param="documents",
            )

    def _recount(self, pairs: list[TextPair]) -> int:
        assert self._core
        each = self._core.pair_template().special_count + len(self._core.encode(pairs[0].query))
        return sum(each + len(self._core.encode(pair.document)) for pair in pairs)

    async def _answer_logits(
        self, pairs: Sequence[TextPair], answers: tuple[int, int]
    ) -> list[float]:
        logits: list[float] = []
        for start in range(0, len(pairs), _REPLIES_AT_ONCE):
            batch = pairs[start : start + _REPLIES_AT_ONCE]
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(self._answer_logit(p.ids, answers)) for p in batch]
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
            logits += [task.result() for task in tasks]
        return logits

    async def _answer_logit(self, ids: list[int], answers: tuple[int, int]) -> float:
        """Two logprobs of one place differ by as much as their logits do.

        If an engine's logprobs count the bias, both answers are among the best. Otherwise the bias
        only makes it sample an answer, whose logprob it then gives however low that is.
        """
        logprobs = await self._logprobs(ids, answers)
        if missing := [answer for answer in answers if answer not in logprobs]:
            logprobs = await self._logprobs(ids, missing[:1]) | logprobs
        logit = logprobs.get(answers[0], math.nan) - logprobs.get(answers[1], math.nan)
        if math.isnan(logit):
            raise EngineError(f"{self._http.name} gave no logprobs for the model's two answers.")
        return logit

    async def _logprobs(self, ids: list[int], favoured: Sequence[int]) -> dict[int, float]:
        prompt = new_prompt([Run.of(ids)])
        sampling = Sampling(
            max_tokens=1,
            logit_bias=dict.fromkeys(favoured, _SURE_BIAS),
            logprobs=_MOST_LOGPROBS,
            cache_salt=self._call.cache_salt,
            headers=self._call.headers,
            adapter=self._call.adapter,
        )
        self._engine.check_request(prompt, sampling)
        places: list[Sequence[tuple[int, float]]] = []
        sink = Sink(lambda step: places.extend(step.logprobs))
        await self._engine.push_steps(prompt, sampling, sink)
        return {key: value for key, value in places[0] if math.isfinite(value)} if places else {}

    async def _post(self, path: str, body: dict[str, Any], kind: Any) -> Any:
        salt = self._call.cache_salt
        body = {**body, **self._fields, **(self._salt_fields(salt) if salt else {})}
        try:
            return await self._http.call(path, body, kind, self._call.headers)
        except Refused as error:
            if error.status in _NOT_OFFERED:
                raise InvalidInput(
                    f"The engine does not offer {path}. Start it with a model and the flags for "
                    f"that. ({error})"
                ) from None
            raise error.for_client() from None

    def _in_order(self, by_index: Mapping[int, T], inputs: Sequence[object]) -> list[T]:
        if by_index.keys() != set(range(len(inputs))):
            raise EngineError(f"{self._http.name} did not give one result for each input.")
        return [by_index[index] for index in range(len(inputs))]

    def _cannot(self, what: str, advice: str = "Use --engine local.") -> InvalidInput:
        return InvalidInput(
            f"This model has {what}, which the engine {self.name} is not known to compute as "
            f"sentence-transformers does. {advice}",
            param="model",
        )


class _Classes(Struct):
    index: int
    probs: tuple[float]


class _Classified(Struct):
    data: list[_Classes]


class VllmEncoder(RemoteEncoder):
    """vLLM reads the pooling and the Dense modules from the model's files itself."""

    name = "vllm"
    extras = (DENSE, BOTH_WAYS)

    async def _embedding_fields(self) -> dict[str, Any]:
        return {"use_activation": self._config.normalizes}

    async def _classify(self, prompts: list[list[int]]) -> list[float]:
        answer = await self._post(
            "/classify", {"input": prompts} | self._score_fields(), _Classified
        )
        return self._in_order({item.index: item.probs[0] for item in answer.data}, prompts)

    def _score_fields(self) -> dict[str, Any]:
        return {"use_activation": False} if self._config.task else {}

    def _salt_fields(self, salt: str) -> dict[str, Any]:
        return {"cache_salt": salt}


class _Caches(Struct):
    radix_cache_disabled: bool = False
    chunked_prefill_disabled: bool = False


class _Plan(Struct):
    pooling: str = "unknown"
    attention: str = ""
    cache: _Caches = msgspec.field(default_factory=_Caches)


class _SglangModel(Struct):
    embedding: _Plan = msgspec.field(default_factory=_Plan)


class _SglangResult(Struct):
    index: int
    score: float
    meta_info: _Usage | None = None


class _SglangClasses(Struct):
    embedding: float | tuple[float]


class SglangEncoder(RemoteEncoder):
    """SGLang pools by the model's architecture, and says how."""

    name = "sglang"
    # For these it takes the last token, though it says only that the model decides.
    _DECODERS = ("llama", "qwen2", "qwen3")

    async def _embedding_fields(self) -> dict[str, Any]:
        pooling = (await self._plan()).pooling
        if pooling == "model_defined" and self._config.model_type in self._DECODERS:
            pooling = "last"
        if pooling != self._config.pooling.removesuffix("token"):
            advice = f"It reports its pooling as {pooling!r:.40}. Use another engine."
            raise self._cannot(f"{self._config.pooling} pooling", advice)
        return {}

    def _checked(self, vector: Vector) -> Vector:
        is_unit = abs(math.hypot(*vector) - 1) < _UNIT_TOLERANCE
        if is_unit and self._config.task and not self._config.normalizes:
            raise self._cannot("no Normalize", "Start it with --disable-normalize-embedding.")
        return super()._checked(vector)

    async def _check_reranker(self) -> str:
        await self._plan()
        config = self._config
        if config.model_type in _BERTS:
            return config.config_activation or "Identity"
        if config.model_type not in self._DECODERS:
            raise self._cannot(f"the model type {config.model_type:.60}")
        return "Identity"

    async def _plan(self) -> _Plan:
        try:
            plan = (await self._http.call("/model_info", None, _SglangModel)).embedding
        except Refused as error:
            if error.status not in _NOT_OFFERED:
                raise error.for_client() from None
            plan = _Plan()
        # With either, a token no longer sees all of the text that follows it.
        has_parts = not (plan.cache.radix_cache_disabled and plan.cache.chunked_prefill_disabled)
        if has_parts and (plan.attention == "bidirectional" or self._config.model_type in _BERTS):
            advice = "Start it with --disable-radix-cache and --chunked-prefill-size -1."
            raise self._cannot("attention in both directions", advice)
        return plan

    async def _classify(self, prompts: list[list[int]]) -> list[float]:
        answer = await self._post("/classify", {"input_ids": prompts}, list[_SglangClasses])
        scores = [item.embedding for item in answer]
        scores = [score[0] if isinstance(score, tuple) else score for score in scores]
        return self._in_order(dict(enumerate(scores)), prompts)

    async def _rerank(self, query: str, documents: list[str]) -> tuple[list[float], int | None]:
        body = {"query": query, "documents": documents, "return_documents": False}
        answer = await self._post("/v1/rerank", body, list[_SglangResult])
        count = sum(item.meta_info.prompt_tokens or 0 for item in answer if item.meta_info)
        return self._in_order({item.index: item.score for item in answer}, documents), count or None


class LlamaCppEncoder(RemoteEncoder):
    """llama.cpp pools as its GGUF file says, to which its converter copies the model's mode."""

    name = "llama.cpp"
    scores_ids = False

    async def embed(self, prompts: Sequence[list[int]]) -> list[Vector]:
        if await self._reranks():
            raise InvalidInput(
                "llama.cpp was started with --reranking, so it has no vectors. Start it with "
                "--embedding alone."
            )
        return await super().embed(prompts)

    async def score(self, pairs: Sequence[TextPair]) -> list[float]:
        has_types = self._config.has_token_types
        if has_types is None and self._core:
            has_types = self._core.pipeline.settings().type == "WordPiece"
        if has_types and any(pairs[0].type_ids):
            raise self._cannot("token types", "Use another engine, or a reranker built on XLM-R.")
        return await super().score(pairs)

    async def _embedding_fields(self) -> dict[str, Any]:
        return {"embd_normalize": 2 if self._config.normalizes else -1}

    async def _check_reranker(self) -> str:
        if self._config.model_type not in _BERTS:
            raise self._cannot(f"a classifier of the type {self._config.model_type:.60}")
        return "Identity"

    async def _reranks(self) -> bool:
        """Only then does it find fault with an empty request. Its vectors are garbage then."""
        try:
            await self._http.call("/v1/rerank", {}, Raw)
        except Refused as error:
            return error.status == 400
        return False


ENCODERS = {kind.name: kind for kind in (VllmEncoder, SglangEncoder, LlamaCppEncoder)}
