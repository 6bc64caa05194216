"""The checks of a request's values that need no prompt."""

from tokenlane.errors import InvalidInput
from tokenlane.reply.stops import check_stops
from tokenlane.service.request import GenerationRequest, Texts
from tokenlane.tokenizer.checks import check_ids

MAX_PROMPTS = 4096


def check_values(request: GenerationRequest, id_limit: int) -> None:
    """`id_limit` is one more than the highest id that a request may name."""
    sampling = request.sampling
    stops = request.stops
    if sampling.logit_bias:
        check_ids(list(sampling.logit_bias), id_limit, "logit_bias")
    if sampling.allowed_token_ids:
        check_ids(sampling.allowed_token_ids, id_limit, "allowed_token_ids")
    elif sampling.allowed_token_ids is not None:
        raise InvalidInput(
            "allowed_token_ids is empty. Name an id, or leave it out.", param="allowed_token_ids"
        )
    if stops.stop:
        check_stops(stops.stop)
    if stops.stop_token_ids:
        check_ids(stops.stop_token_ids, id_limit, "stop_token_ids")
    if len(request.grammars) > 1:
        first, second = request.grammars[:2]
        raise InvalidInput(
            f"A reply can follow only one grammar, and there is a {first.kind} in {first.param} "
            f"and a {second.kind} in {second.param}. Leave one out.",
            param=second.param,
        )


def check_ids_only(request: GenerationRequest) -> None:
    """Refuse what a server without a tokenizer cannot do."""
    if not isinstance(request.input, Texts):
        raise needs_tokenizer("A chat", "messages")
    if request.grammars:
        raise needs_tokenizer("Structured output", "response_format")
    uses_text = {
        "stop": request.stops.stop,
        "bad_words": request.bad_words,
        "echo": request.input.echo,
    }
    for name, value in uses_text.items():
        if value:
            raise needs_tokenizer(name, name)


def needs_tokenizer(what: str, param: str | None = None) -> InvalidInput:
    return InvalidInput(
        f"{what} needs a tokenizer, and the server runs with --skip-tokenizer-init. Send only ids, "
        "to /v1/completions, or start the server without that flag.",
        param=param,
    )


def check_prompt_count(count: int, param: str) -> None:
    if count > MAX_PROMPTS:
        raise InvalidInput(
            f"There are {count} prompts, and the limit is {MAX_PROMPTS}. Send fewer.", param=param
        )
