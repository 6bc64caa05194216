"""An embedding model or a cross-encoder in this process, run by sentence-transformers."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar

from tokenlane.engines.engine import BaseEngine, Sampling, Steps, TextPair, Vector
from tokenlane.engines.local import import_for_local, weights_at
from tokenlane.errors import InvalidInput, LoadError
from tokenlane.model.files import Folder
from tokenlane.model.layout import SENTENCE_MODULES
from tokenlane.prompt import Prompt
from tokenlane.tokenizer.tokenizer import Tokenizer

Task = Literal["embed", "score"]
T = TypeVar("T")
R = TypeVar("R")
_BATCH = 16
_ROUTES = {"embed": "/v1/embeddings", "score": "/v1/rerank"}


def encoder_task(folder: Folder) -> Task | None:
    """What a model does, if it is not one that generates."""
    names = folder.json(folder.config_name()).get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    if name.endswith("ForSequenceClassification"):
        return "score"
    is_bare = name.endswith("Model") and "LMHead" not in name
    if is_bare or name.endswith("ForMaskedLM") or folder.has(SENTENCE_MODULES):
        return "embed"
    return None


class LocalEncoder(BaseEngine):
    def __init__(self, source: str, revision: str | None, task: Task) -> None:
        self._source = weights_at(source)
        self._revision = revision
        self._task = task
        self._thread = ThreadPoolExecutor(1, "tokenlane-local")
        self._model: Any = None

    async def start(self, tokenizer: Tokenizer | None) -> int | None:
        await asyncio.wrap_future(self._thread.submit(self._load))
        length: int | None = self._model.max_seq_length
        return length

    def generate(self, prompt: Prompt, sampling: Sampling) -> Steps:
        raise self._cannot("generate")

    async def embed(
        self, prompts: Sequence[list[int]], adapter: str | None, headers: Mapping[str, str]
    ) -> list[Vector]:
        if self._task != "embed":
            raise self._cannot("embed")
        return await self._in_batches(self._embed, prompts)

    async def score(
        self, pairs: Sequence[TextPair], adapter: str | None, headers: Mapping[str, str]
    ) -> list[float]:
        if self._task != "score":
            raise self._cannot("rerank")
        return await self._in_batches(self._score, pairs)

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)
        self._model = None

    def _cannot(self, verb: str) -> InvalidInput:
        return InvalidInput(f"This model cannot {verb}. It is one for {_ROUTES[self._task]}.")

    def _load(self) -> None:
        library = import_for_local("sentence_transformers")
        load = library.SentenceTransformer if self._task == "embed" else library.CrossEncoder
        try:
            self._model = load(self._source, revision=self._revision).eval()
        except Exception as error:
            raise LoadError(
                f"sentence-transformers cannot load {self._source}: {str(error).strip():.300} "
                "Name a model that has weights, or use another --engine."
            ) from error
        if self._task == "score" and self._model.num_labels != 1:
            raise LoadError(
                f"{self._source} sorts texts into {self._model.num_labels} classes, but a "
                "reranker gives one score. Name another model."
            )

    async def _in_batches(
        self, work: Callable[[Sequence[T]], list[R]], items: Sequence[T]
    ) -> list[R]:
        """Other requests get their turn between batches, and a cancelled one stops there."""
        results: list[R] = []
        for start in range(0, len(items), _BATCH):
            batch = items[start : start + _BATCH]
            results += await asyncio.wrap_future(self._thread.submit(work, batch))
        return results

    def _embed(self, prompts: Sequence[list[int]]) -> list[Vector]:
        vectors: list[Vector] = self._forward(prompts)["sentence_embedding"].float().tolist()
        return vectors

    def _score(self, pairs: Sequence[TextPair]) -> list[float]:
        output = self._forward([pair.ids for pair in pairs], [pair.type_ids for pair in pairs])
        scores: list[float] = self._model.activation_fn(output["scores"].float()).flatten().tolist()
        return scores

    def _forward(self, ids: Sequence[list[int]], type_ids: Sequence[list[int]] = ()) -> Any:
        import torch

        def padded(rows: Sequence[list[int]], filler: int = 0) -> Any:
            width = max(map(len, rows))
            filled = [row + [filler] * (width - len(row)) for row in rows]
            return torch.tensor(filled, device=self._model.device)

        inputs = {
            "input_ids": padded(ids, self._model.tokenizer.pad_token_id or 0),
            "attention_mask": padded([[1] * len(row) for row in ids]),
        }
        # A model's tokenizer says whether the model was trained with token types.
        if type_ids and "token_type_ids" in self._model.tokenizer.model_input_names:
            inputs["token_type_ids"] = padded(type_ids)
        with torch.inference_mode():
            return self._model(inputs)
