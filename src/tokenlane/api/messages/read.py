"""A Messages body as a `GenerationRequest`."""

from itertools import chain
from typing import Literal

import msgspec
from msgspec import Struct

from tokenlane.api.fields import (
    Body,
    Count,
    Object,
    RawListOrNull,
    RawObject,
    Temperature,
    TopK,
    TopP,
)
from tokenlane.api.json_parts import encode
from tokenlane.api.messages.history import Text, system_messages, translate_message
from tokenlane.api.route import Call
from tokenlane.api.translation import Translator, function_tool, name_ignored_tools, tools_json
from tokenlane.chat.messages.conversation import JsonMessages, JsonTools
from tokenlane.errors import InvalidInput
from tokenlane.generation.request import (
    Chat,
    Fit,
    GenerationRequest,
    Grammar,
    SamplingOptions,
    with_thinking,
)
from tokenlane.reply.detokenizer import Stops
from tokenlane.tools import ToolChoice

# Anthropic lets max_tokens be more than the context has room for.
_FIT = Fit(reserves_max_tokens=False)


class AnthropicTool(Struct):
    """One without a schema is Anthropic's own, which no other model knows."""

    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Object | None = None
    strict: bool | None = None


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Count | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Object


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensRequest(Body, kw_only=True):
    messages: list[RawObject]
    system: str | list[Text] | None = None
    tools: RawListOrNull = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    # The older name of `output_config.format`.
    output_format: OutputFormat | None = None
    max_tokens: Count | None = None
    stop_sequences: list[str] | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    stream: bool | None = False
    # These two are vLLM's.
    chat_template_kwargs: Object | None = None
    cache_salt: str | None = None


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: Count


class _Tools(Struct, frozen=True):
    json: JsonTools | None
    ignored: tuple[str, ...]

    def __sizeof__(self) -> int:
        return 200 + len(self.json or b"") + sum(map(len, self.ignored))


_decode_tools = msgspec.json.Decoder(list[AnthropicTool] | None).decode


def read_messages(call: Call, body: CountTokensRequest) -> GenerationRequest:
    translator = Translator(call, body.cache_salt)
    history = translator.each(translate_message, list(map(bytes, body.messages)), "messages")
    if not history:
        raise InvalidInput("messages must have at least one message.", param="messages")
    system = [Text(body.system)] if isinstance(body.system, str) else body.system or []
    messages = JsonMessages(map(encode, system_messages([*system])))
    messages += chain.from_iterable([entry.messages for entry in history])
    tools = translator.one(_translate_anthropic_tools, bytes(body.tools or b"null"), "tools")
    name_ignored_tools(call, tools.ignored)
    config = body.output_config or OutputConfig()
    thinking = body.thinking
    template_kwargs = body.chat_template_kwargs
    if thinking:
        template_kwargs = with_thinking(template_kwargs, thinking.type != "disabled")
    chat = Chat(
        size=call.body_bytes,
        messages=messages,
        tools=tools.json,
        tool_choice=_tool_choice(body.tool_choice, tools) if body.tool_choice else None,
        continue_final_message=history[-1].kind == "assistant",
        reasoning_effort=config.effort,
        template_kwargs=template_kwargs,
        cache_salt=body.cache_salt,
    )
    formats = {"output_config": config.format, "output_format": body.output_format}
    if chat.continue_final_message and any(formats.values()):
        raise InvalidInput(
            "An output format must hold from the reply's start. End with a user's message.",
            param="messages",
        )
    return GenerationRequest(
        model=body.model,
        input=chat,
        fit=_FIT,
        max_tokens=body.max_tokens,
        sampling=SamplingOptions(temperature=body.temperature, top_p=body.top_p, top_k=body.top_k),
        stops=Stops(stop=body.stop_sequences or None),
        grammars=tuple(
            Grammar("json_schema", given.schema, param) for param, given in formats.items() if given
        ),
        single_call=bool(body.tool_choice and body.tool_choice.disable_parallel_tool_use),
        thinking_budget=thinking.budget_tokens if thinking else None,
    )


def _translate_anthropic_tools(json: bytes) -> _Tools:
    functions = []
    ignored = []
    for tool in _decode_tools(json) or ():
        if tool.type not in (None, "custom"):
            ignored.append(tool.name or tool.type or "")
        elif tool.name and tool.input_schema is not None:
            functions.append(
                function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
            )
        else:
            raise ValueError("each tool needs a name and an input_schema.")
    return _Tools(tools_json(functions), tuple(ignored))


def _tool_choice(choice: MessagesToolChoice, tools: _Tools) -> ToolChoice:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name in tools.ignored:
        raise InvalidInput(
            f"tool_choice forces {choice.name!r:.100}, which only Anthropic's servers know. Give "
            "that tool an input_schema and no type, and run it in the client.",
            param="tool_choice",
        )
    return {"type": "function", "function": {"name": choice.name}}
