"""SGLang, through /generate."""

import asyncio
import json
import math
import re
import uuid
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from tokenlane.engines.engine import Pause, Sampling, Sink, Step, refuse
from tokenlane.engines.http import Refused
from tokenlane.engines.image_markers import data_url, expanded_otherwise, with_markers
from tokenlane.engines.remote import EnginesModels, RemoteEngine
from tokenlane.errors import EngineError
from tokenlane.grammar.matcher import Matcher
from tokenlane.prompt import Prompt, count_ids, ids_json

_SAME_NAME = (
    "ignore_eos",
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
# SGLang takes only finite biases. This one bans a token as surely.
_LOWEST_BIAS = -10_000.0
_ABORT_SECONDS = 5
_REGEX_SYNTAX = re.compile(r"[\\.^$*+?{}\[\]|()]")

# A logprob, an id, and the id's text if that was asked for.
_Score = tuple[float | None, int, str | None]


class _Finish(Struct):
    type: str
    message: str | None = None
    status_code: int | None = None


class _Version(Struct):
    version: str | int | None
    start: int
    end: int


class _Meta(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int = 0
    cached_tokens: int | None = None
    finish_reason: _Finish | None = None
    input_token_logprobs: list[_Score] | None = None
    input_top_logprobs: list[list[_Score] | None] | None = None
    output_token_logprobs: list[_Score] | None = None
    output_top_logprobs: list[list[_Score] | None] | None = None
    # The weights of this moment, and on a reply's last event all that have sampled it.
    weight_version: str | int | None = None
    weight_versions: list[_Version] | None = None
    routed_experts: Any = None


class _Event(Struct):
    meta_info: _Meta
    output_ids: list[int] = []


class _ServerInfo(Struct):
    max_req_input_len: int | None = None


class _Text(Struct):
    text: str


_EVENTS = msgspec.json.Decoder(_Event)


class SglangEngine(RemoteEngine):
    name = "sglang"
    scores_prompts = True
    call_grammar = "structural_tag"

    def __init__(self, url: str, api_key: str | None, trusts_vocabulary: bool) -> None:
        super().__init__(url, api_key, trusts_vocabulary)
        self._aborts: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        await asyncio.gather(*self._aborts)
        await super().close()

    async def _look_at_model(self) -> None:
        models = await self._http.call("/v1/models", None, EnginesModels)
        self.adapters = models.adapters
        if self.context is None or self._http.was_lost:
            self.context = await self._longest_prompt() or models.context

    async def _longest_prompt(self) -> int | None:
        """SGLang keeps a few places of its context free. A proxy may not offer this route."""
        with suppress(Refused):
            return (await self._http.call("/server_info", None, _ServerInfo)).max_req_input_len
        return None

    async def _detokenize(self, ids: list[int]) -> str:
        body = {"tokens": ids, "skip_special_tokens": False}
        return (await self._http.call("/detokenize", body, _Text)).text

    def _adapter_fields(self, adapter: str | None) -> dict[str, Any]:
        return {"lora_path": adapter} if adapter else {}

    def check_request(self, prompt: Prompt, sampling: Sampling) -> None:
        super().check_request(prompt, sampling)
        for name in ("allowed_token_ids", "priority"):
            if getattr(sampling, name):
                raise refuse(self.name, name)
        if sampling.grammar and sampling.grammar.kind == "lark":
            raise refuse(self.name, "lark", "a Lark grammar")

    async def _request(self, prompt: Prompt, sampling: Sampling, sink: Sink) -> None:
        body = self._body(prompt, sampling)
        count = 0
        is_running = True

        def take(event: _Event) -> Pause | None:
            nonlocal count, is_running
            step = self._step(event, count, sampling)
            if count == 0:
                step = self._first_step(step, event.meta_info, prompt, sampling)
            if sampling.is_recorded:
                step = _for_episode(step, event.meta_info, count)
            count += len(step.ids)
            if step.finish_reason:
                is_running = False
                return partial(end, step)
            if len(step.ids) == 1 and sink.take_id(step.ids[0]):
                return None
            return sink.take(step) if step.ids else None

        async def end(step: Step) -> None:
            await events.finish()
            await sink.put(step)

        try:
            async with self._http.events("/generate", body, _EVENTS, sampling.headers) as events:
                await events.push_to(take)
        except Refused as error:
            is_running = False
            raise error.for_client() from None
        finally:
            # SGLang looks for a closed connection only now and then.
            if is_running:
                abort = asyncio.create_task(self._abort(body["rid"]))
                self._aborts.add(abort)
                abort.add_done_callback(self._aborts.discard)

    async def _abort(self, request_id: str) -> None:
        with suppress(EngineError, TimeoutError):
            async with asyncio.timeout(_ABORT_SECONDS):
                await self._http.call("/abort_request", {"rid": request_id}, object)

    def _body(self, prompt: Prompt, sampling: Sampling) -> dict[str, Any]:
        body: dict[str, Any] = {
            "rid": uuid.uuid4().hex,
            "input_ids": msgspec.Raw(ids_json(prompt)),
            "sampling_params": self._params(sampling),
            "stream": True,
        }
        if prompt.media:
            assert self._core
            body["input_ids"] = with_markers(prompt, self._core)
            body["image_data"] = list(map(data_url, prompt.media))
        if sampling.logprobs is not None or sampling.prompt_logprobs is not None:
            body["return_logprob"] = True
            body["top_logprobs_num"] = max(sampling.logprobs or 0, sampling.prompt_logprobs or 0)
            body["logprob_start_len"] = -1 if sampling.prompt_logprobs is None else 0
        if sampling.routed_experts_start is not None:
            body["return_routed_experts"] = True
            body["routed_experts_start_len"] = sampling.routed_experts_start
        body |= self._adapter_fields(sampling.adapter)
        if sampling.cache_salt:
            body["cache_salt"] = sampling.cache_salt
        return body

    def _params(self, sampling: Sampling) -> dict[str, Any]:
        params = {name: getattr(sampling, name) for name in _SAME_NAME}
        params["max_new_tokens"] = sampling.max_tokens
        params["min_new_tokens"] = sampling.min_tokens
        params["top_k"] = sampling.top_k or -1
        params["stop_token_ids"] = sorted(sampling.stop_ids)
        # An event names only the weights of its moment, so an episode needs one for each id.
        if sampling.stream_interval > 1 and not sampling.is_recorded:
            params["stream_interval"] = sampling.stream_interval
        if sampling.seed is not None:
            params["sampling_seed"] = sampling.seed
        if sampling.logit_bias:
            biases = sampling.logit_bias.items()
            params["logit_bias"] = {str(key): max(bias, _LOWEST_BIAS) for key, bias in biases}
        return params | _grammar(sampling.grammar) if sampling.grammar else params

    def _step(self, event: _Event, count: int, sampling: Sampling) -> Step:
        """`count` ids have come before this event."""
        meta = event.meta_info
        # An event repeats the whole reply, unless SGLang has --incremental-streaming-output.
        is_cumulative = len(event.output_ids) >= meta.completion_tokens
        new = slice(count, meta.completion_tokens or None) if is_cumulative else slice(None)
        ids = event.output_ids[new]
        scores = []
        if sampling.logprobs is not None:
            own = (meta.output_token_logprobs or [])[new]
            scores = _scores(own, (meta.output_top_logprobs or [])[new], sampling.logprobs)
        finish = meta.finish_reason
        if finish is None:
            return Step(ids, scores)
        if finish.type in ("stop", "length"):
            return Step(ids, scores, "stop" if finish.type == "stop" else "length")
        message = f"{self._http.name} ended the reply with {finish.type!r}: {finish.message}"
        raise Refused(message, finish.status_code or 500)

    def _first_step(self, step: Step, meta: _Meta, prompt: Prompt, sampling: Sampling) -> Step:
        # SGLang does not give the prompt's ids back, so only their number can be compared.
        if prompt.media and meta.prompt_tokens and meta.prompt_tokens != count_ids(prompt):
            raise expanded_otherwise(self._http.name)
        if sampling.prompt_logprobs is None:
            return step._replace(cached_tokens=meta.cached_tokens)
        own = (meta.input_token_logprobs or [])[1:]
        scores = _scores(own, (meta.input_top_logprobs or [])[1:], sampling.prompt_logprobs)
        return step._replace(cached_tokens=meta.cached_tokens, prompt_logprobs=scores)


def _for_episode(step: Step, meta: _Meta, count: int) -> Step:
    """`count` ids have come before this step."""
    versions = [(str(span.version), span.start, span.end) for span in meta.weight_versions or ()]
    if not versions and step.ids and meta.weight_version is not None:
        versions = [(str(meta.weight_version), count, count + len(step.ids))]
    experts = meta.routed_experts if isinstance(meta.routed_experts, str) else None
    return step._replace(weight_versions=versions, routed_experts=experts)


def _scores(
    own: list[_Score], best: list[list[_Score] | None], count: int
) -> list[list[tuple[int, float]]]:
    rows = []
    for score, top in zip(own, best or [None] * len(own), strict=True):
        ranked = [score, *(top or [])[:count]]
        rows.append([(token_id, -math.inf if p is None else p) for p, token_id, _ in ranked])
    return rows


def _grammar(grammar: Matcher) -> dict[str, str]:
    if grammar.kind == "json_schema":
        return {"json_schema": json.dumps(grammar.source)}
    if grammar.kind == "choice":
        escaped = (_REGEX_SYNTAX.sub(r"\\\g<0>", text) for text in grammar.source)
        return {"regex": f"({'|'.join(escaped)})"}
    return {"ebnf" if grammar.kind == "gbnf" else grammar.kind: grammar.source}
