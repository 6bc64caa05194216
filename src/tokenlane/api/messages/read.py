"""A Messages body as a `GenerationRequest`."""

import json
from itertools import chain
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from tokenlane.api.fields import Count, Object, RawListOrNull, RawObject
from tokenlane.api.ignored import TOOLS_HEADER, name_ignored
from tokenlane.api.json_parts import encode
from tokenlane.api.messages.history import (
    Entry,
    Text,
    system_messages,
    translate_message,
    translate_without_thinking,
)
from tokenlane.api.reading import (
    Fields,
    NoEffect,
    Reader,
    Unread,
    empty_or,
    off_the_loop,
    refusing,
)
from tokenlane.api.route import Call
from tokenlane.api.sampling import SamplingFields, request_of
from tokenlane.api.translation import (
    ENTRY_BYTES,
    Translation,
    Translator,
    allows_direct_calls,
    described,
    function_tool,
    tools_json,
)
from tokenlane.chat.messages.conversation import JsonMessages, JsonTools
from tokenlane.errors import InvalidInput
from tokenlane.generation.request import Chat, Fit, GenerationRequest, Grammar, with_thinking
from tokenlane.tools import ToolChoice

# Anthropic lets max_tokens be more than the context has room for.
_FIT = Fit(reserves_max_tokens=False)


class ToolKind(Struct):
    """A tool with any type but "custom" is Anthropic's own, which no other model knows."""

    type: str | None = None
    name: str = ""


class AnthropicTool(Fields):
    refused = refusing("allowed_callers", advice='Allow "direct".', unless=allows_direct_calls)

    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Object | None = None
    input_examples: list[Object] | None = None
    strict: bool | None = None
    cache_control: NoEffect = None
    defer_loading: NoEffect = None
    eager_input_streaming: NoEffect = None


class MessagesToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Fields):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Count | None = None
    # Each value but "summarized" asks for less than the reasoning, and so gets none of it.
    display: str | None = None
    block_binding: NoEffect = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema: Object


class OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None
    task_budget: NoEffect = None


class KeptTurns(Fields):
    type: Literal["thinking_turns", "all"]
    value: Count = 1


class ClearThinking(Fields):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeptTurns | None = None


class ContextManagement(Fields):
    edits: list[ClearThinking] | None = None


class CountTokensRequest(SamplingFields, kw_only=True):
    refused = (
        SamplingFields.refused
        | refusing("thread", advice="Nothing is stored here. Send the whole conversation.")
        | refusing("compaction", advice="Ask the model for a summary in a message.")
        | refusing("container", "mcp_servers", advice="Run the tools in the client.")
        | refusing("resumption", unless=empty_or({"type": "disabled"}))
    )

    messages: list[RawObject]
    system: str | list[Text] | None = None
    tools: RawListOrNull = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingConfig | None = None
    context_management: ContextManagement | None = None
    output_config: OutputConfig | None = None
    # The older name of `output_config.format`.
    output_format: OutputFormat | None = None
    max_tokens: Count | None = None
    # This one is vLLM's.
    chat_template_kwargs: Object | None = None

    metadata: NoEffect = None
    cache_control: NoEffect = None
    diagnostics: NoEffect = None
    speed: NoEffect = None
    betas: NoEffect = None
    billing_policy: NoEffect = None
    fallbacks: NoEffect = None
    fallback_credit_token: NoEffect = None
    inference_geo: NoEffect = None
    server_timeout_minutes: NoEffect = None
    user_profile_id: NoEffect = None
    workspace_id: NoEffect = None

    @property
    def shows_thinking(self) -> bool:
        return not self.thinking or self.thinking.display in (None, "summarized")


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: Count


class _Tools(Translation, frozen=True):
    json: JsonTools | None
    hosted: tuple[str, ...]

    def __sizeof__(self) -> int:
        return super().__sizeof__() + len(self.json or b"") + sum(map(len, self.hosted))


_TOOLS = Reader[AnthropicTool](AnthropicTool, "tools")


async def read_messages(call: Call, body: CountTokensRequest) -> GenerationRequest:
    return await off_the_loop(call.body_bytes + ENTRY_BYTES * len(body.messages), _read, call, body)


