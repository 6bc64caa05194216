"""An OpenAI request's sampling fields, as vLLM's `sampling_params`."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from tokenlane.errors import InvalidInput
from tokenlane.reply.stops import check_stops
from tokenlane.server.wire import ChatRequest, CompletionRequest, Generation, Object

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
    *("prompt_logprobs", "structured_outputs", "min_tokens", "ignore_eos"),
    *("include_stop_str_in_output", "skip_special_tokens"),
)
_copied = attrgetter(*_COPIED)
_NOT_GIVEN = _copied(Generation())
_DELTAS, _FINAL_ONLY = 1, 2
_UNSET = {
    **dict.fromkeys(("stop", "stop_token_ids", "bad_words"), ()),
    "output_kind": _FINAL_ONLY,
    "skip_clone": True,
    "skip_reading_prefix_cache": False,
}


def model_defaults(generation_config: Mapping[str, Any]) -> Object:
    """The `sampling_params` of a request that sets nothing."""
    own = {name: value for name in FROM_MODEL if (value := generation_config.get(name)) is not None}
    return _DEFAULTS | _UNSET | own


def sampling_params(
    request: ChatRequest | CompletionRequest, defaults: Object, room: int | None
) -> Object:
    """`room` is how many ids the context has left for the reply."""
    params = defaults | {"max_tokens": request.max_tokens or room}
    if (given := _copied(request)) != _NOT_GIVEN:
        params |= {
            name: value
            for name, value, default in zip(_COPIED, given, _NOT_GIVEN, strict=True)
            if value != default
        }
        params["skip_reading_prefix_cache"] = request.prompt_logprobs is not None
    if request.stream:
        params["output_kind"] = _DELTAS
    if request.stop:
        params["stop"] = stops = check_stops(request.stop)
        if not request.include_stop_str_in_output:
            params["output_text_buffer_length"] = max(map(len, stops)) - 1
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
