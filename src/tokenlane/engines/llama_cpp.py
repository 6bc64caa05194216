"""llama.cpp's server, through /completion."""

import math
from collections.abc import Iterator, Mapping
from contextlib import aclosing
from typing import Any

import msgspec
from msgspec import Struct

from tokenlane.constraints.matcher import Matcher
from tokenlane.constraints.schemas import subschemas
from tokenlane.engines.engine import Sampling, Step, Steps, refuse
from tokenlane.engines.remote import RemoteEngine
from tokenlane.engines.resume import BANNED
from tokenlane.prompt import Prompt, ids_json
from tokenlane.tokenizer.tokenizer import Tokenizer

_SAME_NAME = (
    *("ignore_eos", "temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty"),
)
# Keywords of a schema that llama.cpp would skip in silence.
_SKIPPED = ("multipleOf", "patternProperties", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_FORMATS = (None, "date", "time", "date-time", "uuid")


class _Score(Struct):
    id: int
    logprob: float | None


class _Scores(_Score):
    top_logprobs: list[_Score] = []


class _Event(Struct):
    content: str
    tokens: list[int]
    tokens_predicted: int
    stop: bool
    stop_type: str = ""
    completion_probabilities: list[_Scores] = []


class _Defaults(Struct):
    n_ctx: int


class _Props(Struct):
    default_generation_settings: _Defaults


class _Text(Struct):
    content: str


_EVENTS = msgspec.json.Decoder(_Event)


class LlamaCppEngine(RemoteEngine):
    name = "llama.cpp"
    whole_steps = True
    _ids_by_bytes: Mapping[bytes, int] = {}

    async def start(self, tokenizer: Tokenizer | None) -> int | None:
        context = await super().start(tokenizer)
        if self._core:
            table = self._core.vocabulary().bytes
            self._ids_by_bytes = {data: i for i, data in enumerate(table) if not data.isascii()}
        return context

    async def _context_length(self) -> int | None:
        return (await self._http.call("/props", None, _Props)).default_generation_settings.n_ctx

    async def _detokenize(self, ids: list[int]) -> str:
        return (await self._http.call("/detokenize", {"tokens": ids}, _Text)).content

    def _check(self, sampling: Sampling) -> None:
        for name in ("min_tokens", "allowed_token_ids", "cache_salt", "priority"):
            if getattr(sampling, name):
                raise refuse(self.name, name)
        grammar = sampling.grammar
        if grammar and grammar.kind in ("regex", "lark"):
            raise refuse(self.name, grammar.kind, f"a {grammar.kind} grammar")
        if grammar and grammar.kind == "json_schema":
            for skipped in (word for part in subschemas(grammar.source) for word in _skipped(part)):
                raise refuse(self.name, grammar.kind, f"{skipped} in a schema")

    async def _request(self, prompt: Prompt, sampling: Sampling) -> Steps:
        # Without a vocabulary, the ids that a stream omits cannot be worked out.
        body = _body(prompt, sampling) | {"stream": self._core is not None}
        if not body["stream"]:
            whole = await self._http.call("/completion", body, _Event)
            yield _step(whole.tokens, whole, sampling.logprobs)
            return
        count = 0
        async with aclosing(self._http.events("/completion", body, _EVENTS)) as events:
            async for event in events:
                ids = event.tokens
                if ids and (omitted := event.tokens_predicted - count - len(ids)) > 0:
                    ids = self._omitted_ids(event, omitted) + ids
                count = event.tokens_predicted
                yield _step(ids, event, sampling.logprobs)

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


def _split(data: bytes, count: int, ids_by_bytes: Mapping[bytes, int]) -> list[int] | None:
    """`count` ids that spell `data`, each ending inside a character. Longer ones come first."""
    # For each place that so many ids can reach, the first way to it.
    reached: dict[int, list[int]] = {0: []}
    for _ in range(count):
        before, reached = reached, {}
        for start, ids in before.items():
            for end in range(min(len(data), start + 64), start, -1):
                is_inside = end == len(data) or data[end] & 0xC0 == 0x80
                if is_inside and (token_id := ids_by_bytes.get(data[start:end])) is not None:
                    reached.setdefault(end, [*ids, token_id])
    return reached.get(len(data))


def _step(ids: list[int], event: _Event, top: int | None) -> Step:
    scores = () if top is None else _scores(ids, event.completion_probabilities, top)
    if not event.stop:
        return Step(ids, scores)
    return Step(ids, scores, "length" if event.stop_type == "limit" else "stop")


def _scores(ids: list[int], given: list[_Scores], top: int) -> list[list[tuple[int, float]]]:
    """An id that ends inside a character has no score, which is NaN here."""
    left, scores = list(given), []
    for token_id in reversed(ids):
        own = left.pop() if left and left[-1].id == token_id else _Scores(token_id, None)
        ranked = (own, *own.top_logprobs[:top])
        scores.append([(s.id, math.nan if s.logprob is None else s.logprob) for s in ranked])
    return scores[::-1]


def _body(prompt: Prompt, sampling: Sampling) -> dict[str, Any]:
    biases = sampling.logit_bias.items()
    body = {name: getattr(sampling, name) for name in _SAME_NAME} | {
        "prompt": msgspec.Raw(ids_json(prompt)),
        "return_tokens": True,
        "n_predict": sampling.max_tokens or -1,
        "repeat_penalty": sampling.repetition_penalty,
        "repeat_last_n": -1 if sampling.repetition_penalty != 1 else 64,
        # The order in which vLLM and transformers apply them.
        "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
        # Its seeds have 32 bits, and the highest means none.
        "seed": -1 if sampling.seed is None else sampling.seed % (2**32 - 1),
        "logit_bias": [[key, False if bias == BANNED else bias] for key, bias in biases],
        "n_probs": 0 if sampling.logprobs is None else max(sampling.logprobs, 1),
    }
    return body | _grammar(sampling.grammar) if sampling.grammar else body


def _grammar(grammar: Matcher) -> dict[str, Any]:
    if grammar.kind == "json_schema":
        return {"json_schema": grammar.source}
    if grammar.kind == "gbnf":
        return {"grammar": grammar.source}
    spelled = ("".join(f"\\U{ord(char):08x}" for char in text) for text in grammar.source)
    return {"grammar": "root ::= " + " | ".join(f'"{text}"' for text in spelled)}


def _skipped(schema: dict[str, Any]) -> Iterator[str]:
    yield from (key for key in _SKIPPED if key in schema)
    if schema.get("type") != "integer":
        yield from (f"{key} on anything but an integer" for key in _BOUNDS if key in schema)
    if schema.get("format") not in _FORMATS:
        yield f"the format {schema['format']!r}"
    if (pattern := str(schema.get("pattern", ""))) and (pattern[0], pattern[-1]) != ("^", "$"):
        yield "a pattern without ^ and $"
    if "pattern" in schema and ("minLength" in schema or "maxLength" in schema):
        yield "a length beside a pattern"
    if "properties" in schema and ("anyOf" in schema or "oneOf" in schema):
        yield "properties beside anyOf or oneOf"
