"""vLLM, through /v1/completions: the one route for ids that needs no flag.

Images can go only to /inference/v1/generate, which vLLM has with --enable-scale-out. Only that
route streams routed experts, too.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from tokenlane.engines.engine import Pause, Sampling, Sink, Step
from tokenlane.engines.http import Events, Refused
from tokenlane.engines.image_markers import data_url, expanded_otherwise, with_markers
from tokenlane.engines.remote import EnginesModels, RemoteEngine
from tokenlane.errors import EngineError, InvalidInput
from tokenlane.grammar.bad_words import BadWords
from tokenlane.prompt import Prompt, count_ids, ids_json

_Scores = list[tuple[int, float]]
_SAME_NAME = (
    "max_tokens",
    "min_tokens",
    "ignore_eos",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "allowed_token_ids",
    "logprobs",
)
_GRAMMAR_KEYS = {
    "json_schema": "json",
    "regex": "regex",
    "choice": "choice",
    "lark": "grammar",
    "gbnf": "grammar",
    "structural_tag": "structural_tag",
}
# vLLM refuses bad words that make more sequences or ids than this.
_MAX_SEQUENCES = 128
_MAX_WORD_IDS = 1024
# More than any context. Without max_tokens, vLLM would stop after 16.
_ENDLESS = 2**30
_CONTEXT_IN_ERROR = re.compile(r"(?:max_model_len=|maximum context length is )(\d+)")


class _Text(Struct):
    prompt: str


class _Score(Struct):
    logprob: float
    token_id: int | None = None
    # Older versions write the id here, as "token_id:7".
    token: str = ""

    def pair(self) -> tuple[int, float]:
        return _id_in(self.token) if self.token_id is None else self.token_id, self.logprob


class _Entry(_Score):
    top_logprobs: list[_Score] = []


class _Logprobs(Struct):
    """The completions route has the first two fields, and the generate route the last."""

    token_logprobs: list[float] = []
    top_logprobs: list[dict[str, float] | None] = []
    content: list[_Entry] | None = None


_PromptLogprobs = list[dict[int, _Score] | None]


class _Version(Struct):
    version: str | int | None
    start: int
    end: int


class _Choice(Struct, gc=False):
    token_ids: list[int] | None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    prompt_logprobs: _PromptLogprobs | None = None
    # These two come with the last ids.
    weight_versions: list[_Version] | None = None
    routed_experts: str | None = None

    def scores(self, count: int | None) -> Sequence[_Scores]:
        """For each id, its own score and then the `count` best."""
        given = self.logprobs
        if given is None:
            return ()
        if given.content is not None:
            return [
                [entry.pair(), *_best([score.pair() for score in entry.top_logprobs], count)]
                for entry in given.content
            ]
        if count == 0 and self.token_ids and len(self.token_ids) == len(given.token_logprobs) == 1:
            # An episode has such an event for nearly every id.
            return [[(self.token_ids[0], given.token_logprobs[0])]]
        # With no alternatives asked for, an engine may leave their list empty.
        tops = given.top_logprobs if count else [None] * len(given.token_logprobs)
        rows = zip(self.token_ids or (), given.token_logprobs, tops, strict=True)
        return [
            [(token_id, own), *_best([(_id_in(key), p) for key, p in (top or {}).items()], count)]
            for token_id, own, top in rows
        ]


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens_details: _PromptDetails | None = None


class _Answer(Struct, gc=False):
    """A whole answer, or one event of a stream."""

    choices: list[_Choice]
    usage: _Usage | None = None
    # The generate route has these two here, and not in a choice.
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: _PromptLogprobs | None = None

    @property
    def cached_tokens(self) -> int | None:
        details = self.usage.prompt_tokens_details if self.usage else None
        return details.cached_tokens if details else None

    def prompt_scores(self, ids: list[int], count: int) -> list[_Scores]:
        places = self.prompt_logprobs or self.choices[0].prompt_logprobs or []
        if len(places) != len(ids):
            raise EngineError("vLLM did not score each id of the prompt. Check its log.")
        scores = []
        for token_id, place in zip(ids[1:], places[1:], strict=True):
            logprobs = {key: score.logprob for key, score in (place or {}).items()}
            scores.append([(token_id, logprobs[token_id]), *_best(list(logprobs.items()), count)])
        return scores


def _best(scores: _Scores, count: int | None) -> _Scores:
    """vLLM lists the sampled id too, first and perhaps again."""
    return sorted(dict(scores).items(), key=lambda score: -score[1])[:count]


def _id_in(name: str) -> int:
    return int(name.removeprefix("token_id:"))


def _needs_generate_route(prompt: Prompt, sampling: Sampling) -> bool:
    return bool(prompt.media) or sampling.routed_experts_start is not None


async def _end(step: Step, event: _Answer, events: Events[_Answer], sink: Sink) -> None:
    """The counts follow the last ids, in an event of their own."""
    counts = await events.finish() or event
    await sink.put(step._replace(cached_tokens=counts.cached_tokens))


_ANSWERS = msgspec.json.Decoder(_Answer)


class VllmEngine(RemoteEngine):
    name = "vllm"
    max_biases = 1024
    scores_prompts = True
    call_grammar = "structural_tag"

    async def _look_at_model(self) -> None:
        models = await self._http.call("/v1/models", None, EnginesModels)
        self.context = models.context
        self.adapters = models.adapters

    async def _detokenize(self, ids: list[int]) -> str:
        return (await self._http.call("/detokenize", {"tokens": ids}, _Text)).prompt

    def _adapter_fields(self, adapter: str | None) -> dict[str, Any]:
        return {"model": adapter} if adapter else {}

    def _needs_watching(self, words: BadWords) -> bool:
        _, covered = self._own_words(words)
        return any(len(ids) > 1 and ids not in covered for ids in words.sequences)

    def _own_words(self, words: BadWords) -> tuple[list[str], list[list[int]]]:
        """As many of the words as vLLM takes, and the sequences that it bans for them."""
        assert self._core
        taken: list[str] = []
        covered: list[list[int]] = []
        for word in filter(str.strip, words.words):
            bare = self._core.encode(word.lstrip())
            spaced = self._core.encode(f" {word.lstrip()}")
            more = [*covered, bare]
            # It bans a word after a space only if that takes as many ids as the bare word.
            if len(bare) == len(spaced) and bare[0] != spaced[0]:
                more.append(spaced)
            if len(more) > _MAX_SEQUENCES or sum(map(len, more)) > _MAX_WORD_IDS:
                break
            taken.append(word)
            covered = more
        return taken, covered

    async def _request(self, prompt: Prompt, sampling: Sampling, sink: Sink) -> None:
        if sampling.max_tokens is None and self.context is None:
            await self._learning_the_context(prompt, sampling, sink)
            return
        try:
            if sampling.prompt_logprobs is None:
                await self._streamed(prompt, sampling, sink)
            else:
                await sink.put(await self._whole(prompt, sampling))
        except Refused as error:
            raise self._for_client(error, prompt, sampling) from None

    async def _streamed(self, prompt: Prompt, sampling: Sampling, sink: Sink) -> None:
        path, body = self._path_and_body(prompt, sampling)
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        has_images = bool(prompt.media)

        def take(event: _Answer) -> Pause | None:
            if has_images:
                self._check_images(event, prompt)
            if not event.choices:
                return None
            choice = event.choices[0]
            if choice.finish_reason is not None:
                return partial(_end, self._last_step(choice, sampling), event, events, sink)
            ids = choice.token_ids or []
            if len(ids) == 1 and sink.take_id(ids[0]):
                return None
            return sink.take(Step(ids, choice.scores(sampling.logprobs)))

        async with self._http.events(path, body, _ANSWERS, sampling.headers) as events:
            await events.push_to(take)

    async def _whole(self, prompt: Prompt, sampling: Sampling) -> Step:
        """vLLM gives a prompt's logprobs only if it does not stream."""
        path, body = self._path_and_body(prompt, sampling)
        answer = await self._http.call(path, body, _Answer, sampling.headers)
        self._check_images(answer, prompt)
        scores = answer.prompt_scores(prompt.ids, sampling.prompt_logprobs or 0)
        step = self._last_step(answer.choices[0], sampling)
        return step._replace(cached_tokens=answer.cached_tokens, prompt_logprobs=scores)

    async def _learning_the_context(self, prompt: Prompt, sampling: Sampling, sink: Sink) -> None:
        """Ask for too much. vLLM's refusal names its context, which a proxy may have hidden."""
        try:
            await self._request(prompt, replace(sampling, max_tokens=_ENDLESS), sink)
        except InvalidInput as error:
            if not (found := _CONTEXT_IN_ERROR.search(str(error))):
                raise
            self.context = int(found[1])
            await self._request(prompt, sampling, sink)

    def _path_and_body(self, prompt: Prompt, sampling: Sampling) -> tuple[str, dict[str, Any]]:
        params = self._params(prompt, sampling)
        body: dict[str, Any] = {
            "return_token_ids": True,
            "cache_salt": sampling.cache_salt,
            "priority": sampling.priority,
        }
        body |= self._adapter_fields(sampling.adapter)
        if not _needs_generate_route(prompt, sampling):
            body |= {"prompt": msgspec.Raw(ids_json(prompt)), "return_tokens_as_token_ids": True}
            if sampling.is_recorded:
                body["return_weight_versions"] = True
            return "/v1/completions", body | params
        assert self._core
        body["token_ids"] = msgspec.Raw(ids_json(prompt))
        if prompt.media:
            body["token_ids"] = with_markers(prompt, self._core)
            urls = map(data_url, prompt.media)
            body["content_parts"] = [{"type": "image_url", "url": url} for url in urls]
        params["routed_experts_prompt_start"] = sampling.routed_experts_start
        body["sampling_params"] = {key: value for key, value in params.items() if value is not None}
        # A grammar is sent only once any reasoning is over.
        body["reasoning_ended"] = True
        return "/inference/v1/generate", body

    def _params(self, prompt: Prompt, sampling: Sampling) -> dict[str, Any]:
        params = {name: getattr(sampling, name) for name in _SAME_NAME}
        if sampling.max_tokens is None and self.context:
            params["max_tokens"] = self.context - count_ids(prompt)
        params["stop_token_ids"] = sorted(sampling.stop_ids)
        biases = {token_id: max(bias, -100) for token_id, bias in sampling.logit_bias.items()}
        params["logit_bias"] = biases or None
        if sampling.prompt_logprobs is not None:
            params["prompt_logprobs"] = sampling.prompt_logprobs
        if sampling.stream_interval > 1:
            params["stream_interval"] = sampling.stream_interval
        if sampling.bad_words:
            params["bad_words"], _ = self._own_words(sampling.bad_words)
        if grammar := sampling.grammar:
            params["structured_outputs"] = {_GRAMMAR_KEYS[grammar.kind]: grammar.source}
            if grammar.kind == "json_schema":
                params["structured_outputs"]["disable_any_whitespace"] = True
        return params

    def _last_step(self, choice: _Choice, sampling: Sampling) -> Step:
        ids = choice.token_ids or []
        scores = choice.scores(sampling.logprobs)
        versions = [
            (str(span.version), span.start, span.end) for span in choice.weight_versions or ()
        ]
        step = Step(ids, scores, weight_versions=versions, routed_experts=choice.routed_experts)
        if choice.finish_reason == "stop":
            return step._replace(finish_reason="stop")
        if choice.finish_reason == "length":
            return step._replace(finish_reason="length")
        raise EngineError(f"{self._http.name} ended the reply with {choice.finish_reason!r}.")

    def _check_images(self, answer: _Answer, prompt: Prompt) -> None:
        if prompt.media and answer.prompt_token_ids not in (None, prompt.ids):
            raise expanded_otherwise(self._http.name)

    def _for_client(self, error: Refused, prompt: Prompt, sampling: Sampling) -> Exception:
        if sampling.routed_experts_start is not None and error.status in (403, 404):
            return InvalidInput(
                f"{self._http.name} streams routed experts only if it is started with "
                "--enable-scale-out. Add that flag, or open the episode without routed_experts."
            )
        if prompt.media and error.status in (403, 404):
            return InvalidInput(
                f"{self._http.name} takes images beside ids only if it is started with "
                "--enable-scale-out. Add that flag, or leave the images out.",
                param="messages",
            )
        return error.for_client()
