"""`Engine`, and the values that pass through it."""

import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from tokenlane import stored
from tokenlane.errors import InvalidInput
from tokenlane.grammar.bad_words import BadWords
from tokenlane.grammar.matcher import Matcher
from tokenlane.model.encoder_config import EncoderConfig
from tokenlane.prompt import Prompt
from tokenlane.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to sample one reply. Stop strings are not here: tokenlane matches those itself."""

    # None only if neither the request nor a context length sets it.
    max_tokens: int | None = None
    # The ids that end the reply, the model's own among them, and how many ids must precede one.
    stop_ids: frozenset[int] = frozenset()
    min_tokens: int = 0
    ignore_eos: bool = False
    temperature: float = 1.0
    top_p: float = 1.0
    # 0 keeps every token.
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: BadWords | None = None
    # This reply's own matcher.
    grammar: Matcher | None = None
    # How many alternatives to score beside each sampled id. None asks for no scores at all.
    logprobs: int | None = None
    cache_salt: str | None = None
    priority: int = 0
    # The headers that tie this reply to its request in logs and traces.
    headers: Mapping[str, str] | None = None
    # How many alternatives to score beside each id of the prompt, if the engine `scores_prompts`.
    prompt_logprobs: int | None = None
    # The LoRA adapter to use, which is one of the engine's `adapters`.
    adapter: str | None = None
    # Whether an episode records the reply, and so wants its `weight_versions`.
    is_recorded: bool = False
    # The place of the first id whose `routed_experts` are wanted. None asks for none.
    routed_experts_start: int | None = None
    # So many ids may be gathered into one step, since nobody waits for each of them.
    stream_interval: int = 1

    __reduce__ = stored.reduce


# The name of some weights, and the start and end of the reply's ids that they have sampled.
WeightVersion = tuple[str, int, int]


class Step(NamedTuple):
    """The ids that are new since the last step."""

    ids: list[int]
    # If asked for, one list of (id, logprob) for each id: its own, then the best, in order.
    logprobs: Sequence[Sequence[tuple[int, float]]] = ()
    finish_reason: Literal["stop", "length"] | None = None
    # On any one step: how many of the prompt's ids the engine had in its cache.
    cached_tokens: int | None = None
    # On the first step, if asked for: as `logprobs`, for each id of the prompt but the first.
    prompt_logprobs: Sequence[Sequence[tuple[int, float]]] | None = None
    # An episode passes these two on. The experts come on the last step, in the engine's own form.
    weight_versions: Sequence[WeightVersion] = ()
    routed_experts: str | None = None
    # How many of its first ids the model did not sample. An episode masks those out.
    supplied: int = 0

    def __reduce__(self) -> tuple[object, ...]:
        return stored.reduce(self)


class TextPair(NamedTuple):
    """A query and a document for a cross-encoder, cut to fit. An engine takes the form it can."""

    query: str
    document: str
    ids: list[int]
    # Which of the two texts each id belongs to.
    type_ids: list[int]


class EncoderCall(NamedTuple):
    """All that decides a call's vectors or scores, besides its inputs."""

    config: EncoderConfig
    adapter: str | None
    headers: Mapping[str, str]
    cache_salt: str | None
    # Whether the request names a salt, which must be honoured. Otherwise it is an API key's.
    asks_for_salt: bool = False
    # How many ids at the start of each input are left out of its vector.
    unpooled_ids: int = 0
    # Whether a score is wanted as it is before the model's activation.
    is_raw: bool = False


Vector = list[float]
Steps = AsyncGenerator[Step, None]
# What an engine must await before it gives another step.
Pause = Callable[[], Awaitable[None]]
Notation = Literal["lark", "gbnf", "structural_tag", "json_schema"]
BANNED = float("-inf")
# `embed` and `score` have no `Sampling`, so their salt is among the headers.
_SALT_HEADER = "x-tokenlane-cache-salt"


class Sink(NamedTuple):
    """Where a reply's steps go, by plain calls that a socket's callback can make."""

    # It raises to end the engine's work. Only the sink that an engine is given asks for pauses:
    # those further down the chain take each step at once.
    take: Callable[[Step], Pause | None]
    # A shortcut for a step of one id that does not end the reply. If it gives False, it has done
    # nothing, and the step must go to `take`.
    take_id: Callable[[int], bool] = lambda token_id: False

    async def put(self, step: Step) -> None:
        if pause := self.take(step):
            await pause()

    async def put_all(self, steps: Steps) -> None:
        async with aclosing(steps):
            async for step in steps:
                await self.put(step)