def _read(call: Call, body: CountTokensRequest) -> GenerationRequest:
    translator = Translator(call, body.cache_salt)
    history = _history(translator, body)
    system = [Text(body.system)] if isinstance(body.system, str) else body.system or []
    messages = JsonMessages(map(encode, system_messages([*system])))
    messages += chain.from_iterable([entry.messages for entry in history])
    tools = translator.one(_translate_anthropic_tools, bytes(body.tools or b"null"), "tools")
    name_ignored(call, TOOLS_HEADER, tools.hosted)
    config = body.output_config or OutputConfig()
    efforts = [config.effort, *[entry.effort for entry in history if entry.effort]]
    thinking = body.thinking
    template_kwargs = body.chat_template_kwargs
    if thinking:
        template_kwargs = with_thinking(template_kwargs, thinking.type in ("enabled", "adaptive"))
    chat = Chat(
        size=call.body_bytes,
        messages=messages,
        tools=tools.json,
        tool_choice=_tool_choice(body.tool_choice, tools) if body.tool_choice else None,
        continue_final_message=history[-1].kind == "assistant",
        reasoning_effort=efforts[-1],
        template_kwargs=template_kwargs,
        cache_salt=body.cache_salt,
    )
    formats = {"output_config": config.format, "output_format": body.output_format}
    if chat.continue_final_message and any(formats.values()):
        raise InvalidInput(
            "An output format must hold from the reply's start. End with a user's message.",
            param="messages",
        )
    return request_of(
        body,
        chat,
        _FIT,
        max_tokens=body.max_tokens,
        grammars=tuple(
            Grammar("json_schema", given.schema, param) for param, given in formats.items() if given
        ),
        single_call=bool(body.tool_choice and body.tool_choice.disable_parallel_tool_use),
        thinking_budget=thinking.budget_tokens if thinking else None,
    )


def _history(translator: Translator, body: CountTokensRequest) -> list[Entry]:
    """The messages, less what the request asks to have cleared."""
    given = list(map(bytes, body.messages))
    history = translator.each(translate_message, given, "messages")
    if not history:
        raise InvalidInput("messages must have at least one message.", param="messages")
    if (turns := _turns_that_keep_thinking(body.context_management)) is not None:
        start = _start_of_last_turns(history, turns)
        history[:start] = translator.each(translate_without_thinking, given[:start], "messages")
    last_user = len(history) - 1
    while last_user and history[last_user].kind not in ("user", "results"):
        last_user -= 1
    return [entry for entry in history[:last_user] if not entry.is_temporary] + history[last_user:]


def _turns_that_keep_thinking(management: ContextManagement | None) -> int | None:
    """None stands for all."""
    counts = []
    for edit in (management and management.edits) or ():
        keep = edit.keep or KeptTurns("thinking_turns")
        if isinstance(keep, KeptTurns) and keep.type != "all":
            counts.append(keep.value)
    return min(counts, default=None)


def _start_of_last_turns(history: list[Entry], count: int) -> int:
    """A turn of the assistant goes on through its calls and their results."""
    starts = []
    is_in_turn = False
    for index, entry in enumerate(history):
        if entry.kind == "assistant" and not is_in_turn:
            starts.append(index)
        if entry.kind in ("assistant", "user"):
            is_in_turn = entry.kind == "assistant"
    return [*starts, len(history)][max(len(starts) - count, 0)]


def _translate_anthropic_tools(tools: bytes) -> _Tools:
    functions = []
    hosted = []
    unread = Unread()
    for given in msgspec.json.decode(tools, type=list[Raw] | None) or ():
        kind = msgspec.json.decode(given, type=ToolKind)
        if kind.type in (None, "custom"):
            functions.append(_function(_TOOLS.read(given, unread)))
        else:
            hosted.append(kind.name or kind.type or "")
    return _Tools(tools_json(functions), tuple(hosted), ignored=tuple(unread.ignored))


def _function(tool: AnthropicTool) -> Object:
    if not tool.name or tool.input_schema is None:
        raise ValueError("each tool needs a name and an input_schema.")
    examples = None
    if tool.input_examples:
        lines = [json.dumps(example, ensure_ascii=False) for example in tool.input_examples]
        examples = "\n".join(["Examples of its arguments:", *lines])
    description = described(tool.description, examples)
    return function_tool(tool.name, description, tool.input_schema, tool.strict)


def _tool_choice(choice: MessagesToolChoice, tools: _Tools) -> ToolChoice:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name in tools.hosted:
        raise InvalidInput(
            f"tool_choice forces {choice.name!r:.100}, which only Anthropic's servers know. Give "
            "that tool an input_schema and no type, and run it in the client.",
            param="tool_choice",
        )
    return {"type": "function", "function": {"name": choice.name}}
