"""Which grammar a reply is under, and so in which format it writes its calls.

Calls come in the model's own format wherever a grammar can hold them to it. Otherwise they are a
JSON list of names and arguments under a JSON schema, which is the one grammar that every engine
has. The choice is made here, once, and the reply is read in that format alone.
"""

import asyncio
import json
from functools import lru_cache
from typing import NamedTuple

from tokenlane.engines.engine import Notation
from tokenlane.errors import InvalidInput, Unavailable
from tokenlane.generation.plan import Constraint
from tokenlane.generation.request import Chat, GenerationRequest, Grammar
from tokenlane.grammar.calls.call_grammar import CallGrammar
from tokenlane.grammar.calls.json_list import list_schema, suits_a_structural_tag
from tokenlane.grammar.compiler import (
    CACHED_GRAMMARS,
    GrammarCompiler,
    enforceable_schema,
    threads_of,
)
from tokenlane.grammar.from_gbnf import is_gbnf
from tokenlane.grammar.matcher import Matcher
from tokenlane.grammar.refusals import Unsupported
from tokenlane.grammar.sources import Reasoning, reasoning_before
from tokenlane.prompt import Prompt, last_ids, tools_of
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.reply.reader import ends_in_reasoning
from tokenlane.schemas import Schema
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of
from tokenlane.tools import Tool, function_of, is_strict, tool_name

MAX_WAITING_GRAMMARS = 256
# Enough for the longest closer of reasoning, and the whitespace after it.
_TAIL_IDS = 16


class _WrittenCalls(NamedTuple):
    """One grammar in several notations, and the format whose reasoning may precede it."""

    by_notation: dict[str, str]
    after_reasoning: ReplyFormat | None


