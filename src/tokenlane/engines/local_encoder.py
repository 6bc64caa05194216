"""An embedding model or a cross-encoder in this process, run by sentence-transformers."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, chain
from typing import Any, TypeVar

from tokenlane.engines.engine import BaseEngine, EncoderCall, Sampling, Steps, TextPair, Vector
from tokenlane.engines.local import import_for_local, weights_at
from tokenlane.errors import InvalidInput, LoadError
from tokenlane.model.encoder_config import ROUTES, Task
from tokenlane.model.info import positive_size
from tokenlane.prompt import Prompt
from tokenlane.tokenizer.tokenizer import Tokenizer

T = TypeVar("T")
R = TypeVar("R")
_BATCH = 16


class LocalEncoder(BaseEngine):
    def __init__(self, source: str, revision: str | None, task: Task) -> None:
        self._source = weights_at(source)
        self._revision = revision
        self._task = task
        self._thread = ThreadPoolExecutor(1, "tokenlane-local")
        self._model: Any = None
        # A static model has a vector for each id, and no transformer.
        self._is_static = False

    async def start(self, tokenizer: Tokenizer | None) -> int | None:
        await asyncio.wrap_future(self._thread.submit(self._load))
        if self._is_static:
            return positive_size((self._model.tokenizer.truncation or {}).get("max_length"))
        return positive_size(self._model.max_seq_length)

    def generate(self, prompt: Prompt, sampling: Sampling) -> Steps:
        raise InvalidInput(f"This model cannot generate. It is one for {ROUTES[self._task]}.")

    async def run_embedder(self, prompts: Sequence[list[int]], call: EncoderCall) -> list[Vector]:
        return await self._in_batches(self._embed, prompts, call, _BATCH)

    async def run_reranker(self, pairs: Sequence[TextPair], call: EncoderCall) -> list[float]:
        # A decoder is scored at its last place, which padding would take.
        is_decoder = call.config.templating or self._model[0].transformer_task == "text-generation"
        return await self._in_batches(self._score, pairs, call, 1 if is_decoder else _BATCH)

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)
        self._model = None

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
        self._is_static = type(self._model[0]).__name__ == "StaticEmbedding"

    async def _in_batches(
        self,
        work: Callable[[Sequence[T], EncoderCall], list[R]],
        items: Sequence[T],
        call: EncoderCall,
        size: int,
    ) -> list[R]:
        """Other requests get their turn between batches, and a cancelled one stops there."""
        results: list[R] = []
        for start in range(0, len(items), size):
            batch = items[start : start + size]
            results += await asyncio.wrap_future(self._thread.submit(work, batch, call))
        return results

    def _embed(self, prompts: Sequence[list[int]], call: EncoderCall) -> list[Vector]:
        if self._is_static:
            starts = [0, *accumulate(map(len, prompts[:-1]))]
            inputs = {
                "input_ids": self._tensor([*chain(*prompts)]),
                "offsets": self._tensor(starts),
            }
        else:
            inputs = self._inputs(prompts, call)
        if call.unpooled_ids:
            inputs["prompt_length"] = call.unpooled_ids
        vectors: list[Vector] = self._forward(inputs)["sentence_embedding"].float().tolist()
        return vectors

    def _score(self, pairs: Sequence[TextPair], call: EncoderCall) -> list[float]:
        inputs = self._inputs([pair.ids for pair in pairs], call)
        # A model's tokenizer says whether the model was trained with token types.
        if "token_type_ids" in self._model.tokenizer.model_input_names:
            inputs["token_type_ids"] = self._padded([pair.type_ids for pair in pairs])
        if self._model[0].transformer_task == "text-generation":
            inputs["logits_to_keep"] = 1
        logits = self._forward(inputs)["scores"].float()
        scores = logits if call.is_raw else self._model.activation_fn(logits)
        return list(scores.flatten().tolist())

    def _inputs(self, rows: Sequence[list[int]], call: EncoderCall) -> dict[str, Any]:
        return {
            "input_ids": self._padded(rows, self._model.tokenizer.pad_token_id or 0),
            "attention_mask": self._padded([[1] * len(row) for row in rows]),
            "modality": "message" if call.config.templating else "text",
        }

    def _padded(self, rows: Sequence[list[int]], filler: int = 0) -> Any:
        width = max(map(len, rows))
        return self._tensor([row + [filler] * (width - len(row)) for row in rows])

    def _tensor(self, values: Sequence[object]) -> Any:
        return import_for_local("torch").tensor(values, device=self._model.device)

    def _forward(self, inputs: dict[str, Any]) -> Any:
        with import_for_local("torch").inference_mode():
            return self._model(inputs)
