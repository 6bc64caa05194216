"""The fields that say how to sample a reply. Every generating protocol takes all of them."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Annotated, Any

from msgspec import Meta, Raw

from tokenlane.api.fields import IMAGE_OPTIONS, Body, Count, CountOrAll, Object, TokenId
from tokenlane.api.reading import Fields, NoEffect, is_true, refusing, refusing_to_generate
from tokenlane.errors import InvalidInput
from tokenlane.generation.plan import Plan
from tokenlane.generation.request import (
    Chat,
    Fit,
    GenerationRequest,
    Grammar,
    GrammarKind,
    SamplingOptions,
    Texts,
)
from tokenlane.generation.updates import Update
from tokenlane.prompt import ids_json
from tokenlane.reply.detokenizer import Stops

Penalty = Annotated[float, Meta(ge=-2, le=2)]

# The keys of vLLM's `structured_outputs` that hold a grammar. Its other keys are options.
GRAMMAR_KINDS: dict[str, GrammarKind] = {
    "json": "json_schema",
    "json_object": "json_object",
    "regex": "regex",
    "choice": "choice",
    "grammar": "lark",
    "structural_tag": "structural_tag",
}
# vLLM's older fields for the same, and SGLang's.
_GRAMMAR_FIELDS: dict[str, GrammarKind] = {
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "lark",
    "json_schema": "json_schema",
    "regex": "regex",
    "ebnf": "lark",
}
# Most bodies have none of these fields, which one comparison shows.
_grammar_sources = attrgetter("structured_outputs", *_GRAMMAR_FIELDS)
_NONE_GIVEN = (None,) * (1 + len(_GRAMMAR_FIELDS))

_REFUSED = (
    IMAGE_OPTIONS
    # These are vLLM's.
    | refusing_to_generate(
        "ec_transfer_params",
        "kv_transfer_params",
        "logprob_token_ids",
        "repetition_detection",
        "return_prompt_text",
        "return_tokens_as_token_ids",
        "return_weight_versions",
        "use_beam_search",
        "vllm_xargs",
        "watermarking",
    )
    # The rest are SGLang's.
    | refusing(
        "bootstrap_host",
        "bootstrap_port",
        "bootstrap_room",
        "custom_logit_processor",
        "custom_params",
        "return_cached_tokens_details",
        "return_flat_raw_output_top_logprobs",
        "return_flat_raw_sampling_mask",
        "return_hidden_states",
        "return_meta_info",
        "return_routed_experts",
        "return_sampling_mask",
        "return_spec_tokens_details",
        "session_params",
        "watermark",
    )
    | refusing(
        "return_input_ids_in_sglext",
        "return_output_ids_in_sglext",
        "return_prompt_token_ids",
        advice="Set return_token_ids.",
    )
    | refusing("input_ids", advice="Send ids as the prompt of /v1/completions.")
    | refusing("extra_key", advice="Set cache_salt.")
    | refusing("lora_path", advice="Name the adapter as the model.")
    | refusing("no_stop_trim", advice="Set include_stop_str_in_output.")
    | refusing("stop_regex", advice="List the strings in stop.")
    | refusing("separate_reasoning", unless=is_true)
)


class SamplingFields(Body, kw_only=True):
    refused = _REFUSED

    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[TokenId] | None = None
    bad_words: list[str] | None = None
    # OpenAI's name and Anthropic's. A reply ends at the strings of both.
    stop: str | list[str] | None = None
    stop_sequences: list[str] | None = None
    stop_token_ids: list[TokenId] | None = None
    min_tokens: Count | None = None
    include_stop_str_in_output: bool | None = False
    ignore_eos: bool | None = False
    skip_special_tokens: bool | None = True
    thinking_token_budget: CountOrAll | None = None
    structured_outputs: Object | None = None
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None
    json_schema: Any = None
    regex: Any = None
    ebnf: Any = None
    stream: bool | None = False
    return_token_ids: bool | None = None
    cache_salt: str | None = None
    priority: int | None = None

    user: NoEffect = None
    session_id: NoEffect = None
    rid: NoEffect = None
    custom_labels: NoEffect = None
    service_tier: NoEffect = None
    routed_dp_rank: NoEffect = None
    disagg_prefill_dp_rank: NoEffect = None
    stream_interval: NoEffect = None
    spaces_between_special_tokens: NoEffect = None
    mm_payload: NoEffect = None
    return_mm_kwargs: NoEffect = None


class NamedSchema(Fields):
    schema: Object | None = None
    strict: bool | None = None
    # A response repeats these two, and the model does not see them.
    name: str | None = None
    description: str | None = None


class AnswerFormat(NamedSchema):
    """OpenAI's. Chat Completions has the schema in `json_schema`, and Responses beside the type."""

    type: str | None = None
    json_schema: NamedSchema | None = None

    def grammars(self, param: str) -> tuple[Grammar, ...]:
        named = self.json_schema or self
        if self.type == "text" or self == AnswerFormat():
            return ()
        if self.type == "json_object" and named.schema is None:
            return (Grammar("json_object", True, param),)
        if self.type in ("json_schema", "json_object") and named.schema is not None:
            strict = bool(named.strict or self.strict)
            return (Grammar("json_schema", named.schema, param, strict, is_best_effort=not strict),)
        raise InvalidInput(
            f'{param} has the type {self.type!r:.60}. It must be "text", "json_object", or '
            '"json_schema" with a "schema".',
            param=param,
        )


