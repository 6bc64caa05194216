"""The bodies of the OpenAI routes, and what they ask of a reply."""

from collections.abc import Mapping
from typing import Any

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
_UNSUPPORTED = {
    **dict.fromkeys(("best_of", "use_beam_search", "audio"), "Leave it out"),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params"), "Leave it out"),
    **dict.fromkeys(("prompt_logprobs", "return_token_offsets"), "Leave it out"),
    **dict.fromkeys(("guided_json", "guided_regex"), "Use structured_outputs"),
    **dict.fromkeys(("guided_choice", "guided_grammar"), "Use structured_outputs"),
}
_GRAMMARS = {
    "json": "json_schema",
    "json_object": "json_object",
    "regex": "regex",
    "choice": "choice",
    "grammar": "lark",
}


class ChatCompletionRequest(ChatRequest, kw_only=True):
    """The fields that it adds are read only to be refused."""

    audio: Any = None
    use_beam_search: Any = None
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None


class TextCompletionRequest(CompletionRequest, kw_only=True):
    """The fields that it adds are read only to be refused."""

    best_of: int | None = None
    use_beam_search: Any = None
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None

    def __post_init__(self) -> None:
        if self.best_of == (self.n or 1):
            self.best_of = None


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
    for name, mend in _UNSUPPORTED.items():
        if (value := getattr(request, name, None)) is not None and value is not False:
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