class Constraints:
    """Compiles the grammars of one model's requests, off the event loop."""

    def __init__(self, tokenizer: Tokenizer, notation: Notation, compiler: GrammarCompiler) -> None:
        """`notation` is the one in which the engine takes a grammar for calls."""
        self._core = core_of(tokenizer)
        self._notation = notation
        self._compiler = compiler
        self._written_calls = lru_cache(CACHED_GRAMMARS)(self._write_calls)
        self._waiting = 0

    async def of(self, request: GenerationRequest, prompt: Prompt) -> Constraint:
        """A malformed grammar raises. What is only beyond tokenlane becomes the `refusal`."""
        if self._waiting >= MAX_WAITING_GRAMMARS:
            raise Unavailable(f"{self._waiting} grammars are being compiled. Try again later.")
        self._waiting += 1
        try:
            job = threads_of(self._compiler).submit(self._choose, request, prompt)
            return await asyncio.wrap_future(job)
        finally:
            self._waiting -= 1

    def _choose(self, request: GenerationRequest, prompt: Prompt) -> Constraint:
        answer = request.grammars[0] if request.grammars else None
        tools = tools_of(prompt)
        try:
            if tools and isinstance(request.input, Chat):
                constraint = self._for_calls(request, request.input, prompt, tools)
            else:
                assert answer
                reasoning = self._reasoning(request, prompt, prompt.reply_format)
                constraint = Constraint(answer, self._compile(answer), reasoning)
            if request.stops.ignore_eos and (answer or constraint.calls == "lazy"):
                raise Unsupported(
                    "A grammar ends a reply with EOS. Turn ignore_eos off.", param="ignore_eos"
                )
        except Unsupported as refusal:
            chat = request.input
            if tools and isinstance(chat, Chat) and chat.must_call:
                schemas = {tool_name(tool): _parameters(tool) for tool in tools}
                schema = list_schema(schemas, None, single=_is_single(request))
                as_list = Grammar("json_schema", schema, "tools")
                return Constraint(as_list, calls="json_list", refusal=refusal)
            return Constraint(answer, refusal=refusal)
        return constraint

    def _for_calls(
        self, request: GenerationRequest, chat: Chat, prompt: Prompt, tools: list[Tool]
    ) -> Constraint:
        """A reply that need not call is the answer if there is one, and else free until a call."""
        if chat.continue_final_message:
            raise Unsupported(
                "A grammar for tool calls must hold from the reply's start. Turn "
                "continue_final_message off, or leave the calls free.",
                param="continue_final_message",
            )
        answer = request.grammars[0] if request.grammars and not chat.must_call else None
        is_lazy = not (chat.must_call or answer)
        single = _is_single(request)
        schemas = {tool_name(tool): self._arguments(tool, is_lazy) for tool in tools}
        if answer is None:
            try:
                return self._in_models_format(request, prompt, schemas, single, is_lazy)
            except Unsupported:
                if is_lazy:
                    raise
        answer_schema = self._answer_schema(answer) if answer else None
        schema = list_schema(schemas, answer_schema, single=single)
        grammar = Grammar("json_schema", schema, answer.param if answer else "tools")
        reasoning = self._reasoning(request, prompt, prompt.reply_format)
        return Constraint(grammar, self._compile(grammar), reasoning, calls="json_list")

    def _in_models_format(
        self,
        request: GenerationRequest,
        prompt: Prompt,
        schemas: dict[str, Schema],
        single: bool,
        is_lazy: bool,
    ) -> Constraint:
        reply_format = prompt.reply_format
        if self._notation == "json_schema" or not (reply_format and reply_format.calls):
            raise Unsupported(
                "This model and engine can hold a call to its schema only if the reply must call. "
                'Set tool_choice to "required", or turn strict off.',
                param="tools",
            )
        is_tag = self._notation == "structural_tag"
        if is_tag and not (is_lazy or all(map(suits_a_structural_tag, schemas.values()))):
            raise Unsupported("A structural tag would skip a keyword.", param="tools")
        written = self._written_calls(reply_format, json.dumps(schemas), single, is_lazy)
        matcher = self._compile(Grammar("lark", written.by_notation["lark"], "tools"))
        matcher.kind = self._notation
        matcher.source = written.by_notation[self._notation]
        return Constraint(
            Grammar("structural_tag", written.by_notation["structural_tag"], "tools"),
            matcher,
            self._reasoning(request, prompt, written.after_reasoning),
            calls="lazy" if is_lazy else "forced",
        )

    def _write_calls(
        self, reply_format: ReplyFormat, schemas_json: str, single: bool, lazy: bool
    ) -> _WrittenCalls:
        schemas = json.loads(schemas_json)
        grammar = CallGrammar(self._core, reply_format, schemas, single=single, lazy=lazy)
        # Our matcher runs Lark, and the render routes give a structural tag.
        notations = {"lark", "structural_tag", self._notation}
        return _WrittenCalls({n: grammar.written(n) for n in notations}, grammar.after_reasoning)

    def _arguments(self, tool: Tool, is_lazy: bool) -> Schema:
        """The schema that a tool's arguments are held to."""
        if is_lazy and not is_strict(tool):
            return {"type": "object"}
        subject = f"The parameters of the tool {tool_name(tool)!r:.130}"
        try:
            return enforceable_schema(self._compiler, _parameters(tool), is_strict(tool), subject)
        except InvalidInput as error:
            error.param = "tools"
            raise

    def _answer_schema(self, answer: Grammar) -> Schema:
        """Another kind of grammar counts as a schema that takes any value."""
        matcher = self._compile(answer)
        return matcher.source if matcher.kind == "json_schema" else {}

    def _compile(self, grammar: Grammar) -> Matcher:
        if grammar.kind == "structural_tag":
            raise Unsupported(
                "structural_tag is not supported on this route. Use another kind of grammar.",
                param=grammar.param,
            )
        # vLLM has one field for grammars in both notations.
        kind = "gbnf" if grammar.kind == "lark" and is_gbnf(grammar.source) else grammar.kind
        try:
            return self._compiler.compile(**{kind: grammar.source}, strict=grammar.strict)
        except InvalidInput as error:
            # The compiler names a kind of grammar, where a client knows only its own field.
            error.param = grammar.param
            raise

    def _reasoning(
        self, request: GenerationRequest, prompt: Prompt, reply_format: ReplyFormat | None
    ) -> Reasoning | None:
        """The reasoning that may come before the grammar holds."""
        chat = request.input
        markers = prompt.reply_format and prompt.reply_format.reasoning_markers
        if not (isinstance(chat, Chat) and markers and reply_format):
            return None
        is_open = ends_in_reasoning(self._core, prompt)
        # A prompt that turns thinking off has just closed the reasoning.
        tail = self._core.vocabulary().decode(last_ids(prompt, _TAIL_IDS), False)
        is_over = chat.continue_final_message or tail.rstrip().endswith(markers[1])
        if is_over and not is_open:
            return None
        return reasoning_before(self._core, reply_format, is_open)


def _parameters(tool: Tool) -> Schema:
    parameters = function_of(tool).get("parameters")
    if not isinstance(parameters, dict | None):
        raise InvalidInput("A tool's parameters must be a JSON schema object.", param="tools")
    return {"type": "object", **(parameters or {"properties": {}, "additionalProperties": False})}


def _is_single(request: GenerationRequest) -> bool:
    chat = request.input
    return request.single_call or (isinstance(chat, Chat) and type(chat.tool_choice) is dict)
