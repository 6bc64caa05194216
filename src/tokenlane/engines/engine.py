"""`Engine`, and the values that pass through it."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from tokenlane import stored
from tokenlane.errors import InvalidInput
from tokenlane.grammar.bad_words import BadWords
from tokenlane.grammar.matcher import Matcher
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
    # The fields below are set only for an engine that has the attribute which the comment names.
    # How many alternatives to score beside each id of the prompt (`scores_prompts`).
    prompt_logprobs: int | None = None
    # The LoRA adapter to use (`adapters`).
    adapter: str | None = None

    __reduce__ = stored.reduce


class Step(NamedTuple):
    """The ids that are new since the last step."""

    ids: list[int]
    # If asked for, one list of (id, logprob) for each id: its own, then the best, in order.
    logprobs: Sequence[Sequence[tuple[int, float]]] = ()
    finish_reason: Literal["stop", "length"] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return stored.reduce(self)


class PromptReport(NamedTuple):
    """What an engine tells of the prompt."""

    # How many of its ids the engine had in its cache.
    cached_tokens: int | None = None
    # As a step's, for each id but the first, which nothing predicts.
    logprobs: Sequence[Sequence[tuple[int, float]]] | None = None


class ReportingStep(Step):
    """Programs unpack a step into three values, so the report is not a fourth."""

    report: PromptReport


def with_report(step: Step, report: PromptReport) -> Step:
    reporting = ReportingStep(*step)
    reporting.report = report
    return reporting


class TextPair(NamedTuple):
    """A query and a document for a cross-encoder, cut to fit. An engine takes the form it can."""

    query: str
    document: str
    ids: list[int]
    # Which of the two texts each id belongs to.
    type_ids: list[int]


Vector = list[float]
Steps = AsyncGenerator[Step, None]
# `Engine.generate`, or a function that wraps it to supply what the engine lacks.
Generate = Callable[[Prompt, Sampling], Steps]


class Engine(Protocol):
    """What generates. Its methods are called on one event loop.

    For `/v1/embeddings` it may also have `async embed(prompts, adapter, headers)`, which gives a
    vector for each list of ids. For `/v1/rerank` it may have `async score(pairs, adapter,
    headers)`, which gives a number for each pair. A pair has `query` and `document` as text, and
    `ids` and `type_ids`.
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


def refuse(engine: str, param: str, what: str | None = None) -> InvalidInput:
    return InvalidInput(
        f"The engine {engine} cannot honour {what or param}. Leave it out, or change engines.",
        param=param,
    )
