"""A Responses body as a `GenerationRequest`."""

from typing import Literal

from tokenlane.api.fields import Alternatives, Object, Positive, RawListOrNull, RawObject
from tokenlane.api.json_parts import encode
from tokenlane.api.reading import Fields, NoEffect, empty_or, off_the_loop, refusing
from tokenlane.api.responses.history import read_history
from tokenlane.api.responses.tools import choose, translate_tools
from tokenlane.api.route import Call
from tokenlane.api.sampling import AnswerFormat, SamplingFields, request_of
from tokenlane.api.toolbox import Toolbox
from tokenlane.api.translation import ENTRY_BYTES, Translator
from tokenlane.errors import InvalidInput
from tokenlane.generation.request import Chat, Fit, GenerationRequest

_DROPS_TURNS = Fit(overflow="drop_oldest", reserves_max_tokens=False)
_KEEPS_ALL = Fit(reserves_max_tokens=False)
_WHOLE_HISTORY = (
    "This server stores nothing. Send the whole conversation in input, with the output items of "
    "each response."
)


class ReasoningConfig(Fields):
    refused = refusing("experimental") | refusing("mode", unless=empty_or("standard"))

    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    # A response repeats it, and has the whole reasoning whatever it says.
    summary: str | None = None
    generate_summary: NoEffect = None


class TextConfig(Fields):
    format: AnswerFormat | None = None
    verbosity: NoEffect = None


class ImageConfig(Fields):
    refused = refusing("context_compression", unless=empty_or("auto", "disabled"))


class PromptCacheOptions(Fields):
    refused = refusing("prewarm", advice="Ask for one token instead.")

    mode: NoEffect = None
    ttl: NoEffect = None
    comparison_response_id: NoEffect = None


class ResponsesRequest(SamplingFields, kw_only=True):
    refused = (
        SamplingFields.refused
        | refusing(
            "conversation", "previous_input_messages", "previous_response_id", advice=_WHOLE_HISTORY
        )
        | refusing("background", advice="Leave it out, and wait for the answer or stream it.")
        | refusing("prompt", advice="Send the prompt's text in instructions.")
        | refusing("context_management", advice='Set truncation to "auto".')
        | refusing("enable_response_messages", "moderation")
    )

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
    top_logprobs: Alternatives | None = None
    image: ImageConfig | None = None
    prompt_cache_options: PromptCacheOptions | None = None
    # These three are vLLM's.
    include_reasoning: bool | None = True
    chat_template_kwargs: Object | None = None
    request_id: str | None = None

    # These three are only repeated in the response.
    metadata: dict[str, str] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    client_metadata: NoEffect = None
    store: NoEffect = None
    prompt_cache_retention: NoEffect = None
    stream_options: NoEffect = None
    access_programs: NoEffect = None
    storage_routing: NoEffect = None
    background_options: NoEffect = None
    max_tool_calls: NoEffect = None
    personality: NoEffect = None

    def includes(self, name: str) -> bool:
        return name in (self.include or ())


async def read_responses(call: Call, body: ResponsesRequest) -> tuple[GenerationRequest, Toolbox]:
    count = len(body.input) if isinstance(body.input, list) else 1
    return await off_the_loop(call.body_bytes + ENTRY_BYTES * count, _read, call, body)


def _read(call: Call, body: ResponsesRequest) -> tuple[GenerationRequest, Toolbox]:
    translator = Translator(call, body.cache_salt)
    if isinstance(body.input, str):
        items = [encode({"role": "user", "content": body.input})]
    else:
        items = list(map(bytes, body.input or ()))
    reasoning = body.reasoning or ReasoningConfig()
    keeps_old = reasoning.context != "current_turn"
    tools = translator.one(translate_tools, bytes(body.tools or b"null"), "tools")
    toolbox = Toolbox(tools)
    history = read_history(translator, items, toolbox, keeps_old_reasoning=keeps_old)
    messages = history.messages
    if body.instructions:
        messages.insert(0, encode({"role": "system", "content": body.instructions}))
    if not messages:
        raise InvalidInput("input must have at least one item.", param="input")
    tool_choice, definitions = choose(toolbox, body.tool_choice)
    # A message that is continued must stay the last.
    place = len(messages) - history.goes_on
    messages[place:place] = definitions
    chat = Chat(
        size=call.body_bytes,
        messages=messages,
        tools=tools.json,
        input_patterns=tools.patterns,
        tool_choice=tool_choice,
        may_end_with_user=history.ends_with_user,
        continue_final_message=history.goes_on,
        reasoning_effort=history.effort or reasoning.effort,
        template_kwargs=body.chat_template_kwargs,
        cache_salt=body.cache_salt,
    )
    is_scored = body.top_logprobs or body.includes("message.output_text.logprobs")
    text_format = history.format or (body.text.format if body.text else None)
    request = request_of(
        body,
        toolbox.given_to(chat),
        _DROPS_TURNS if body.truncation == "auto" else _KEEPS_ALL,
        max_tokens=body.max_output_tokens,
        logprobs=(body.top_logprobs or 0) if is_scored else None,
        grammars=text_format.grammars("text.format") if text_format else (),
        single_call=body.parallel_tool_calls is False,
        include_reasoning=body.include_reasoning is not False,
    )
    return request, toolbox