Generate = Callable[[Prompt, Sampling, Sink], Awaitable[None]]


@runtime_checkable
class Engine(Protocol):
    """What generates. Its methods are called on one event loop.

    It may also declare more abilities, which the manual lists under "Your own engine".
    """

    async def start(self, tokenizer: Tokenizer | None) -> int | None:
        """Get ready, and give the context length if it is known. A server may lack a tokenizer."""

    def generate(self, prompt: Prompt, sampling: Sampling) -> AsyncGenerator[Step, None]:
        """One reply, whose last step has a `finish_reason`. Closing it must cancel the work.

        Raise `InvalidInput` before the first step for what cannot be honoured, and `EngineError`
        for a failure.
        """

    async def close(self) -> None:
        """Free everything. It is also called after a `start` that failed."""


class BaseEngine(Engine):
    """Every ability that an engine may declare, with its default. A user's class gets this base."""

    # The notation in which it takes a grammar for calls. With "json_schema" they are a JSON list.
    call_grammar: Notation = "lark"
    # Whether it gives the logprobs of a prompt.
    scores_prompts = False
    # The names of its LoRA adapters.
    adapters: Sequence[str] = ()
    # Whether its steps are whole characters, and it cannot go on from inside one.
    whole_steps = False
    # Whether requests with different values of `cache_salt` share nothing in its cache.
    takes_cache_salt = True

    def needs_probe(self) -> bool:
        """Whether it may have been replaced, so that `probe` must come before the next plan."""
        return False

    def check_request(self, prompt: Prompt, sampling: Sampling) -> None:
        """Refuse what it cannot honour, before a reply that may take several calls begins."""

    async def push_steps(self, prompt: Prompt, sampling: Sampling, sink: Sink) -> None:
        """How the server gets a reply. A remote engine has this in place of `generate`."""
        await sink.put_all(self.generate(prompt, sampling))

    async def probe(self) -> int | None:
        """Raise unless it can generate now. Give its context length, if that may have changed."""
        return None

    async def embed(
        self, prompts: Sequence[list[int]], adapter: str | None, headers: Mapping[str, str]
    ) -> list[Vector]:
        raise _lacks("embeddings", "embed")

    async def score(
        self, pairs: Sequence[TextPair], adapter: str | None, headers: Mapping[str, str]
    ) -> list[float]:
        raise _lacks("reranking", "score")

    async def run_embedder(self, prompts: Sequence[list[int]], call: EncoderCall) -> list[Vector]:
        """Our own engines override this and the next, since they need all of the call."""
        if call.unpooled_ids:
            raise refuse(type(self).__name__, "prompt_name", "a prompt with include_prompt: false")
        return await self.embed(prompts, call.adapter, _with_salt(call))

    async def run_reranker(self, pairs: Sequence[TextPair], call: EncoderCall) -> list[float]:
        if call.is_raw:
            raise refuse(type(self).__name__, "use_activation")
        return await self.score(pairs, call.adapter, _with_salt(call))


def first_ids(step: Step, count: int) -> Step:
    return step._replace(ids=step.ids[:count], logprobs=step.logprobs[:count], finish_reason=None)


def later_ids(step: Step, start: int) -> Step:
    """The rest of a step, whose `first_ids` have told of the prompt."""
    return step._replace(
        ids=step.ids[start:],
        logprobs=step.logprobs[start:],
        cached_tokens=None,
        prompt_logprobs=None,
        supplied=max(step.supplied - start, 0),
    )


def banning(sampling: Sampling, ids: Iterable[int], max_biases: int = sys.maxsize) -> Sampling:
    """Once there are `max_biases`, the later ids are left out."""
    biases = dict(sampling.logit_bias)
    for token_id in ids:
        if len(biases) < max_biases or token_id in biases:
            biases[token_id] = BANNED
    return replace(sampling, logit_bias=biases)


def refuse(engine: str, param: str, what: str | None = None) -> InvalidInput:
    return InvalidInput(
        f"The engine {engine} cannot honour {what or param}. Leave it out, or change engines.",
        param=param,
    )


def _with_salt(call: EncoderCall) -> Mapping[str, str]:
    return {**call.headers, _SALT_HEADER: call.cache_salt} if call.cache_salt else call.headers


def _lacks(work: str, method: str) -> InvalidInput:
    return InvalidInput(
        f"This server's engine and model cannot do {work}. Serve a model for that, on an engine "
        f"that has the method `{method}`."
    )