class ReturnedIds:
    """For `return_token_ids`, in a protocol whose answer is one reply."""

    def __init__(self, body: SamplingFields, plan: Plan) -> None:
        self._prompt = plan.prompts[0].prompt if body.return_token_ids else None
        self._ids: list[int] = []

    @property
    def are_wanted(self) -> bool:
        return self._prompt is not None

    def add(self, update: Update) -> None:
        if self._prompt is not None:
            self._ids += update.ids

    def as_json(self) -> Object:
        if self._prompt is None:
            return {}
        return {"prompt_token_ids": Raw(ids_json(self._prompt)), "token_ids": self._ids}


def request_of(
    body: SamplingFields,
    source: Chat | Texts,
    fit: Fit,
    *,
    max_tokens: int | None,
    n: int = 1,
    logprobs: int | None = None,
    prompt_logprobs: int | None = None,
    grammars: tuple[Grammar, ...] = (),
    single_call: bool = False,
    include_reasoning: bool = True,
    thinking_budget: int | None = None,
) -> GenerationRequest:
    """The keywords are what each protocol spells in its own way."""
    for_other_servers = body.for_other_servers
    if _grammar_sources(body) != _NONE_GIVEN:
        grammars += tuple(_grammars(body))
        if options := _grammar_options(body):
            for_other_servers = {**for_other_servers, "structured_outputs": options}
    if body.thinking_token_budget not in (None, -1):
        thinking_budget = body.thinking_token_budget
    sampling = SamplingOptions(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        min_p=body.min_p,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        seed=body.seed,
        logit_bias=body.logit_bias,
        allowed_token_ids=body.allowed_token_ids,
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
    )
    return GenerationRequest(
        model=body.model,
        input=source,
        fit=fit,
        n=n,
        max_tokens=max_tokens,
        sampling=sampling,
        stops=_stops(body),
        bad_words=body.bad_words,
        grammars=grammars,
        single_call=single_call,
        include_reasoning=include_reasoning,
        thinking_budget=thinking_budget,
        priority=body.priority or 0,
        for_other_servers=for_other_servers,
    )


def _stops(body: SamplingFields) -> Stops:
    strings = body.stop or []
    if isinstance(strings, str):
        strings = [strings]
    return Stops(
        stop=[*strings, *(body.stop_sequences or ())] or None,
        stop_token_ids=body.stop_token_ids,
        min_tokens=body.min_tokens or 0,
        include_stop_str_in_output=bool(body.include_stop_str_in_output),
        ignore_eos=bool(body.ignore_eos),
        skip_special_tokens=body.skip_special_tokens is not False,
    )


def _grammars(body: SamplingFields) -> Iterator[Grammar]:
    for key, source in (body.structured_outputs or {}).items():
        if key in GRAMMAR_KINDS and _is_given(source):
            yield Grammar(GRAMMAR_KINDS[key], source, "structured_outputs")
    for name, kind in _GRAMMAR_FIELDS.items():
        if _is_given(source := getattr(body, name)):
            yield Grammar(kind, source, name)


def _grammar_options(body: SamplingFields) -> Object:
    given = (body.structured_outputs or {}).items()
    return {key: value for key, value in given if key not in GRAMMAR_KINDS and _is_given(value)}


def _is_given(value: object) -> bool:
    return value is not None and value is not False
