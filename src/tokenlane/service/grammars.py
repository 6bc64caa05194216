"""Which grammar a reply is under, given its request's grammar and its tools."""

import asyncio
import json
from functools import lru_cache
from typing import Any

from msgspec import Struct

from tokenlane.constraints.calls.grammar import Notation
from tokenlane.constraints.compiler import CACHED_GRAMMARS, GrammarCompiler
from tokenlane.constraints.gbnf import is_gbnf
from tokenlane.constraints.matcher import Matcher, mark_own_calls, reasoning_of
from tokenlane.constraints.refusals import Unsupported
from tokenlane.errors import InvalidInput, PoolError
from tokenlane.formats import ReplyFormat
from tokenlane.pool.pool import before_waiting
from tokenlane.prompt import Prompt, tools_of
from tokenlane.reply.reader import ReplyReader, ReplyRules
from tokenlane.reply.stream import Stops
from tokenlane.reply.turn import last_ids
from tokenlane.service.json_calls import calls_schema, in_terms_of_tools
from tokenlane.service.own_calls import (
    WrittenCalls,
    has_strict,
    is_better_as_list,
    is_strict,
    with_free_arguments,
    write_calls,
)
from tokenlane.service.request import Chat, GenerationRequest, Grammar
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of
from tokenlane.tool_definitions import Tool, tool_name

MAX_WAITING_GRAMMARS = 256
# Enough for the longest closer of reasoning, and the whitespace after it.
_TAIL_IDS = 16


class Constraint(Struct, frozen=True):
    # The grammar of the answer: the request's own, or one for calls to its tools.
    grammar: Grammar | None = None
    # The same, compiled. It lets the reply reason first, if the model may.
    matcher: Matcher | None = None
    # For an answer that follows reasoning which was closed at its budget.
    answer_matcher: Matcher | None = None
    # Why tokenlane cannot hold a reply to the grammar, which another server may.
    refusal: InvalidInput | None = None


UNCONSTRAINED = Constraint()


def needs_constraint(request: GenerationRequest, prompt: Prompt) -> bool:
    chat = request.input
    if request.grammars or (type(chat) is Chat and chat.tool_choice and chat.must_call):
        return True
    tools = tools_of(prompt)
    return tools is not None and has_strict(tools)


