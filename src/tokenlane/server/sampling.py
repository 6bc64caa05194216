"""An OpenAI request's sampling fields, as vLLM's `sampling_params`."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from tokenlane.errors import InvalidInput
from tokenlane.reply.stops import check_stops
from tokenlane.server.wire import ChatRequest, CompletionRequest, Object

# Always sent. A model's generation_config.json overrides them, and a request overrides that.
_DEFAULTS = {
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_p": 1.0,
    "min_p": 0.0,
}
FROM_MODEL = ("repetition_penalty", "temperature", "top_p", "top_k", "min_p")
# Sent as they are, where a request has them.
_COPIED = (
    *_DEFAULTS,
    *("n", "top_k", "seed", "stop_token_ids", "bad_words", "logit_bias", "allowed_token_ids"),
    *("prompt_logprobs", "structured_outputs"),
)
_copied = attrgetter(*_COPIED)
_DELTAS, _FINAL_ONLY = 1, 2


def sampling_params(
    request: ChatRequest | CompletionRequest, generation_config: Mapping[str, Any], room: int | None
) -> Object:
    """`room` is how many ids the context has left for the reply."""
    stops = check_stops(request.stop) if request.stop else ()
    params: Object = _DEFAULTS | {
        "stop": stops,
        "stop_token_ids": (),
        "bad_words": (),
        "max_tokens": request.max_tokens or room,
        "output_kind": _DELTAS if request.stream else _FINAL_ONLY,
        "skip_clone": True,
        "skip_reading_prefix_cache": request.prompt_logprobs is not None,
    }
    for name in FROM_MODEL:
        if (value := generation_config.get(name)) is not None:
            params[name] = value
    for name, value in zip(_COPIED, _copied(request), strict=True):
        if value is not None:
            params[name] = value
    if stops and not request.include_stop_str_in_output:
        params["output_text_buffer_length"] = max(map(len, stops)) - 1
    for name in ("min_tokens", "ignore_eos", "include_stop_str_in_output"):
        if value := getattr(request, name):
            params[name] = value
    if not request.skip_special_tokens:
        params["skip_special_tokens"] = False
    if isinstance(request, ChatRequest):
        if request.logprobs:
            params["logprobs"] = request.top_logprobs or 0
    elif request.logprobs is not None:
        params["logprobs"] = request.logprobs
    if request.response_format and (wanted := structured_outputs(request.response_format)):
        params["structured_outputs"] = wanted
    return params


def structured_outputs(response_format: Object) -> Object | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json": schema}
    raise InvalidInput(
        'response_format must have the type "text", "json_object", or "json_schema" with a '
        '"json_schema" that has a "schema".',
        param="response_format",
    )
