"""What the engines behind a URL share: the checks at start-up, and what they are made to resume."""

import asyncio
import logging
from abc import ABC, abstractmethod
from contextlib import aclosing
from typing import ClassVar

from tokenlane.constraints.bad_words import BadWords
from tokenlane.constraints.matcher import reasoning_of
from tokenlane.engines import resume
from tokenlane.engines.engine import Sampling, Steps, refuse
from tokenlane.engines.http import Http, Refused, Unreachable
from tokenlane.errors import EngineError, InvalidInput
from tokenlane.prompt import Prompt
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of

START_SECONDS = 120
_PROBED_IDS = 256
# The answers of an engine that is loading or busy, or of a proxy before it.
_NOT_NOW = (429, 502, 503, 504)
_log = logging.getLogger("tokenlane")


class RemoteEngine(ABC):
    name: ClassVar[str]
    # Whether its steps are whole characters, and it cannot go on from inside one.
    whole_steps: ClassVar[bool] = False
    # The most entries of logit_bias that it takes.
    max_biases: ClassVar[int | None] = None

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._http = Http(self.name, url, api_key)
        self._core: Core | None = None
        self._was_lost = False
        self._probe: list[int] = []

    async def start(self, tokenizer: Tokenizer | None) -> int | None:
        if tokenizer:
            self._core = core_of(tokenizer)
            self._probe = _sample_of_ids(self._core)
        try:
            async with asyncio.timeout(START_SECONDS):
                context = await self._once_loaded()
                await self._check_vocabulary()
        except TimeoutError:
            raise EngineError(
                f"{self._http.name} was not ready in {START_SECONDS} seconds. Start it first."
            ) from None
        return context

    async def generate(self, prompt: Prompt, sampling: Sampling) -> Steps:
        if prompt.media:
            raise refuse(self.name, "messages", "images")
        self._check(sampling)
        try:
            if self._was_lost:
                await self._check_vocabulary()
                self._was_lost = False
            async with aclosing(self._steps(prompt, sampling)) as steps:
                async for step in steps:
                    yield step
        except Unreachable:
            self._was_lost = True
            raise
        except Refused as error:
            if error.status == 400:
                raise InvalidInput(str(error)) from None
            raise

    async def close(self) -> None:  # noqa: B027 - no connection outlives its request
        pass

    @abstractmethod
    async def _context_length(self) -> int | None: ...

    @abstractmethod
    async def _detokenize(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _check(self, sampling: Sampling) -> None:
        """Refuse what the engine cannot honour."""

    @abstractmethod
    def _request(self, prompt: Prompt, sampling: Sampling) -> Steps:
        """One request to the engine."""

    def _needs_watching(self, words: BadWords) -> bool:
        """Whether the engine could say one of the words, for all that a request can tell it."""
        return any(len(ids) > 1 for ids in words.sequences)

    def _steps(self, prompt: Prompt, sampling: Sampling) -> Steps:
        words, grammar = sampling.bad_words, sampling.grammar
        if words:
            biased = resume.banning(sampling, words.banned_after([]))
            room = self.max_biases and self.max_biases - len(sampling.stop_ids)
            if not self._needs_watching(words) and (not room or len(biased.logit_bias) <= room):
                sampling = biased
            elif grammar:  # Resuming would begin the grammar again.
                raise refuse(self.name, "bad_words", "these bad_words beside structured output")
            else:
                return resume.without_words(
                    self._request,
                    prompt,
                    sampling,
                    words,
                    whole_steps=self.whole_steps,
                    max_biases=self.max_biases,
                )
        if grammar and self._core and (reasoning := reasoning_of(grammar)):
            return resume.after_reasoning(self._request, prompt, sampling, reasoning, self._core)
        return self._request(prompt, sampling)

    async def _once_loaded(self) -> int | None:
        while True:
            try:
                return await self._context_length()
            except Refused as error:
                if error.status != 503:
                    raise EngineError(
                        f"{error} Check --engine, --engine-url and --engine-api-key."
                    ) from None
            await asyncio.sleep(0.2)

    async def _check_vocabulary(self) -> None:
        if self._core is None:
            return
        vocabulary, ids = self._core.vocabulary(), self._probe
        try:
            await self._detokenize(ids[:1])
        except Refused as error:
            if error.status in _NOT_NOW:
                raise
            _log.warning("The engine's vocabulary cannot be checked: %s", error)
            return
        try:
            theirs = await self._detokenize(ids)
        except Refused as error:
            if error.status in _NOT_NOW:
                raise
            theirs = ""  # An id is beyond its vocabulary.
        # Decoders differ in the spaces that they put around tokens.
        if "".join(theirs.split()) != "".join(vocabulary.decode(ids, False).split()):
            raise EngineError(
                f"{self._http.name} has another vocabulary than {self._core.info.name}. Serve the "
                "same model in both."
            )


def _sample_of_ids(core: Core) -> list[int]:
    plain = [token_id for token_id, text in enumerate(core.vocabulary().texts()) if text]
    return [*plain[:: len(plain) // _PROBED_IDS + 1], *plain[-1:], *sorted(core.added)[:32]]
