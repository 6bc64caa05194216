"""A Responses body as a `GenerationRequest`."""

from typing import Any, Literal

from msgspec import Struct

from tokenlane.api.fields import (
    Alternatives,
    Body,
    Count,
    Object,
    Penalty,
    Positive,
    RawListOrNull,
    RawObject,
    Temperature,
    TopK,
    TopP,
)
from tokenlane.api.json_parts import encode
from tokenlane.api.responses.history import chat_messages
from tokenlane.api.responses.tools import Tools, choose, translate_tools
from tokenlane.api.route import Call
from tokenlane.api.translation import Translator, name_ignored_tools
from tokenlane.errors import InvalidInput
from tokenlane.generation.request import Chat, Fit, GenerationRequest, Grammar, SamplingOptions

_DROPS_TURNS = Fit(overflow="drop_oldest", reserves_max_tokens=False)
_KEEPS_ALL = Fit(reserves_max_tokens=False)
_WHOLE_HISTORY = "Send the whole conversation in input, with the output items of each response."
# The fields that need a server which stores things, and what to do without one.
_NEED_STORAGE = {
    "previous_response_id": _WHOLE_HISTORY,
    "conversation": _WHOLE_HISTORY,
    "background": "Leave it out, and wait for the answer or stream it.",
    "prompt": "Send the prompt's text in instructions.",
}


class ReasoningConfig(Struct):
    effort: str | None = None
    summary: str | None = None


class TextConfig(Struct):
    format: Object | None = None


class ResponsesRequest(Body, kw_only=True):
    input: str | list[RawObject] | None = None
    instructions: str | None = None
    tools: RawListOrNull = None
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    include: list[str] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    max_output_tokens: Positive | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    top_logprobs: Alternatives | None = None
    stream: bool | None = False
    # These are only repeated in the response.
    metadata: dict[str, str] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    # These are read only to be refused.
    previous_response_id: Any = None
    conversation: Any = None
    background: Any = None
    prompt: Any = None
    # The rest are vLLM's.
    top_k: TopK | None = None
    thinking_token_budget: Count | None = None
    chat_template_kwargs: Object | None = None
    cache_salt: str | None = None

    def includes(self, name: str) -> bool:
        return name in (self.include or ())


def read_responses(call: Call, body: ResponsesRequest) -> tuple[GenerationRequest, Tools]:
    for name, fix in _NEED_STORAGE.items():
        if getattr(body, name):
            raise InvalidInput(
                f"This server stores nothing, so it has no {name}. {fix}", param=name
            )
    translator = Translator(call, body.cache_salt)
    if isinstance(body.input, str):
        items = [encode({"role": "user", "content": body.input})]
    else:
        items = list(map(bytes, body.input or ()))
    messages = chat_messages(translator, items)
    if body.instructions:
        messages.insert(0, encode({"role": "system", "content": body.instructions}))
    if not messages:
        raise InvalidInput("input must have at least one item.", param="input")
    tools = translator.one(translate_tools, bytes(body.tools or b"null"), "tools")
    name_ignored_tools(call, tools.ignored)
    offered, tool_choice = choose(tools, body.tool_choice)
    chat = Chat(
        size=call.body_bytes,
        messages=messages,
        tools=offered,
        tool_choice=tool_choice,
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
        template_kwargs=body.chat_template_kwargs,
        cache_salt=body.cache_salt,
    )
    is_scored = body.top_logprobs or body.includes("message.output_text.logprobs")
    request = GenerationRequest(
        model=body.model,
        input=chat,
        fit=_DROPS_TURNS if body.truncation == "auto" else _KEEPS_ALL,
        max_tokens=body.max_output_tokens,
        sampling=SamplingOptions(
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=body.top_k,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logprobs=(body.top_logprobs or 0) if is_scored else None,
        ),
        grammars=_grammars(body.text.format if body.text else None),
        single_call=body.parallel_tool_calls is False,
        thinking_budget=body.thinking_token_budget,
    )
    return request, tools


def _grammars(text_format: Object | None) -> tuple[Grammar, ...]:
    match text_format:
        case None | {"type": "text"}:
            return ()
        case {"type": "json_object"}:
            return (Grammar("json_object", True, "text.format"),)
        case {"type": "json_schema", "schema": dict(schema)}:
            strict = text_format.get("strict") is True
            return (Grammar("json_schema", schema, "text.format", strict, not strict),)
    raise InvalidInput(
        'text.format must have the type "text", "json_object", or "json_schema" with a "schema".',
        param="text.format",
    )
