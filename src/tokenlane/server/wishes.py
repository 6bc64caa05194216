"""The bodies of the OpenAI routes, and what they ask of a reply."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, defstruct

from tokenlane.engines.engine import Sampling
from tokenlane.errors import InvalidInput, TokenlaneError
from tokenlane.server.sampling import FROM_MODEL, structured_outputs
from tokenlane.server.wire import STOP_OPTIONS, ChatRequest, CompletionRequest, Generation, Object
from tokenlane.service.jobs import Wishes

_COPIED = (
    *FROM_MODEL,
    *("max_tokens", "min_tokens", "ignore_eos", "presence_penalty", "frequency_penalty", "seed"),
    *("allowed_token_ids", "cache_salt", "priority"),
)
# Fields that change a reply elsewhere, and would not here.
_UNSUPPORTED = (
    *("best_of", "use_beam_search", "audio", "modalities", "web_search_options", "echo"),
    *("prompt_logprobs", "logprob_token_ids", "return_tokens_as_token_ids", "return_token_offsets"),
    *("kv_transfer_params", "ec_transfer_params", "thinking_token_budget", "vllm_xargs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
_GRAMMARS = {
    "json": "json_schema",
    "json_object": "json_object",
    "regex": "regex",
    "choice": "choice",
    "grammar": "lark",
}


def _with_unsupported(name: str, base: type[Generation]) -> type[Struct]:
    """The fields that it adds are read only to be refused."""
    added = [(field, Any, None) for field in _UNSUPPORTED if field not in base.__struct_fields__]
    return defstruct(name, added, bases=(base,), kw_only=True, module=__name__)


ChatCompletionRequest = _with_unsupported("ChatCompletionRequest", ChatRequest)
TextCompletionRequest = _with_unsupported("TextCompletionRequest", CompletionRequest)


def wishes_of(
    request: ChatRequest | CompletionRequest, generation_config: Mapping[str, Any]
) -> Wishes:
    _check(request)
    given = {name: generation_config.get(name) for name in FROM_MODEL}
    given |= {name: value for name in _COPIED if (value := getattr(request, name)) is not None}
    biases = (request.logit_bias or {}).items()
    given |= {
        "top_k": max(given["top_k"] or 0, 0),
        "stop_ids": frozenset(request.stop_token_ids or ()),
        "logit_bias": {token_id: min(max(bias, -100.0), 100.0) for token_id, bias in biases},
        "logprobs": _logprobs(request),
    }
    return Wishes(
        n=request.n or 1,
        sampling=Sampling(**{name: value for name, value in given.items() if value is not None}),
        stops={name: getattr(request, name) for name in STOP_OPTIONS},
        bad_words=request.bad_words or [],
        grammar=_grammar(request),
    )


def in_request_terms(error: TokenlaneError, request: Generation) -> TokenlaneError:
    """The compiler and the engines name a kind of grammar, where a client knows only its field."""
    if not isinstance(error, InvalidInput) or error.param not in _GRAMMARS.values():
        return error
    fields = (name for name in ("structured_outputs", "response_format") if getattr(request, name))
    return InvalidInput(str(error), param=next(fields, "tools"))


def _check(request: ChatRequest | CompletionRequest) -> None:
    honoured = {"best_of": request.n or 1, "modalities": ["text"], "vllm_xargs": {}}
    if isinstance(request, CompletionRequest):
        honoured["echo"] = True
    for name in _UNSUPPORTED:
        value = getattr(request, name)
        if value is not None and value is not False and value != honoured.get(name):
            mend = "Use structured_outputs" if name.startswith("guided_") else "Leave it out"
            raise InvalidInput(f"{name} is not supported on this route. {mend}.", param=name)
    if request.allowed_token_ids == []:
        raise InvalidInput(
            "allowed_token_ids is empty. Name an id, or leave it out.", param="allowed_token_ids"
        )


def _logprobs(request: ChatRequest | CompletionRequest) -> int | None:
    if isinstance(request, CompletionRequest):
        if request.echo and request.logprobs is not None:
            raise InvalidInput("A prompt has no logprobs here. Turn echo off.", param="echo")
        return request.logprobs
    if request.top_logprobs and not request.logprobs:
        raise InvalidInput("top_logprobs needs logprobs. Set that to true.", param="top_logprobs")
    return (request.top_logprobs or 0) if request.logprobs else None


def _grammar(request: ChatRequest | CompletionRequest) -> Object | None:
    formatted = request.response_format and structured_outputs(request.response_format)
    given = [
        (key, value)
        for source in (formatted, request.structured_outputs)
        for key, value in (source or {}).items()
        if value is not None and value is not False
    ]
    if not given:
        return None
    if len(given) > 1 or given[0][0] not in _GRAMMARS:
        raise InvalidInput(
            f"Give response_format, or structured_outputs with one of {', '.join(_GRAMMARS)}.",
            param="structured_outputs",
        )
    if request.ignore_eos:
        raise InvalidInput(
            "A grammar ends a reply with EOS. Turn ignore_eos off.", param="ignore_eos"
        )
    [(key, value)] = given
    return {_GRAMMARS[key]: value}
