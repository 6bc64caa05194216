"""A body as a `GenerationRequest`. Generation, render and derender all read it here."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Raw

from tokenlane.api.completions.bodies import AllowedTools, ChatRequest, CompletionRequest
from tokenlane.api.fields import Object, json_tools
from tokenlane.api.translation import only_allowed
from tokenlane.chat.messages.conversation import JsonMessages, JsonTools
from tokenlane.errors import InvalidInput
from tokenlane.generation.request import (
    Chat,
    Fit,
    GenerationRequest,
    Grammar,
    GrammarKind,
    SamplingOptions,
    Texts,
)
from tokenlane.reply.detokenizer import Stops
from tokenlane.tools import ToolChoice

# The keys of vLLM's `structured_outputs` that hold a grammar. Its other keys are options.
GRAMMAR_KINDS: dict[str, GrammarKind] = {
    "json": "json_schema",
    "json_object": "json_object",
    "regex": "regex",
    "choice": "choice",
    "grammar": "lark",
    "structural_tag": "structural_tag",
}
_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
_FOREIGN = (
    "kv_transfer_params",
    "ec_transfer_params",
    "best_of",
    "use_beam_search",
    "audio",
    "modalities",
    "web_search_options",
    "logprob_token_ids",
    "return_tokens_as_token_ids",
    "return_token_offsets",
    "vllm_xargs",
)
# Most bodies have none of these fields, which one comparison shows.
_RARE = ("response_format", "structured_outputs", *_GUIDED, *_FOREIGN)
_rare_fields = attrgetter(*_RARE)
_NONE_GIVEN = (None,) * len(_RARE)


def read_chat(body: ChatRequest, size: int) -> GenerationRequest:
    """`size` is the body's, in bytes."""
    if body.top_logprobs and not body.logprobs:
        raise InvalidInput("top_logprobs needs logprobs. Set that to true.", param="top_logprobs")
    tools, tool_choice = read_tools(body.tools, body.tool_choice)
    chat = Chat(
        size=size,
        messages=JsonMessages(map(bytes, body.messages)),
        tools=tools,
        tool_choice=tool_choice,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        reasoning_effort=body.reasoning_effort,
        template_kwargs=with_documents(body.chat_template_kwargs, body.documents),
        chat_template=body.chat_template,
        add_special_tokens=body.add_special_tokens,
        cache_salt=body.cache_salt,
        wants_offsets=bool(body.return_token_offsets),
    )
    fit = Fit(
        max_prompt_tokens=body.max_prompt_tokens,
        overflow=body.overflow,
        truncate=body.truncate_prompt_tokens,
        side=body.truncation_side or "left",
    )
    has_rare = body.echo or _rare_fields(body) != _NONE_GIVEN
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    budget = body.thinking_token_budget
    return GenerationRequest(
        model=body.model,
        input=chat,
        fit=fit,
        n=body.n or 1,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        sampling=_sampling(body, logprobs, body.prompt_logprobs),
        stops=_stops(body),
        bad_words=body.bad_words,
        grammars=tuple(_grammars(body)) if has_rare else (),
        single_call=body.parallel_tool_calls is False,
        include_reasoning=body.include_reasoning,
        thinking_budget=None if budget == -1 else budget,
        priority=body.priority,
        foreign=_foreign(body) if has_rare else None,
    )


def read_tools(
    tools: Raw | None, choice: ToolChoice | None
) -> tuple[JsonTools | None, ToolChoice | None]:
    """The tools for the prompt, and the chat's `tool_choice`."""
    if not (type(choice) is dict and choice.get("type") == "allowed_tools"):
        return json_tools(tools), choice
    try:
        allowed = msgspec.convert(choice.get("allowed_tools"), AllowedTools)
    except msgspec.ValidationError as error:
        raise InvalidInput(
            f"tool_choice.allowed_tools is not valid: {error!s:.300}", param="tool_choice"
        ) from None
    names = {tool.function.name for tool in allowed.tools}
    return only_allowed(json_tools(tools), names), allowed.mode


