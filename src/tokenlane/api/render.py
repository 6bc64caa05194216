"""For every protocol's render route: a plan as the request that vLLM's generate route takes."""

from typing import Literal

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from tokenlane.api.fields import Object, RawList, RawListOrNull
from tokenlane.api.ignored import FIELDS_HEADER, name_ignored, name_ignored_in
from tokenlane.api.image_hashes import vllm_hash
from tokenlane.api.route import Call
from tokenlane.api.sampling import GRAMMAR_KINDS, SamplingFields
from tokenlane.generation.plan import Plan
from tokenlane.generation.prompts import Rendered
from tokenlane.generation.request import Chat, GenerationRequest
from tokenlane.generation.settings import MediaHashes
from tokenlane.prompt import Prompt, ids_json, tools_of
from tokenlane.reply.detokenizer import check_stops

# The values of vLLM's `output_kind`.
_DELTAS = 1
_FINAL_ONLY = 2
# These are always sent. The model's defaults override them, and a request overrides those.
_BASE_PARAMS = {
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_p": 1.0,
    "min_p": 0.0,
    "stop": (),
    "stop_token_ids": (),
    "bad_words": (),
    "output_kind": _FINAL_ONLY,
    "skip_clone": True,
    "skip_reading_prefix_cache": False,
}
_GRAMMAR_KEYS = {kind: key for key, kind in GRAMMAR_KINDS.items()}
# Of the fields that only other servers honour, these go into `sampling_params`, under these names.
_PASSED_AS_PARAMS = {
    "logprob_token_ids": "logprob_token_ids",
    "repetition_detection": "repetition_detection",
    "structured_outputs": "structured_outputs",
    "thinking_token_budget": "thinking_token_budget",
    "vllm_xargs": "extra_args",
    "watermarking": "watermarking",
}
# With these, they are all that a `GenerateRequest` has a place for.
_PASSED = {"ec_transfer_params", "kv_transfer_params", "return_token_offsets", *_PASSED_AS_PARAMS}


class Placeholder(Struct):
    offset: int
    length: int


class Features(Struct):
    """Where the images lie. With no `kwargs_data`, it carries no pixels."""

    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[Placeholder]]
    kwargs_data: None = None


class ParseContext(Struct):
    tools: RawListOrNull
    tool_choice: str | Object
    parallel_tool_calls: bool | None
    include_reasoning: bool
    chat_template_kwargs: Object
    history_tool_call_cnt: int


class GenerateRequest(Struct, kw_only=True):
    request_id: str
    token_ids: RawList
    token_offsets: list[tuple[int, int]] | None
    features: Features | None
    content_parts: None = None
    sampling_params: Object
    model: str
    reasoning_ended: None = None
    reasoning_parser_kwargs: None = None
    return_token_ids: bool | None = None
    output_mode: Literal["tokens"] = "tokens"
    parse_context: ParseContext | None = None
    stream: bool
    stream_options: Object | None = None
    cache_salt: str | None
    priority: int
    kv_transfer_params: Object | None = None
    ec_transfer_params: Object | None = None
    dropped_messages: tuple[int, ...] | UnsetType = UNSET


async def render(
    call: Call, body: SamplingFields, request: GenerationRequest, request_id: str
) -> list[GenerateRequest]:
    """Any protocol's request, with an entry for each of its prompts."""
    plan = await call.model.plan(request)
    call.count_prompt(plan.prompt_tokens)
    unused = [name for name in request.for_other_servers if name not in _PASSED]
    name_ignored(call, FIELDS_HEADER, unused)
    name_ignored_in(call, plan.prompts[0])
    results = [_written(call, body, plan, each, request_id) for each in plan.prompts]
    if len(results) > 1:
        for index, result in enumerate(results):
            result.request_id += f"-{index}"
    return results


def _written(
    call: Call, body: SamplingFields, plan: Plan, rendered: Rendered, request_id: str
) -> GenerateRequest:
    request = plan.request
    prompt = rendered.prompt
    is_stream = bool(body.stream)
    result = GenerateRequest(
        request_id=request_id,
        token_ids=Raw(ids_json(prompt)),
        token_offsets=rendered.offsets,
        features=_features(prompt, call.model.settings.media_hashes) if prompt.media else None,
        sampling_params=_sampling_params(plan, prompt, is_stream),
        model=plan.adapter or call.model.name,
        return_token_ids=body.return_token_ids,
        stream=is_stream,
        cache_salt=call.model.salt_for(request.input.cache_salt),
        priority=request.priority,
        dropped_messages=prompt.dropped or UNSET,
    )
    if isinstance(request.input, Chat):
        result.parse_context = _parse_context(request, request.input, rendered)
    if request.for_other_servers:
        result.kv_transfer_params = request.for_other_servers.get("kv_transfer_params")
        result.ec_transfer_params = request.for_other_servers.get("ec_transfer_params")
    return result


def _sampling_params(plan: Plan, prompt: Prompt, is_stream: bool) -> Object:
    request = plan.request
    # Both of these leave out what has its default.
    params = {
        **_BASE_PARAMS,
        **plan.facts.sampling_defaults,
        **msgspec.to_builtins(request.sampling),
        **msgspec.to_builtins(request.stops),
        "max_tokens": plan.max_tokens(prompt),
    }
    # An engine finds the model's own end ids in its configs, and must be told of the others.
    further_end_ids = plan.end_ids(prompt) - plan.facts.end_ids
    if further_end_ids and not request.stops.ignore_eos:
        params["stop_token_ids"] = sorted(further_end_ids.union(request.stops.stop_token_ids or ()))
    if is_stream:
        params["output_kind"] = _DELTAS
    if request.n > 1:
        params["n"] = request.n
    if request.bad_words:
        params["bad_words"] = request.bad_words
    if request.thinking_budget is not None:
        params["thinking_token_budget"] = request.thinking_budget
    if request.sampling.prompt_logprobs is not None:
        params["skip_reading_prefix_cache"] = True
    if request.stops.stop:
        params["stop"] = stops = check_stops(request.stops.stop)
        if not request.stops.include_stop_str_in_output:
            params["output_text_buffer_length"] = max(map(len, stops)) - 1
    for name, value in request.for_other_servers.items():
        if name in _PASSED_AS_PARAMS:
            params[_PASSED_AS_PARAMS[name]] = value
    if "logprob_token_ids" in params:  # vLLM scores those ids in place of the best.
        params.pop("logprobs", None)
    if grammar := plan.constraint.grammar:
        options = params.get("structured_outputs", {})
        params["structured_outputs"] = {**options, _GRAMMAR_KEYS[grammar.kind]: grammar.source}
    return params


def _parse_context(request: GenerationRequest, chat: Chat, rendered: Rendered) -> ParseContext:
    is_prefill = chat.continue_final_message
    tools = chat.tools_in_effect or chat.tools
    return ParseContext(
        None if tools is None else Raw(tools),
        chat.tool_choice or ("auto" if tools_of(rendered.prompt) else "none"),
        not request.single_call,
        request.include_reasoning,
        {
            **(chat.template_kwargs or {}),
            "add_generation_prompt": not is_prefill and chat.add_generation_prompt is not False,
            "continue_final_message": is_prefill,
        },
        rendered.earlier_calls,
    )


def _features(prompt: Prompt, hashes: MediaHashes) -> Features:
    return Features(
        {"image": [vllm_hash(i.bytes, hashes) for i in prompt.media]},
        {"image": [Placeholder(item.offset, item.length) for item in prompt.media]},
    )
