"""A Messages body as a `GenerationRequest`."""

from itertools import chain
from operator import attrgetter
from typing import Literal

from msgspec.structs import replace

from tokenlane.api.fields import Count, Object, RawListOrNull, RawObject
from tokenlane.api.json_parts import encode
from tokenlane.api.messages.history import (
    Entry,
    Text,
    system_messages,
    translate_message,
    translate_without_thinking,
)
from tokenlane.api.messages.tools import translate_anthropic_tools
from tokenlane.api.reading import (
    Fields,
    NoEffect,
    empty_or,
    off_the_loop,
    refusing,
)
from tokenlane.api.route import Call
from tokenlane.api.sampling import SamplingFields, request_of
from tokenlane.api.toolbox import Toolbox, Tools
from tokenlane.api.translation import (
    ENTRY_BYTES,
    Translator,
)
from tokenlane.chat.messages.conversation import JsonMessages
from tokenlane.errors import InvalidInput
from tokenlane.generation.request import Chat, Fit, GenerationRequest, Grammar, with_thinking
from tokenlane.tools import ToolChoice

# Anthropic lets max_tokens be more than the context has room for.
_FIT = Fit(reserves_max_tokens=False)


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


async def read_messages(call: Call, body: CountTokensRequest) -> tuple[GenerationRequest, Toolbox]:
    return await off_the_loop(call.body_bytes + ENTRY_BYTES * len(body.messages), _read, call, body)


def _read(call: Call, body: CountTokensRequest) -> tuple[GenerationRequest, Toolbox]:
    translator = Translator(call, body.cache_salt)
    history = _history(translator, body)
    tools = translator.one(translate_anthropic_tools, bytes(body.tools or b"null"), "tools")
    toolbox = Toolbox(tools)
    config = body.output_config or OutputConfig()
    effort = config.effort
    if any(map(attrgetter("effects"), history)):
        effort = _follow_effects(history, toolbox) or effort
    system = [Text(body.system)] if isinstance(body.system, str) else body.system or []
    messages = JsonMessages(map(encode, system_messages(system)))
    messages += chain.from_iterable([entry.messages for entry in history])
    is_prefill = history[-1].kind == "assistant"
    if body.tool_choice and not is_prefill:
        messages += toolbox.require([body.tool_choice.name])
    thinking = body.thinking
    template_kwargs = body.chat_template_kwargs
    if thinking:
        template_kwargs = with_thinking(template_kwargs, thinking.type in ("enabled", "adaptive"))
    chat = Chat(
        size=call.body_bytes,
        messages=messages,
        tools=tools.json,
        tool_choice=_tool_choice(body.tool_choice, tools) if body.tool_choice else None,
        may_end_with_user=history[_last_user(history)].kind == "user",
        continue_final_message=is_prefill,
        reasoning_effort=effort,
        template_kwargs=template_kwargs,
        cache_salt=body.cache_salt,
    )
    formats = {"output_config": config.format, "output_format": body.output_format}
    if chat.continue_final_message and any(formats.values()):
        raise InvalidInput(
            "An output format must hold from the reply's start. End with a user's message.",
            param="messages",
        )
    request = request_of(
        body,
        toolbox.given_to(chat),
        _FIT,
        max_tokens=body.max_tokens,
        grammars=tuple(
            Grammar("json_schema", given.schema, param) for param, given in formats.items() if given
        ),
        single_call=bool(body.tool_choice and body.tool_choice.disable_parallel_tool_use),
        thinking_budget=thinking.budget_tokens if thinking else None,
    )
    return request, toolbox


def _follow_effects(history: list[Entry], toolbox: Toolbox) -> str | None:
    """Tell the model of each change of tools, in place. Gives the effort that was set last."""
    effort = None
    is_at_start = True
    for index, entry in enumerate(history):
        is_at_start = is_at_start and entry.kind == "system"
        if entry.effects:
            effort = entry.effects.effort or effort
        if entry.effects and (changes := entry.effects.tool_changes):
            told = toolbox.follow(entry.messages, changes, is_at_start=is_at_start)
            history[index] = replace(entry, messages=told)
    return effort


def _history(translator: Translator, body: CountTokensRequest) -> list[Entry]:
    """The messages, less what the request asks to have cleared."""
    given = list(map(bytes, body.messages))
    history = translator.each(translate_message, given, "messages")
    if not history:
        raise InvalidInput("messages must have at least one message.", param="messages")
    if (turns := _turns_that_keep_thinking(body.context_management)) is not None:
        start = _start_of_last_turns(history, turns)
        history[:start] = translator.each(translate_without_thinking, given[:start], "messages")
    last_user = _last_user(history)
    newest = history[last_user]
    if newest.refusal and newest.kind == "user":
        raise InvalidInput(
            f"messages[{last_user}] is not valid: {newest.refusal}.",
            param=f"messages[{last_user}]",
        )
    return [entry for entry in history[:last_user] if not entry.is_temporary] + history[last_user:]


def _last_user(history: list[Entry]) -> int:
    index = len(history) - 1
    while index and history[index].kind not in ("user", "results"):
        index -= 1
    return index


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


def _tool_choice(choice: MessagesToolChoice, tools: Tools) -> ToolChoice:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name in tools.hosted:
        raise InvalidInput(
            f"tool_choice forces {choice.name!r:.100}, which only Anthropic's servers know. Give "
            "that tool an input_schema and no type, and run it in the client.",
            param="tool_choice",
        )
    return {"type": "function", "function": {"name": choice.name}}