def read_completion(body: CompletionRequest, size: int) -> GenerationRequest:
    if body.suffix:
        raise InvalidInput("suffix is not supported. Leave it out.", param="suffix")
    texts = Texts(
        size=size,
        prompts=prompts_of(body.prompt, "prompt"),
        echo=bool(body.echo),
        add_special_tokens=body.add_special_tokens,
        cache_salt=body.cache_salt,
        wants_offsets=bool(body.return_token_offsets),
    )
    prompt_logprobs = body.prompt_logprobs
    if prompt_logprobs is None and body.echo:
        prompt_logprobs = body.logprobs
    return GenerationRequest(
        model=body.model,
        input=texts,
        fit=Fit(truncate=body.truncate_prompt_tokens, side=body.truncation_side or "left"),
        n=body.n or 1,
        max_tokens=body.max_tokens,
        sampling=_sampling(body, body.logprobs, prompt_logprobs),
        stops=_stops(body),
        bad_words=body.bad_words,
        grammars=tuple(_grammars(body)),
        priority=body.priority,
        foreign=_foreign(body),
    )


def prompts_of(given: Any, param: str) -> list[str | list[int]]:
    """From one text, one list of ids, or a list of either."""
    if isinstance(given, str):
        return [given]
    kinds = set(map(type, given))
    if kinds == {int}:
        return [given]
    if not kinds or int in kinds:
        raise InvalidInput(
            f"{param} must be a text, a list of ids, or a list of at least one of those.",
            param=param,
        )
    return list(given)


def with_documents(variables: Object | None, documents: list[Object] | None) -> Object | None:
    return variables if documents is None else {**(variables or {}), "documents": documents}


def _sampling(
    body: ChatRequest | CompletionRequest, logprobs: int | None, prompt_logprobs: int | None
) -> SamplingOptions:
    return SamplingOptions(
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


def _stops(body: ChatRequest | CompletionRequest) -> Stops:
    return Stops(
        stop=body.stop or None,
        stop_token_ids=body.stop_token_ids,
        min_tokens=body.min_tokens,
        include_stop_str_in_output=body.include_stop_str_in_output,
        ignore_eos=body.ignore_eos,
        skip_special_tokens=body.skip_special_tokens,
    )


def _grammars(body: ChatRequest | CompletionRequest) -> Iterator[Grammar]:
    if body.response_format and (grammar := _response_format(body.response_format)):
        yield grammar
    for key, source in (body.structured_outputs or {}).items():
        if key in GRAMMAR_KINDS and _is_given(source):
            yield Grammar(GRAMMAR_KINDS[key], source, "structured_outputs")
    for name in _GUIDED:
        if _is_given(source := getattr(body, name)):
            yield Grammar(GRAMMAR_KINDS[name.removeprefix("guided_")], source, name)


def _response_format(given: Object) -> Grammar | None:
    match given:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return Grammar("json_object", True, "response_format")
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)} as named}:
            return Grammar("json_schema", schema, "response_format", named.get("strict") is True)
    raise InvalidInput(
        'response_format must have the type "text", "json_object", or "json_schema" with a '
        '"json_schema" that has a "schema".',
        param="response_format",
    )


def _foreign(body: ChatRequest | CompletionRequest) -> Object:
    given = {name: getattr(body, name) for name in _FOREIGN}
    if isinstance(body, ChatRequest):
        given["echo"] = body.echo
    else:
        given["thinking_token_budget"] = body.thinking_token_budget
    given["structured_outputs"] = {
        key: value
        for key, value in (body.structured_outputs or {}).items()
        if key not in GRAMMAR_KINDS and _is_given(value)
    }
    # These values ask for nothing that we do not do.
    harmless = {
        "best_of": body.n or 1,
        "modalities": ["text"],
        "vllm_xargs": {},
        "structured_outputs": {},
    }
    return {
        name: value
        for name, value in given.items()
        if _is_given(value) and value != harmless.get(name)
    }


def _is_given(value: object) -> bool:
    return value is not None and value is not False
