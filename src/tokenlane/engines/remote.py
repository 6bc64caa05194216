"""What the engines behind a URL share: checking the model, and banning single tokens."""

import asyncio
import sys
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Struct

from tokenlane.engines.engine import (
    BaseEngine,
    EncoderCall,
    Sampling,
    Sink,
    TextPair,
    Vector,
    banning,
    refuse,
)
from tokenlane.engines.http import Http, Refused
from tokenlane.engines.remote_encoder import ENCODERS, RemoteEncoder
from tokenlane.errors import EngineError
from tokenlane.grammar.bad_words import BadWords
from tokenlane.prompt import Prompt
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of

START_SECONDS = 120
_PROBED_IDS = 256
# The answers of an engine that is loading or busy, or of a proxy before it.
_NOT_NOW = (429, 502, 503, 504)


class RemoteEngine(BaseEngine):
    name: ClassVar[str]
    # The most entries of logit_bias that it takes.
    max_biases: ClassVar[int] = sys.maxsize

    def __init__(self, url: str, api_key: str | None, trusts_vocabulary: bool) -> None:
        """`trusts_vocabulary` lets an engine that cannot decode go unchecked."""
        self._http = Http(self.name, url, api_key)
        self._core: Core | None = None
        self._probed_ids: list[int] = []
        self._trusts_vocabulary = trusts_vocabulary
        self.context: int | None = None

    async def start(self, tokenizer: Tokenizer | None) -> int | None:
        if tokenizer:
            self._core = core_of(tokenizer)
            self._probed_ids = _sample_of_ids(self._core)
        try:
            async with asyncio.timeout(START_SECONDS):
                await self._wait_until_loaded()
                await self._check_vocabulary()
        except TimeoutError:
            raise EngineError(
                f"{self._http.name} was not ready in {START_SECONDS} seconds. Start it first."
            ) from None
        self._http.was_lost = False
        return self.context

    def needs_probe(self) -> bool:
        return self._http.may_be_another

    async def probe(self) -> int | None:
        """Raise unless the engine answers and has our vocabulary. Give its context length."""
        await self._look_at_model()
        await self._check_vocabulary()
        self._http.was_lost = False
        return self.context

    def check_request(self, prompt: Prompt, sampling: Sampling) -> None:
        # Bad words that the engine lets through are mended by resuming, which a grammar forbids.
        words = sampling.bad_words
        if words and sampling.grammar:
            count = len(banning(sampling, words.banned_after([])).logit_bias)
            if self._needs_watching(words) or count > self._room_for_biases(sampling):
                raise refuse(self.name, "bad_words", "these bad_words beside structured output")

    async def push_steps(self, prompt: Prompt, sampling: Sampling, sink: Sink) -> None:
        if words := sampling.bad_words:
            sampling = banning(sampling, words.banned_after([]), self._room_for_biases(sampling))
        if self._http.was_lost:
            await self._probe_for_client()
        await self._request(prompt, sampling, sink)

    async def run_embedder(self, prompts: Sequence[list[int]], call: EncoderCall) -> list[Vector]:
        return await (await self._encoder(call)).embed(prompts)

    async def run_reranker(self, pairs: Sequence[TextPair], call: EncoderCall) -> list[float]:
        return await (await self._encoder(call)).score(pairs)

    async def close(self) -> None:
        await self._http.aclose()

    @abstractmethod
    async def _look_at_model(self) -> None:
        """Set `context` and `adapters`."""

    @abstractmethod
    async def _detokenize(self, ids: list[int]) -> str: ...

    @abstractmethod
    async def _request(self, prompt: Prompt, sampling: Sampling, sink: Sink) -> None:
        """One request to the engine. A `Refused` leaves it as `error.for_client()`."""

    @abstractmethod
    def _adapter_fields(self, adapter: str | None) -> dict[str, Any]:
        """What a body needs in order to use a LoRA adapter, or to use none."""

    def _needs_watching(self, words: BadWords) -> bool:
        """Whether the engine could say one of the words, for all that a request can tell it."""
        return any(len(ids) > 1 for ids in words.sequences)

    def _room_for_biases(self, sampling: Sampling) -> int:
        """The engine may add a bias of its own for each stop id."""
        return self.max_biases - len(sampling.stop_ids)

    async def _encoder(self, call: EncoderCall) -> RemoteEncoder:
        if self.needs_probe():
            await self._probe_for_client()
        fields = self._adapter_fields(call.adapter)
        return ENCODERS[self.name](self, self._http, self._core, call, fields)

    async def _probe_for_client(self) -> None:
        """`needs_probe` stays as it is, so that the server still learns of a new context."""
        try:
            await self._look_at_model()
            await self._check_vocabulary()
        except Refused as error:
            raise error.for_client() from None

    async def _wait_until_loaded(self) -> None:
        while True:
            try:
                return await self._look_at_model()
            except Refused as error:
                if error.status != 503:
                    raise EngineError(
                        f"{error} Check --engine, --engine-url and --engine-api-key."
                    ) from None
            await asyncio.sleep(0.2)

    async def _check_vocabulary(self) -> None:
        if self._core and not await self._shares_vocabulary(self._core):
            self._http.was_lost = True  # So each request checks again, and none is passed on.
            raise EngineError(
                f"{self._http.name} has another vocabulary than {self._core.info.name}. Serve the "
                "same model in both."
            )

    async def _shares_vocabulary(self, core: Core) -> bool:
        ids = self._probed_ids
        try:
            await self._detokenize(ids[:1])
        except Refused as error:
            if error.status in _NOT_NOW:
                raise
            if self._trusts_vocabulary:
                return True
            self._http.was_lost = True
            raise EngineError(
                f"The engine's vocabulary cannot be checked. Asked to decode, {error} Let it serve "
                "/detokenize, or pass --trust-engine-vocabulary if it has this very model."
            ) from None
        try:
            theirs = await self._detokenize(ids)
        except Refused as error:
            if error.status in _NOT_NOW:
                raise
            return False  # An id is beyond its vocabulary.
        # Decoders differ in the spaces that they put around tokens.
        return "".join(theirs.split()) == "".join(core.vocabulary().decode(ids, False).split())


def _sample_of_ids(core: Core) -> list[int]:
    plain = [token_id for token_id, text in enumerate(core.vocabulary().texts()) if text]
    return [*plain[:: len(plain) // _PROBED_IDS + 1], *plain[-1:], *sorted(core.added)[:32]]


class _Card(Struct):
    id: str = ""
    max_model_len: int | None = None
    # A LoRA adapter has the model that it adapts here.
    parent: str | None = None


class EnginesModels(Struct):
    data: list[_Card]

    @property
    def context(self) -> int | None:
        return self.data[0].max_model_len if self.data else None

    @property
    def adapters(self) -> list[str]:
        return [card.id for card in self.data if card.parent]
