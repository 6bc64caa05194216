"""llama.cpp's server, through /completion."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import msgspec
from msgspec import Struct

from tokenlane.engines.engine import BANNED, Pause, Sampling, Sink, Step, refuse
from tokenlane.engines.http import Events, Refused
from tokenlane.engines.remote import RemoteEngine
from tokenlane.errors import EngineError, Unavailable, UnknownModel
from tokenlane.grammar.calls.call_grammar import schema_as_gbnf
from tokenlane.grammar.matcher import Matcher
from tokenlane.prompt import Prompt, ids_json
from tokenlane.tokenizer.tokenizer import Tokenizer

_SAME_NAME = (
    "ignore_eos",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
)
# These override the server's own flags, so that the request alone decides.
_FIXED = {
    "return_tokens": True,
    # The order in which vLLM and transformers apply them.
    "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
    "mirostat": 0,
    "dynatemp_range": 0,
    # An empty list would bring the server's own stops back, so this has one that nothing says.
    "stop": ["\0\0 no stop \0\0"],
    # Its own parser of replies fails on bytes that are not UTF-8. This one reads nothing.
    "chat_parser": '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}',
}


class _Score(Struct):
    id: int
    logprob: float | None


class _Scores(_Score):
    top_logprobs: list[_Score] = []


class _Timings(Struct):
    cache_n: int | None = None


class _Event(Struct):
    content: str
    tokens: list[int]
    tokens_predicted: int
    stop: bool
    stop_type: str = ""
    completion_probabilities: list[_Scores] = []
    timings: _Timings | None = None


class _Defaults(Struct):
    n_ctx: int = 0


class _Props(Struct):
    default_generation_settings: _Defaults
    role: str = ""


class _Adapter(Struct):
    id: int
    path: str


class _Text(Struct):
    content: str


_EVENTS = msgspec.json.Decoder(_Event)


class LlamaCppEngine(RemoteEngine):
    name = "llama.cpp"
    whole_steps = True
    takes_cache_salt = False
    call_grammar = "gbnf"
    _ids_by_bytes: Mapping[bytes, int] = {}
    _adapter_ids: Mapping[str, int] = {}

    async def start(self, tokenizer: Tokenizer | None) -> int | None:
        context = await super().start(tokenizer)
        if self._core:
            table = self._core.vocabulary().bytes
            self._ids_by_bytes = {data: i for i, data in enumerate(table) if not data.isascii()}
        return context

    async def _look_at_model(self) -> None:
        props = await self._http.call("/props", None, _Props)
        if props.role == "router":
            raise EngineError(
                f"{self._http.name} is a router of several models, and tokenlane serves one. "
                "Start llama-server with -m and that model, in place of --models-dir."
            )
        self.context = props.default_generation_settings.n_ctx or None
        with suppress(EngineError):  # A proxy may not offer this route.
            adapters = await self._http.call("/lora-adapters", None, list[_Adapter])
            self._adapter_ids = _by_name(adapters)
            self.adapters = list(self._adapter_ids)

    async def _detokenize(self, ids: list[int]) -> str:
        return (await self._http.call("/detokenize", {"tokens": ids}, _Text)).content

    def _adapter_fields(self, adapter: str | None) -> dict[str, Any]:
        if adapter and adapter not in self._adapter_ids:
            raise UnknownModel(f"The engine no longer has the adapter {adapter!r}.", param="model")
        if not self._adapter_ids:
            return {}
        # With no list it uses all its adapters. Its cache gives one adapter's work to another.
        scales = [
            {"id": number, "scale": float(name == adapter)}
            for name, number in self._adapter_ids.items()
        ]
        return {"lora": scales, "cache_prompt": False}

    def check_request(self, prompt: Prompt, sampling: Sampling) -> None:
        super().check_request(prompt, sampling)
        # It takes images only beside a prompt of text, in which a user could spell control tokens.
        if prompt.media:
            raise refuse(self.name, "messages", "images")
        for name in ("min_tokens", "allowed_token_ids", "cache_salt", "priority"):
            if getattr(sampling, name):
                raise refuse(self.name, name)
        # Its penalties count the prompt too, and only a frequency penalty alone can be mended.
        if sampling.presence_penalty:
            raise refuse(self.name, "presence_penalty")
        if sampling.frequency_penalty and sampling.repetition_penalty != 1:
            both = "frequency_penalty unless repetition_penalty is set to 1"
            raise refuse(self.name, "frequency_penalty", both)
        grammar = sampling.grammar
        if grammar and grammar.kind in ("regex", "lark"):
            raise refuse(self.name, grammar.kind, f"a {grammar.kind} grammar")
        if grammar and grammar.kind == "json_schema":
            schema_as_gbnf(grammar.source)

    async def _request(self, prompt: Prompt, sampling: Sampling, sink: Sink) -> None:
        body = self._body(prompt, sampling)
        try:
            # Without a vocabulary, the ids that a stream omits cannot be worked out.
            if self._core is None:
                whole = await self._http.call("/completion", body, _Event, sampling.headers)
                await sink.put(_ended(_step(whole, [], sampling), whole))
            else:
                await self._streamed(body | {"stream": True}, sampling, sink)
        except Refused as error:
            if "Context size has been exceeded" in str(error):
                raise Unavailable(
                    f"{self._http.name} ran out of context, which its slots share. Try again, or "
                    "start it with a larger -c or a smaller --parallel."
                ) from None
            raise error.for_client() from None

    async def _streamed(self, body: dict[str, Any], sampling: Sampling, sink: Sink) -> None:
        count = 0

        def take(event: _Event) -> Pause | None:
            nonlocal count
            omitted = event.tokens_predicted - count - len(event.tokens) if event.tokens else 0
            count = event.tokens_predicted
            step = _step(event, self._omitted_ids(event, omitted) if omitted > 0 else [], sampling)
            is_at_limit = count == sampling.max_tokens
            if event.stop or is_at_limit or not sampling.stop_ids.isdisjoint(event.tokens):
                return partial(_push_with_ending, step, event, events, sink)
            if len(step.ids) == 1 and sink.take_id(step.ids[0]):
                return None
            return sink.take(step)

        async with self._http.events("/completion", body, _EVENTS, sampling.headers) as events:
            await events.push_to(take)

    def _body(self, prompt: Prompt, sampling: Sampling) -> dict[str, Any]:
        body = {name: getattr(sampling, name) for name in _SAME_NAME} | _FIXED
        body["prompt"] = msgspec.Raw(ids_json(prompt))
        body["n_predict"] = sampling.max_tokens or -1
        body["repeat_penalty"] = sampling.repetition_penalty
        is_penalized = sampling.repetition_penalty != 1 or sampling.frequency_penalty
        body["repeat_last_n"] = (self.context or -1) if is_penalized else 0
        # Its seeds have 32 bits, and the highest means none.
        body["seed"] = -1 if sampling.seed is None else sampling.seed % (2**32 - 1)
        biases = _biases(prompt, sampling).items()
        body["logit_bias"] = [[key, False if bias == BANNED else bias] for key, bias in biases]
        body["n_probs"] = 0 if sampling.logprobs is None else max(sampling.logprobs, 1)
        body |= self._adapter_fields(sampling.adapter)
        return body | _grammar(sampling.grammar) if sampling.grammar else body

    def _omitted_ids(self, event: _Event, count: int) -> list[int]:
        """No event is sent for an id that ends inside a character, but its bytes come later."""
        assert self._core
        vocabulary = self._core.vocabulary()
        sent = b"".join(vocabulary.bytes[i] for i in event.tokens if i < len(vocabulary.bytes))
        data = event.content.encode()
        if data.endswith(sent):
            found = _split(data[: len(data) - len(sent)], count, self._ids_by_bytes)
            if found is not None:
                return found
        # The omitted ids spelled invalid UTF-8, which llama.cpp has replaced by U+FFFD, so they
        # cannot be known. The id of a stray byte stands in for them, since it gives the same text.
        return [self._ids_by_bytes[b"\x80"]] if b"\x80" in self._ids_by_bytes else []


def _by_name(adapters: list[_Adapter]) -> dict[str, int]:
    """An adapter has its file's name. Later files of the same name add their number."""
    ids: dict[str, int] = {}
    for adapter in adapters:
        name = PurePosixPath(adapter.path).stem
        ids[f"{name}-{adapter.id}" if name in ids else name] = adapter.id
    return ids


