"""vLLM, through /v1/completions: the one route for ids that needs no flag."""

from collections.abc import Iterator
from contextlib import aclosing
from typing import Any

import msgspec
from msgspec import Struct

from tokenlane.constraints.bad_words import BadWords
from tokenlane.engines.engine import Sampling, Step, Steps
from tokenlane.engines.remote import RemoteEngine
from tokenlane.errors import EngineError
from tokenlane.prompt import Prompt, ids_json

_SAME_NAME = (
    *("max_tokens", "min_tokens", "ignore_eos", "temperature", "top_p", "top_k", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "allowed_token_ids"),
    *("logprobs", "cache_salt", "priority"),
)
_GRAMMAR_KEYS = {
    "json_schema": "json",
    "regex": "regex",
    "choice": "choice",
    "lark": "grammar",
    "gbnf": "grammar",
}
# vLLM refuses bad words that make more sequences or ids than this.
_MAX_SEQUENCES, _MAX_WORD_IDS = 128, 1024


class _Logprobs(Struct):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float] | None]


class _Choice(Struct):
    token_ids: list[int] | None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Event(Struct):
    choices: list[_Choice]


class _Model(Struct):
    max_model_len: int | None


class _Models(Struct):
    data: list[_Model]


class _Text(Struct):
    prompt: str


_EVENTS = msgspec.json.Decoder(_Event)


class VllmEngine(RemoteEngine):
    name = "vllm"
    max_biases = 1024

    async def _context_length(self) -> int | None:
        models = await self._http.call("/v1/models", None, _Models)
        return models.data[0].max_model_len if models.data else None

    async def _detokenize(self, ids: list[int]) -> str:
        return (await self._http.call("/detokenize", {"tokens": ids}, _Text)).prompt

    def _check(self, sampling: Sampling) -> None:
        """It has every parameter."""

    def _needs_watching(self, words: BadWords) -> bool:
        covered = self._own_words(words)[1]
        return any(len(ids) > 1 and ids not in covered for ids in words.sequences)

    def _own_words(self, words: BadWords) -> tuple[list[str], list[list[int]]]:
        """As many of the words as vLLM takes, and the sequences that it bans for them."""
        assert self._core
        encode, taken, covered = self._core.encode, list[str](), list[list[int]]()
        for word in filter(str.strip, words.words):
            bare, spaced = encode(word.lstrip()), encode(f" {word.lstrip()}")
            # It bans a word after a space only if that takes as many ids as the bare word.
            forms = [bare, spaced] if len(bare) == len(spaced) and bare[0] != spaced[0] else [bare]
            more = covered + forms
            if len(more) > _MAX_SEQUENCES or sum(map(len, more)) > _MAX_WORD_IDS:
                break
            taken.append(word)
            covered = more
        return taken, covered

    async def _request(self, prompt: Prompt, sampling: Sampling) -> Steps:
        body = _body(prompt, sampling)
        if sampling.bad_words:
            body["bad_words"] = self._own_words(sampling.bad_words)[0]
        async with aclosing(self._http.events("/v1/completions", body, _EVENTS)) as events:
            async for event in events:
                for choice in event.choices:
                    ids, reason = choice.token_ids or [], choice.finish_reason
                    scores = choice.logprobs and [*_scores(ids, choice.logprobs, sampling.logprobs)]
                    if reason is None:
                        yield Step(ids, scores or ())
                    elif reason in ("stop", "length"):
                        yield Step(ids, scores or (), "stop" if reason == "stop" else "length")
                    else:
                        raise EngineError(f"{self._http.name} ended the reply with {reason!r}.")


def _body(prompt: Prompt, sampling: Sampling) -> dict[str, Any]:
    body = {name: getattr(sampling, name) for name in _SAME_NAME} | {
        "prompt": msgspec.Raw(ids_json(prompt)),
        "stream": True,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "stop_token_ids": sorted(sampling.stop_ids),
        "logit_bias": {key: max(bias, -100) for key, bias in sampling.logit_bias.items()} or None,
    }
    if grammar := sampling.grammar:
        body["structured_outputs"] = {_GRAMMAR_KEYS[grammar.kind]: grammar.source}
    return body


def _scores(
    ids: list[int], given: _Logprobs, count: int | None
) -> Iterator[list[tuple[int, float]]]:
    for token_id, logprob, top in zip(ids, given.token_logprobs, given.top_logprobs, strict=True):
        best = sorted((top or {}).items(), key=lambda item: -item[1])[:count]
        yield [(token_id, logprob), *((int(key.removeprefix("token_id:")), p) for key, p in best)]
