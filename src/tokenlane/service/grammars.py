"""Which grammar a reply is under, given its request's grammar and its tools."""

from typing import Any

from msgspec import Struct

from tokenlane.constraints.compiler import GrammarCompiler
from tokenlane.constraints.gbnf import is_gbnf
from tokenlane.constraints.matcher import Matcher, reasoning_of
from tokenlane.constraints.refusals import Unsupported
from tokenlane.errors import InvalidInput, PoolError
from tokenlane.pool.pool import before_waiting
from tokenlane.prompt import Prompt, tools_of
from tokenlane.reply.reader import ReplyReader, ReplyRules
from tokenlane.reply.stream import Stops
from tokenlane.reply.turn import last_ids
from tokenlane.service.json_calls import calls_schema, in_terms_of_tools
from tokenlane.service.request import Chat, GenerationRequest, Grammar
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of
from tokenlane.tool_definitions import Tool, function_of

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


class Grammars:
    """Compiles the grammars of one model's requests, off the event loop."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._core = core_of(tokenizer)
        self._compiler = GrammarCompiler(tokenizer)
        self._waiting = 0

    async def constraint(self, request: GenerationRequest, prompt: Prompt) -> Constraint:
        """A malformed grammar raises. What is only beyond tokenlane becomes the `refusal`."""
        grammar = request.grammars[0] if request.grammars else None
        try:
            grammar = await self._with_calls(request, grammar, prompt)
            if grammar is None:
                return UNCONSTRAINED
            reasoning = self._reasoning_options(request, prompt)
            matcher = await self._compile(grammar, reasoning, tools_of(prompt))
            _check_options(request)
        except Unsupported as refusal:
            return Constraint(grammar, refusal=refusal)
        if request.thinking_budget is None or not reasoning_of(matcher):
            return Constraint(grammar, matcher)
        return Constraint(grammar, matcher, await self._compile(grammar, {}))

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
        is_single = request.single_call or type(chat.tool_choice) is dict
        await self._check_strict_tools(tools)
        if answer is None or chat.must_call:
            return Grammar("json_schema", calls_schema(tools, None, single=is_single), "tools")
        await self._compile(answer, {})  # Its own faults are named first.
        return Grammar("json_schema", calls_schema(tools, answer, single=is_single), answer.param)

    async def _check_strict_tools(self, tools: list[Tool]) -> None:
        """The grammar of all the tools is a best effort, so the strict ones are tried apart."""
        if strict := [tool for tool in tools if function_of(tool).get("strict") is True]:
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

    def _reasoning_options(self, request: GenerationRequest, prompt: Prompt) -> dict[str, Any]:
        """The options of `compile` that let a reply reason before the grammar holds."""
        chat = request.input
        if not isinstance(chat, Chat) or not prompt.reply_format:
            return {}
        reader = ReplyReader(self._core, prompt, Stops(), ReplyRules(parse_tools=False))
        may_begin = not chat.continue_final_message and _may_reason(self._core, prompt)
        if reader.in_reasoning or may_begin:
            return {"reply_format": prompt.reply_format, "in_reasoning": reader.in_reasoning}
        return {}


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
