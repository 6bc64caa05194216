"""Which grammar a reply is under, and so in which format it writes its calls.

Calls come in the model's own format wherever a grammar can hold them to it. Otherwise they are a
JSON list of names and arguments under a JSON schema, which is the one grammar that every engine
has. The choice is made here, once, and the reply is read in that format alone.
"""

import asyncio
import json
from functools import lru_cache, partial
from typing import NamedTuple

from msgspec.structs import replace

from tokenlane.engines.engine import Notation
from tokenlane.errors import InvalidInput, Unavailable
from tokenlane.generation.check import Promise
from tokenlane.generation.plan import Constraint
from tokenlane.generation.request import Chat, GenerationRequest, Grammar
from tokenlane.grammar.calls.call_grammar import CallGrammar
from tokenlane.grammar.calls.json_list import list_schema
from tokenlane.grammar.compiler import (
    GrammarCompiler,
    enforceable_schema,
    joint_matcher,
    threads_of,
    try_together,
)
from tokenlane.grammar.from_gbnf import is_gbnf
from tokenlane.grammar.matcher import Matcher, prepared
from tokenlane.grammar.refusals import Subject, Unsupported
from tokenlane.grammar.sources import Reasoning, checked_source, for_llguidance, reasoning_before
from tokenlane.grammar.validation import Validator
from tokenlane.prompt import Prompt, last_ids, tools_of
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.reply.reader import ends_in_reasoning
from tokenlane.schemas import Schema, located, resolved
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of
from tokenlane.tools import Tool, free_text_schema, function_of, is_strict, tool_name

MAX_WAITING_GRAMMARS = 256
MAX_TOOLS = 1024
_CACHED_CALL_GRAMMARS = 16
# Enough for the longest closer of reasoning, and the whitespace after it.
_TAIL_IDS = 16


class _Calls(NamedTuple):
    """What a grammar for calls allows."""

    # Those of the tools' arguments, by the tools' names.
    schemas: dict[str, Schema]
    # What the reply may be in place of calls.
    answer: Schema | None
    single: bool
    # Whether the reply is free until a call opens.
    lazy: bool


def needs_constraint(request: GenerationRequest, prompt: Prompt) -> bool:
    chat = request.input
    if request.grammars or not isinstance(chat, Chat):
        return bool(request.grammars)
    tools = tools_of(prompt)
    if not tools:
        return False
    if chat.must_call or chat.bars_tools or any(chat.input_patterns.values()):
        return True
    return any(map(is_strict, tools))


def without_barred_tools(
    request: GenerationRequest, constraint: Constraint
) -> GenerationRequest | None:
    """Where no grammar keeps the model from a barred tool, the prompt must not list that tool."""
    chat = request.input
    if constraint.matcher or constraint.refusal or not isinstance(chat, Chat):
        return None
    if not chat.bars_tools or chat.tools == chat.tools_in_effect:
        return None
    return replace(request, input=replace(chat, tools=chat.tools_in_effect))


