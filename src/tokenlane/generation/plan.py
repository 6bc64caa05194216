"""`Plan`: a request that has been checked against the model, ready to be written out or run."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct

from tokenlane.engines.engine import Sampling
from tokenlane.errors import InvalidInput
from tokenlane.generation.check import JsonCheck, Promise
from tokenlane.generation.episodes.turn import NextTurn
from tokenlane.generation.prompts import Rendered
from tokenlane.generation.request import Chat, GenerationRequest, Grammar
from tokenlane.grammar.bad_words import BadWords
from tokenlane.grammar.matcher import Matcher, copy_ending_at
from tokenlane.grammar.sources import Reasoning
from tokenlane.prompt import Prompt, count_ids, with_format
from tokenlane.reply.detokenizer import Stops
from tokenlane.reply.ends import reply_end_ids
from tokenlane.reply.formats.format import as_json_list
from tokenlane.reply.reader import ReplyReader, ReplyRules
from tokenlane.reply.text_readers import IdReader, Reader, TextReader
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of

MAX_CHOICES = 256
_MAX_BIAS = 100.0
# vLLM's and llama.cpp's clients send this to ask for no seed.
_NO_SEED = -1
# An engine may gather so many ids that nobody waits for. A larger number would spare little more.
_UNWATCHED_INTERVAL = 32


class ModelFacts(Struct, frozen=True):
    """What all the plans of a model have in common."""

    tokenizer: Tokenizer | None
    end_ids: frozenset[int]
    context: int | None
    # The sampling options of a request that sets none.
    sampling_defaults: Mapping[str, Any]
    # The operator's limit on the ids of any reply.
    max_new_tokens: int | None


class Constraint(Struct, frozen=True):
    """The grammar that a reply is under, if any."""

    # As the render routes pass it on: the request's own, or one for calls to its tools.
    grammar: Grammar | None = None
    # The same, compiled. It holds once the `reasoning` is over, if the model may reason.
    matcher: Matcher | None = None
    reasoning: Reasoning | None = None
    # What it makes of calls. They come in the model's own format, where a lazy grammar leaves the
    # reply free until one opens, or else as a JSON list.
    calls: Literal["own", "lazy", "json_list"] | None = None
    # What its JSON must fit, if it is about JSON.
    promise: Promise | None = None
    # Why tokenlane cannot hold a reply to the grammar, which another server may.
    refusal: InvalidInput | None = None

    @property
    def allows_reasoning(self) -> bool:
        return self.matcher is None or self.reasoning is not None or self.calls == "lazy"


class Plan(Struct, frozen=True):
    request: GenerationRequest
    facts: ModelFacts
    prompts: list[Rendered]
    constraint: Constraint = Constraint()
    bad_words: BadWords | None = None
    # The engine's LoRA adapter that the request names as its model.
    adapter: str | None = None
    # Where its replies are recorded, if it is a turn of an episode.
    turn: NextTurn | None = None

    @property
    def prompt_tokens(self) -> int:
        count = 0
        for rendered in self.prompts:
            count += count_ids(rendered.prompt)
        return count

    @property
    def is_steered(self) -> bool:
        """Whether its replies need any of `wrappers.py`."""
        has_budget = self.request.thinking_budget is not None and self.facts.tokenizer
        return bool(self.constraint.matcher or self.bad_words or has_budget)

    @property
    def _may_stop_engine(self) -> bool:
        """Whether only tokenlane can see where to stop, so that a late step would waste work."""
        request = self.request
        has_budget = request.thinking_budget is not None
        return bool(request.stops.stop or request.single_call or self.bad_words or has_budget)

    def max_tokens(self, prompt: Prompt) -> int | None:
        """The most ids that a reply may have, if the request or the context limits them."""
        asked = self.request.max_tokens
        if cap := self.facts.max_new_tokens:
            asked = cap if asked is None else min(asked, cap)
        if self.facts.context is None:
            return asked
        room = self.facts.context - count_ids(prompt)
        return room if asked is None else min(asked, room)

    def check_can_generate(self) -> None:
        """Refuse what is sound, and what only tokenlane cannot do. Render passes that on."""
        for name in self.request.for_other_servers or ():
            raise InvalidInput(f"{name} is not supported on this route. Leave it out.", param=name)
        if self.constraint.refusal:
            raise self.constraint.refusal
        count = len(self.prompts) * self.request.n
        if count > MAX_CHOICES:
            raise InvalidInput(
                f"The prompts and n make {count} choices, and the limit is {MAX_CHOICES}. Send "
                "fewer.",
                param="prompt",
            )

    def sampling(
        self, prompt: Prompt, index: int, headers: Mapping[str, str], is_streaming: bool
    ) -> Sampling:
        """How the engine samples one of a prompt's `n` replies."""
        request = self.request
        options = {**self.facts.sampling_defaults, **msgspec.to_builtins(request.sampling)}
        options["top_k"] = max(options.get("top_k", 0), 0)
        options["logit_bias"] = {
            token_id: min(max(bias, -_MAX_BIAS), _MAX_BIAS)
            for token_id, bias in options.get("logit_bias", {}).items()
        }
        matcher = self.constraint.matcher
        seed = options.pop("seed", _NO_SEED)
        if self.turn:
            options.setdefault("logprobs", 0)
            options |= {"is_recorded": True, "routed_experts_start": self.turn.experts_start}
        return Sampling(
            **options,
            max_tokens=self.max_tokens(prompt),
            stop_ids=self._stop_ids(prompt),
            min_tokens=request.stops.min_tokens,
            ignore_eos=request.stops.ignore_eos,
            # With one seed, all the replies would be the same.
            seed=None if seed == _NO_SEED else seed ^ (index << 20),
            bad_words=self.bad_words,
            grammar=copy_ending_at(matcher, self.end_ids(prompt)) if matcher else None,
            cache_salt=request.input.cache_salt,
            priority=request.priority,
            adapter=self.adapter,
            headers=headers,
            stream_interval=1 if is_streaming or self._may_stop_engine else _UNWATCHED_INTERVAL,
        )

    def reader(self, prompt: Prompt, stops: Stops, *, as_list: bool | None = None) -> Reader:
        """A new reader, for one reply to the prompt.

        A stream that is resumed says by `as_list` in which format it began to read calls.
        """
        tokenizer = self.facts.tokenizer
        request = self.request
        if tokenizer is None:
            return IdReader(self.facts.end_ids, stops)
        if not isinstance(request.input, Chat):
            return TextReader(tokenizer, prompt.ids, stops)
        if as_list or (as_list is None and self.constraint.calls == "json_list"):
            prompt = with_format(prompt, as_json_list(prompt.reply_format))
        rules = ReplyRules(
            single_call=request.single_call,
            include_reasoning=request.include_reasoning,
        )
        return ReplyReader(core_of(tokenizer), prompt, stops, rules)

    def json_check(self) -> JsonCheck | None:
        """A new check for one reply, if the request was promised JSON."""
        promise = self.constraint.promise
        stops = self.request.stops
        if promise is None or self.facts.tokenizer is None:
            return None
        shows_end = stops.include_stop_str_in_output and not stops.skip_special_tokens
        spelling = core_of(self.facts.tokenizer).spelling
        end_ids = self.end_ids(self.prompts[0].prompt) if shows_end else ()
        return JsonCheck(promise, list(map(spelling, end_ids)))

    def end_ids(self, prompt: Prompt) -> frozenset[int]:
        """The ids with which the model ends its reply to the prompt."""
        if self.facts.tokenizer is None:
            return self.facts.end_ids
        return reply_end_ids(core_of(self.facts.tokenizer), prompt.reply_format)

    def _stop_ids(self, prompt: Prompt) -> frozenset[int]:
        stops = self.request.stops
        ids = frozenset(stops.stop_token_ids or ())
        return ids if stops.ignore_eos else ids | self.end_ids(prompt)