class Grammars:
    """Compiles the grammars of one model's requests, off the event loop.

    `notation` is how the engine takes a grammar for calls in the model's own format, if it does.
    """

    def __init__(self, tokenizer: Tokenizer, notation: Notation | None) -> None:
        self._core = core_of(tokenizer)
        self._notation = notation
        self._compiler = GrammarCompiler(tokenizer)
        self._written_calls = lru_cache(CACHED_GRAMMARS)(self._write_calls)
        self._waiting = 0

    async def constraint(self, request: GenerationRequest, prompt: Prompt) -> Constraint:
        """A malformed grammar raises. What is only beyond tokenlane becomes the `refusal`."""
        grammar = request.grammars[0] if request.grammars else None
        must_call = isinstance(request.input, Chat) and request.input.must_call
        try:
            grammar = await self._with_calls(request, grammar, prompt)
            if grammar is None:
                return await self._strict_calls(request, prompt)
            if must_call and (own := await self._forced_calls(request, prompt, grammar)):
                _check_options(request)
                return own
            reasoning = self._reasoning_options(request, prompt, prompt.reply_format)
            matcher = await self._compile(grammar, reasoning, tools_of(prompt))
            _check_options(request)
        except Unsupported as refusal:
            return Constraint(grammar, refusal=refusal)
        if request.thinking_budget is None or not reasoning_of(matcher):
            return Constraint(grammar, matcher)
        return Constraint(grammar, matcher, await self._compile(grammar, {}))

    async def _strict_calls(self, request: GenerationRequest, prompt: Prompt) -> Constraint:
        """The reply is free until a call opens. Only a strict tool's arguments are held."""
        chat = request.input
        if not self._takes_own_calls(prompt) or not isinstance(chat, Chat):
            return UNCONSTRAINED
        # A grammar cannot begin inside a call that a prefill has opened, nor go on past EOS.
        if chat.continue_final_message or request.stops.ignore_eos:
            return UNCONSTRAINED
        offered = tools_of(prompt) or []
        tools = [tool if is_strict(tool) else with_free_arguments(tool) for tool in offered]
        grammar = Grammar("json_schema", calls_schema(tools, None, single=False), "tools", True)
        checked = await self._compile(grammar, {}, tools)
        return await self._own_calls(request, prompt, checked, lazy=True)

    async def _forced_calls(
        self, request: GenerationRequest, prompt: Prompt, as_list: Grammar
    ) -> Constraint | None:
        """None if the calls must be sampled as a JSON list."""
        if not (self._notation and self._takes_own_calls(prompt)):
            return None
        checked = await self._compile(as_list, {}, tools_of(prompt))
        if is_better_as_list(checked.source, self._notation):
            return None
        try:
            return await self._own_calls(request, prompt, checked, lazy=False)
        except Unsupported:
            return None

    def _takes_own_calls(self, prompt: Prompt) -> bool:
        return bool(self._notation and prompt.reply_format and prompt.reply_format.calls)

    async def _own_calls(
        self, request: GenerationRequest, prompt: Prompt, as_list: Matcher, *, lazy: bool
    ) -> Constraint:
        names = tuple(map(tool_name, tools_of(prompt) or ()))
        key = (prompt.reply_format, names, json.dumps(as_list.source), _is_single(request), lazy)
        written = await asyncio.to_thread(self._written_calls, *key)

        async def compiled(reasoning: dict[str, Any]) -> Matcher:
            assert self._notation
            matcher = await self._compile(Grammar("lark", written.lark, "tools"), reasoning)
            matcher.kind = self._notation
            matcher.source = written.for_engine
            mark_own_calls(matcher, None if lazy else as_list)
            return matcher

        grammar = Grammar("structural_tag", written.structural_tag, "tools")
        matcher = await compiled(self._reasoning_options(request, prompt, written.after_reasoning))
        if request.thinking_budget is None or not (lazy or reasoning_of(matcher)):
            return Constraint(grammar, matcher)
        return Constraint(grammar, matcher, await compiled({}))

    def _write_calls(
        self, form: ReplyFormat, names: tuple[str, ...], schema_json: str, single: bool, lazy: bool
    ) -> WrittenCalls:
        assert self._notation
        schema = json.loads(schema_json)
        return write_calls(
            self._core, form, names, schema, self._notation, single=single, lazy=lazy
        )

    async def _with_calls(
        self, request: GenerationRequest, answer: Grammar | None, prompt: Prompt
    ) -> Grammar | None:
        """Beside tools, a reply is either calls or the answer, unless it must call."""
        chat = request.input
        tools = tools_of(prompt)
        if not (tools and isinstance(chat, Chat) and (answer or chat.must_call)):
            return answer
        if chat.continue_final_message:
            raise Unsupported(
                "A grammar for tool calls must hold from the reply's start. Turn "
                "continue_final_message off, or leave the calls free.",
                param="continue_final_message",
            )
        is_single = _is_single(request)
        await self._check_strict_tools(tools)
        if answer is None or chat.must_call:
            return Grammar("json_schema", calls_schema(tools, None, single=is_single), "tools")
        await self._compile(answer, {})  # Its own faults are named first.
        return Grammar("json_schema", calls_schema(tools, answer, single=is_single), answer.param)

    async def _check_strict_tools(self, tools: list[Tool]) -> None:
        """The grammar of all the tools is a best effort, so the strict ones are tried apart."""
        if strict := list(filter(is_strict, tools)):
            schema = calls_schema(strict, None, single=False)
            await self._compile(Grammar("json_schema", schema, "tools", strict=True), {}, strict)

    async def _compile(
        self, grammar: Grammar, reasoning: dict[str, Any], tools: list[Tool] | None = None
    ) -> Matcher:
        """`tools` are those that the grammar may hold calls to."""
        if grammar.kind == "structural_tag":
            raise Unsupported(
                "structural_tag is not supported on this route. Use another kind of grammar.",
                param=grammar.param,
            )
        before_waiting()
        if self._waiting >= MAX_WAITING_GRAMMARS:
            raise PoolError(f"{MAX_WAITING_GRAMMARS} grammars are being compiled. Try again later.")
        # vLLM has one field for grammars in both notations.
        kind = "gbnf" if grammar.kind == "lark" and is_gbnf(grammar.source) else grammar.kind
        options = {kind: grammar.source, "strict": grammar.strict, **reasoning}
        self._waiting += 1
        try:
            return await self._compiler.compile_async(**options)
        except InvalidInput as error:
            # The compiler names a kind of grammar, where a client knows only its own field.
            error.param = grammar.param
            error.args = (in_terms_of_tools(str(error), tools or []),)
            raise
        finally:
            self._waiting -= 1

    def _reasoning_options(
        self, request: GenerationRequest, prompt: Prompt, form: ReplyFormat | None
    ) -> dict[str, Any]:
        """The options of `compile` that let a reply reason before the grammar holds."""
        chat = request.input
        if not isinstance(chat, Chat) or not form:
            return {}
        reader = ReplyReader(self._core, prompt, Stops(), ReplyRules(parse_tools=False))
        may_begin = not chat.continue_final_message and _may_reason(self._core, prompt)
        if reader.in_reasoning or may_begin:
            return {"reply_format": form, "in_reasoning": reader.in_reasoning}
        return {}


def _is_single(request: GenerationRequest) -> bool:
    chat = request.input
    return request.single_call or (isinstance(chat, Chat) and type(chat.tool_choice) is dict)


def _check_options(request: GenerationRequest) -> None:
    if request.grammars and request.stops.ignore_eos:
        raise Unsupported(
            "A grammar ends a reply with EOS. Turn ignore_eos off.", param="ignore_eos"
        )


def _may_reason(core: Core, prompt: Prompt) -> bool:
    """False if the prompt has just closed the reasoning, as when thinking is turned off."""
    markers = prompt.reply_format and prompt.reply_format.reasoning_markers
    if not markers:
        return False
    tail = core.vocabulary().decode(last_ids(prompt, _TAIL_IDS), skip_special_tokens=False)
    return not tail.rstrip().endswith(markers[1])