class Constraints:
    """Compiles the grammars of one model's requests, off the event loop."""

    def __init__(self, tokenizer: Tokenizer, notation: Notation, compiler: GrammarCompiler) -> None:
        """`notation` is the one in which the engine takes a grammar for calls."""
        self._core = core_of(tokenizer)
        self._notation = notation
        self._compiler = compiler
        self._call_grammar = lru_cache(_CACHED_CALL_GRAMMARS)(self._make_call_grammar)
        self._validator = lru_cache(2 * MAX_TOOLS)(_validator)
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
                matcher = self._compile(answer)
                reasoning = self._reasoning(request, prompt, prompt.reply_format)
                promise = Promise(check) if (check := self._answer_check(answer, matcher)) else None
                constraint = Constraint(answer, matcher, reasoning, promise=promise)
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
        answer = request.grammars[0] if request.grammars and not chat.must_call else None
        is_lazy = not (chat.must_call or answer)
        # Barred tools and custom tools' patterns can be left to the check of the finished call.
        needs_grammar = not is_lazy or any(is_strict(tool) for tool in tools)
        refusal = _refusal_of_any_grammar(chat, tools)
        has_grammar = needs_grammar or not (refusal or request.stops.ignore_eos)
        if refusal and needs_grammar:
            raise refusal
        held = [tool for tool in tools if not is_lazy or is_strict(tool)]
        try_together(self._compiler, map(_parameters, held))
        schemas = {tool_name(tool): {"type": "object"} for tool in tools}
        checks: dict[str, Validator | None] = dict.fromkeys(schemas)
        for tool in held:
            schemas[tool_name(tool)], checks[tool_name(tool)] = self._arguments(tool)
        for name, pattern in chat.input_patterns.items():
            if pattern and name in schemas:
                schemas[name], checks[name] = self._free_text(name, pattern)
        answer_schema = None
        answer_check = None
        if answer:
            matcher = self._compile(answer)
            answer_check = self._answer_check(answer, matcher)
            if answer_check is None:
                raise Unsupported(
                    'Beside tools, structured output must be JSON. Set tool_choice to "none".',
                    param="tool_choice",
                )
            answer_schema = matcher.source
        promise = Promise(
            answer_check, checks, chat.must_call, not (needs_grammar or chat.bars_tools)
        )
        if not has_grammar:
            return Constraint(promise=promise)
        calls = _Calls(schemas, answer_schema, _is_single(request), is_lazy)
        try:
            constraint = self._in_models_format(request, prompt, calls)
        except Unsupported:
            if is_lazy and needs_grammar:
                raise
            constraint = Constraint() if is_lazy else self._as_list(request, prompt, calls)
        return replace(constraint, promise=promise)

    def _in_models_format(
        self, request: GenerationRequest, prompt: Prompt, calls: _Calls
    ) -> Constraint:
        reply_format = prompt.reply_format
        if self._notation == "json_schema" or not (reply_format and reply_format.calls):
            raise Unsupported(
                "This model and engine can hold a call to its schema only if the reply must call. "
                'Set tool_choice to "required", or turn strict off.',
                param="tools",
            )
        grammar = self._call_grammar(reply_format, json.dumps(calls))

        def write() -> str:
            return for_llguidance("lark", grammar.written("lark"), None, {})

        source = grammar.written(self._notation)
        matcher = joint_matcher(self._compiler, self._notation, source, write)
        return Constraint(
            Grammar("structural_tag", grammar.written("structural_tag"), "tools"),
            prepared(matcher) if self._notation == "lark" else matcher,
            self._reasoning(request, prompt, grammar.after_reasoning),
            calls="lazy" if calls.lazy else "own",
        )

    def _as_list(self, request: GenerationRequest, prompt: Prompt, calls: _Calls) -> Constraint:
        schema = list_schema(calls.schemas, calls.answer, single=calls.single)
        write = partial(for_llguidance, "json_schema", schema, None, {})
        return Constraint(
            Grammar("json_schema", schema, "tools"),
            prepared(joint_matcher(self._compiler, "json_schema", schema, write)),
            self._reasoning(request, prompt, prompt.reply_format),
            calls="json_list",
        )

    def _make_call_grammar(self, reply_format: ReplyFormat, calls_json: str) -> CallGrammar:
        schemas, answer, single, lazy = json.loads(calls_json)
        return CallGrammar(
            self._core, reply_format, schemas, single=single, lazy=lazy, answer=answer
        )

    def _arguments(self, tool: Tool) -> tuple[Schema, Validator | None]:
        """The schema for the grammar of a tool's arguments, and their check."""
        subject = Subject(f"The parameters of the tool {tool_name(tool)!r:.130}", "tools")
        whole = _parameters(tool)
        enforced = enforceable_schema(self._compiler, whole, is_strict(tool), subject)
        _check_references(enforced, subject)
        return enforced, self._check(whole, enforced, not is_strict(tool), subject)

    def _free_text(self, name: str, pattern: str) -> tuple[Schema, Validator]:
        """The same for a custom tool. The check takes its one string under any name."""
        subject = Subject(f"The grammar of the tool {name!r:.130}", "tools")
        text = {"type": "string", "pattern": pattern}
        whole = free_text_schema(text) | {"additionalProperties": False}
        any_name = {"type": "object", "additionalProperties": text, "minProperties": 1}
        check = self._validator(json.dumps(any_name | {"maxProperties": 1}), subject)
        return enforceable_schema(self._compiler, whole, True, subject), check

    def _answer_check(self, answer: Grammar, matcher: Matcher) -> Validator | None:
        """None for a grammar that is not about JSON."""
        if matcher.kind != "json_schema":
            return None
        subject = Subject("This json_schema", answer.param)
        whole = matcher.source
        if answer.kind == "json_schema":
            whole = checked_source("json_schema", answer.source, subject)
        return self._check(whole, matcher.source, answer.is_best_effort, subject)

    def _check(
        self, whole: Schema, enforced: Schema, is_best_effort: bool, subject: Subject
    ) -> Validator:
        if not is_best_effort:
            return self._validator(json.dumps(whole), subject)
        try:
            return self._validator(json.dumps(enforced), subject)
        except Unsupported:  # A grammar takes some schemas that are not valid by any draft.
            return self._validator("{}", subject)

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


def _refusal_of_any_grammar(chat: Chat, tools: list[Tool]) -> Unsupported | None:
    if chat.continue_final_message:
        return Unsupported(
            "A grammar for tool calls must hold from the reply's start. Turn "
            "continue_final_message off, or leave the calls free.",
            param="continue_final_message",
        )
    if len(tools) > MAX_TOOLS:
        return Unsupported(
            f"There are {len(tools)} tools, and a grammar holds {MAX_TOOLS}. Send fewer.",
            param="tools",
        )
    return None


def _validator(schema_json: str, subject: Subject) -> Validator:
    return Validator(json.loads(schema_json), subject)


def _check_references(schema: Schema, subject: Subject) -> None:
    """Among other tools, a schema keeps only those references that are pointers into itself."""
    for pointer, inner in located(schema):
        if resolved(inner, schema) is None:
            raise Unsupported(
                f"{subject.name} cannot be used at {pointer:.200}: $ref is no JSON pointer into "
                'them. Write it as "#/$defs/NAME".',
                param=subject.param,
            )


def _parameters(tool: Tool) -> Schema:
    parameters = function_of(tool).get("parameters")
    if not isinstance(parameters, dict | None):
        raise InvalidInput("A tool's parameters must be a JSON schema object.", param="tools")
    return {"type": "object", **(parameters or {"properties": {}, "additionalProperties": False})}


def _is_single(request: GenerationRequest) -> bool:
    chat = request.input
    return request.single_call or (isinstance(chat, Chat) and type(chat.tool_choice) is dict)
