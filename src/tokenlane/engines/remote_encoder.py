"""Embeddings and scores from an engine behind a URL. All three have nearly the same routes."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, TypeVar

from msgspec import Struct

from tokenlane.engines.engine import SALT_HEADER, TextPair, Vector
from tokenlane.engines.http import Http, Refused
from tokenlane.errors import EngineError, InvalidInput

T = TypeVar("T")
# vLLM refuses a request with over 1,024 inputs.
_MOST_AT_ONCE = 512
# How engines say that their model, or their flags, do not allow a route.
_NOT_OFFERED = (403, 404, 501)


class _Embedding(Struct):
    index: int
    embedding: Vector


class _Embeddings(Struct):
    data: list[_Embedding]


class _Result(Struct):
    index: int
    relevance_score: float


class _Results(Struct):
    results: list[_Result]


class _SglangResult(Struct):
    index: int
    score: float


class RemoteEncoder:
    """For one request. `fields` go into each body that is sent for it."""

    def __init__(self, http: Http, fields: Mapping[str, Any], headers: Mapping[str, str]) -> None:
        self._http = http
        self._fields = dict(fields)
        if SALT_HEADER in headers:  # vLLM reads this field, and the others ignore it.
            self._fields["cache_salt"] = headers[SALT_HEADER]
        self._headers = headers

    async def embed(self, prompts: Sequence[list[int]]) -> list[Vector]:
        vectors: list[Vector] = []
        for start in range(0, len(prompts), _MOST_AT_ONCE):
            batch = prompts[start : start + _MOST_AT_ONCE]
            answer = await self._call("/v1/embeddings", {"input": batch}, _Embeddings)
            by_index = {item.index: item.embedding for item in answer.data}
            vectors += self._in_order(by_index, len(batch))
        return vectors

    async def score(self, pairs: Sequence[TextPair]) -> list[float]:
        """A request has one query, and the query may be cut shorter beside a long document."""
        by_query = attrgetter("query")
        scores: dict[tuple[str, str], float] = {}
        for query, group in groupby(sorted(pairs, key=by_query), by_query):
            documents = [pair.document for pair in group]
            for start in range(0, len(documents), _MOST_AT_ONCE):
                batch = documents[start : start + _MOST_AT_ONCE]
                for document, score in zip(batch, await self._rerank(query, batch), strict=True):
                    scores[query, document] = score
        return [scores[pair.query, pair.document] for pair in pairs]

    async def _rerank(self, query: str, documents: list[str]) -> list[float]:
        body = {"query": query, "documents": documents, "return_documents": False}
        answer = await self._call("/v1/rerank", body, _Results | list[_SglangResult])
        if isinstance(answer, _Results):
            by_index = {item.index: item.relevance_score for item in answer.results}
        else:
            by_index = {item.index: item.score for item in answer}
        return self._in_order(by_index, len(documents))

    async def _call(self, path: str, body: dict[str, Any], kind: Any) -> Any:
        try:
            return await self._http.call(path, {**body, **self._fields}, kind, self._headers)
        except Refused as error:
            if error.status in _NOT_OFFERED:
                raise InvalidInput(
                    f"The engine does not offer {path}. Start it with a model and the flags for "
                    f"that. ({error})"
                ) from None
            raise error.for_client() from None

    def _in_order(self, by_index: Mapping[int, T], count: int) -> list[T]:
        if by_index.keys() != set(range(count)):
            raise EngineError(f"{self._http.name} did not give one result for each input.")
        return [by_index[index] for index in range(count)]
