"""`GenerationRequest`: what a client asks for, whichever protocol it spoke.

Nothing in it has been checked against the model. `ServedModel.plan` does that.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from tokenlane.chat.messages.conversation import ChatInput, JsonMessages, JsonTools
from tokenlane.errors import InvalidInput
from tokenlane.reply.detokenizer import Stops, check_stops
from tokenlane.tokenizer.checks import check_ids
from tokenlane.tokenizer.tokenizer import Side

GrammarKind = Literal["json_schema", "json_object", "regex", "choice", "lark", "structural_tag"]
MAX_PROMPTS = 4096


class Chat(ChatInput, frozen=True, kw_only=True):
    """A conversation in OpenAI's shape, which is the one that templates read."""

    # These two are still JSON, and are decoded only if they were not seen before.
    messages: JsonMessages
    tools: JsonTools | None = None
    # Whether the prompt shows a tool that is not among the `tools_in_effect`.
    bars_tools: bool = False
    # The names of the custom tools, each with the pattern that its input must match, if any.
    input_patterns: Mapping[str, str | None] = {}
    # False if its last message in the user's role is not the user's own, and so is never refused.
    may_end_with_user: bool = True
    # The bytes that it took on the wire, by which the pool decides where to work on it.
    size: int
    add_special_tokens: bool = False
    wants_offsets: bool = False
    wants_spellings: bool = False

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or type(self.tool_choice) is dict


class Texts(Struct, frozen=True, kw_only=True):
    """Prompts that pass no template. Each is a text, or ids."""

    prompts: Sequence[str | list[int]]
    # The field that the client wrote them in, for errors.
    param: str = "prompt"
    # Whether a special token that a text spells is encoded as ordinary characters.
    split_special_tokens: bool = False
    # Whether each reply begins with its prompt.
    echo: bool = False
    # The rest are as a chat's.
    size: int
    add_special_tokens: bool = False
    wants_offsets: bool = False
    wants_spellings: bool = False
    cache_salt: str | None = None


class Fit(Struct, frozen=True, kw_only=True):
    """What to do with a prompt that is too long."""

    max_prompt_tokens: int | None = None
    overflow: Literal["error", "drop_oldest"] = "error"
    # As vLLM's `truncate_prompt_tokens`: -1 means all that the context has room for.
    truncate: int | None = None
    side: Side = "left"
    # Whether the prompt must leave room for all of `max_tokens`. If not, the reply is cut sooner.
    reserves_max_tokens: bool = True


class SamplingOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """None leaves an option to the model's defaults."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    # How many alternatives to score beside each id of the reply, and of the prompt.
    logprobs: int | None = None
    prompt_logprobs: int | None = None


class Grammar(Struct, frozen=True):
    kind: GrammarKind
    source: Any
    # The field that the client wrote it in, for errors.
    param: str
    # Whether a schema is refused unless a grammar can enforce all of it.
    strict: bool = False
    # Whether a reply need fit only those keywords that a grammar can enforce.
    is_best_effort: bool = False


class GenerationRequest(Struct, frozen=True, kw_only=True):
    model: str | None = None
    input: Chat | Texts
    fit: Fit = Fit()
    # How many replies each prompt gets.
    n: int = 1
    max_tokens: int | None = None
    sampling: SamplingOptions = SamplingOptions()
    stops: Stops = Stops()
    bad_words: list[str] | None = None
    # A protocol can have several fields for a grammar, and only one may be used.
    grammars: tuple[Grammar, ...] = ()
    # Whether a reply ends after its first tool call.
    single_call: bool = False
    include_reasoning: bool = True
    # The most ids that the reasoning may take.
    thinking_budget: int | None = None
    priority: int = 0
    # Fields that only other servers honour, by name. Generation refuses them, and render may
    # pass them on.
    for_other_servers: Mapping[str, Any] = {}


def with_thinking(template_kwargs: Mapping[str, Any] | None, is_on: bool) -> dict[str, Any]:
    """Templates read whether to reason under one of these two names."""
    return {**(template_kwargs or {}), "enable_thinking": is_on, "thinking": is_on}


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