def _biases(prompt: Prompt, sampling: Sampling) -> dict[int, float]:
    """The request's, and others that take back the frequency penalty of the prompt's own ids."""
    biases = dict(sampling.logit_bias)
    if penalty := sampling.frequency_penalty:
        for token_id, count in Counter(prompt.ids).items():
            biases[token_id] = biases.get(token_id, 0.0) + penalty * count
    return biases


def _split(data: bytes, count: int, ids_by_bytes: Mapping[bytes, int]) -> list[int] | None:
    """`count` ids that spell `data`, each ending inside a character. Longer ones come first."""
    # For each place that so many ids can reach, the first way to it.
    reached: dict[int, list[int]] = {0: []}
    for _ in range(count):
        before = reached
        reached = {}
        for start, ids in before.items():
            for end in range(min(len(data), start + 64), start, -1):
                is_inside = end == len(data) or data[end] & 0xC0 == 0x80
                if is_inside and (token_id := ids_by_bytes.get(data[start:end])) is not None:
                    reached.setdefault(end, [*ids, token_id])
    return reached.get(len(data))


async def _push_with_ending(step: Step, event: _Event, events: Events[_Event], sink: Sink) -> None:
    """The event that ends the reply may be the step's own, or come right after it."""
    if event.stop:
        await events.finish()
        step = _ended(step, event)
    elif (following := await events.peek_soon()) and following.stop and not following.tokens:
        await events.finish()
        step = _ended(step, following)
    await sink.put(step)


def _step(event: _Event, guessed: list[int], sampling: Sampling) -> Step:
    """The `guessed` ids were worked out and have no logprobs, so nobody may train on them."""
    ids = guessed + event.tokens
    top = sampling.logprobs
    scores = () if top is None else _scores(ids, event.completion_probabilities, top)
    return Step(ids, scores, supplied=len(guessed))


def _ended(step: Step, ending: _Event) -> Step:
    return step._replace(
        finish_reason="length" if ending.stop_type == "limit" else "stop",
        cached_tokens=ending.timings.cache_n if ending.timings else None,
    )


def _scores(ids: list[int], given: list[_Scores], top: int) -> list[list[tuple[int, float]]]:
    """An id that ends inside a character has no score, which is NaN here."""
    left = list(given)
    scores = []
    for token_id in reversed(ids):
        own = left.pop() if left and left[-1].id == token_id else _Scores(token_id, None)
        ranked = (own, *own.top_logprobs[:top])
        scores.append([(s.id, math.nan if s.logprob is None else s.logprob) for s in ranked])
    return scores[::-1]


def _grammar(grammar: Matcher) -> dict[str, Any]:
    if grammar.kind == "json_schema":
        # Its own converter drops or loosens many schemas, and says nothing.
        return {"grammar": schema_as_gbnf(grammar.source)}
    if grammar.kind == "gbnf":
        return {"grammar": grammar.source}
    spelled = ("".join(f"\\U{ord(char):08x}" for char in text) for text in grammar.source)
    return {"grammar": "root ::= " + " | ".join(f'"{text}"' for text in spelled)}
