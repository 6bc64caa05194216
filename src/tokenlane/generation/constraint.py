"""Which grammar a reply is under, given its request's grammar and its tools."""

import asyncio
import json
import re
from functools import lru_cache
from itertools import repeat
from operator import is_
from typing import Any, NamedTuple

from msgspec import Struct

from tokenlane.errors import InvalidInput, Unavailable
from tokenlane.generation.request import Chat, GenerationRequest, Grammar
from tokenlane.grammar.calls.call_grammar import CallGrammar, Notation
from tokenlane.grammar.calls.replies import ToolSchema
from tokenlane.grammar.calls.tree import Inexpressible
from tokenlane.grammar.compiler import CACHED_GRAMMARS, GrammarCompiler
from tokenlane.grammar.enforceable import Schema, subschemas
from tokenlane.grammar.from_gbnf import is_gbnf
from tokenlane.grammar.matcher import Matcher, mark_own_calls, reasoning_of
from tokenlane.grammar.refusals import Unsupported
from tokenlane.grammar.sources import checked_source
from tokenlane.plain import plain_copy
from tokenlane.prompt import Prompt, last_ids, tools_of
from tokenlane.reply.detokenizer import Stops
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.reply.reader import ReplyReader, ReplyRules
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of
from tokenlane.tools import Tool, function_of, tool_name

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
    ) -> "WrittenCalls":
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
        if self._waiting >= MAX_WAITING_GRAMMARS:
            raise Unavailable(
                f"{MAX_WAITING_GRAMMARS} grammars are being compiled. Try again later."
            )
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


# In a JSON schema an engine may enforce these, and inside a call's grammar it would skip them.
_SKIPPED = ("multipleOf", "patternProperties", "minProperties", "maxProperties")


class WrittenCalls(NamedTuple):
    """One grammar, for our matcher, for the engine, and for the render routes."""

    lark: str
    for_engine: str
    structural_tag: str
    after_reasoning: ReplyFormat | None


def write_calls(
    core: Core,
    form: ReplyFormat,
    names: tuple[str, ...],
    list_schema: Schema,
    notation: Notation,
    *,
    single: bool,
    lazy: bool,
) -> WrittenCalls:
    """`list_schema` is the tools' `calls_schema`, as the compiler has checked and relaxed it."""
    schemas = []
    for index, name in enumerate(names):
        key = f"tool{index}"
        schema = list_schema["$defs"][key]
        schemas.append(ToolSchema(name, schema, {"$defs": {key: schema}}))
    try:
        grammar = CallGrammar(core, form, schemas, single=single, lazy=lazy)
        needed: set[Notation] = {"lark", "structural_tag", notation}
        written = {each: grammar.written(each) for each in needed}
    except Inexpressible as error:
        raise Unsupported(f"{error} Change it, or turn strict off.", param="tools") from None
    except RecursionError:
        raise Unsupported("A tool is nested too deeply. Simplify it.", param="tools") from None
    return WrittenCalls(
        written["lark"], written[notation], written["structural_tag"], grammar.after_reasoning
    )


def is_strict(tool: Tool) -> bool:
    return function_of(tool).get("strict") is True


def has_strict(tools: list[Tool]) -> bool:
    """Whether any tool `is_strict`. Every request with tools asks, so it has no loop in Python."""
    functions = map(dict.get, tools, repeat("function"), tools)
    flags = map(dict.get, functions, repeat("strict"))
    return any(map(is_, flags, repeat(True)))


def with_free_arguments(tool: Tool) -> Tool:
    return {"name": tool_name(tool), "parameters": {"type": "object"}}


def is_better_as_list(list_schema: Schema, notation: Notation) -> bool:
    return notation == "structural_tag" and any(map(_has_skipped_keyword, subschemas(list_schema)))


def _has_skipped_keyword(schema: dict[str, Any]) -> bool:
    has_length = "minLength" in schema or "maxLength" in schema
    return (
        any(keyword in schema for keyword in _SKIPPED)
        or len(schema.get("allOf", ())) > 1
        or (has_length and ("pattern" in schema or "format" in schema))
    )


Object = dict[str, Any]


def calls_schema(tools: list[Tool], answer: Grammar | None, *, single: bool) -> Object:
    """A schema for a list of calls to the tools, or else for the `answer`, if there is one."""
    definitions = {}
    calls = []
    for index, tool in enumerate(tools):
        key = f"tool{index}"
        definitions[key] = _moved({"type": "object", **_parameters(tool)}, key)
        calls.append(_call(tool_name(tool), key))
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1}
    if single:
        schema["maxItems"] = 1
    if answer:
        definitions["answer"] = _moved(_object_schema(answer), "answer")
        schema = {"anyOf": [schema, {"$ref": "#/$defs/answer"}]}
    return schema | {"$defs": definitions}


def in_terms_of_tools(refusal: str, tools: list[Tool]) -> str:
    """A refusal names a place in the schema of all calls, where a client knows only its tools."""
    found = re.search(r" at #/\$defs/tool(\d{1,9})(?=[/:])", refusal)
    if not found or int(found[1]) >= len(tools):
        return refusal
    name = tool_name(tools[int(found[1])])
    return f"The parameters of the tool {name!r:.130} cannot be used at #{refusal[found.end() :]}"


def _parameters(tool: Object) -> Object:
    parameters = function_of(tool).get("parameters")
    if not isinstance(parameters, dict | None):
        raise InvalidInput("A tool's parameters must be a JSON schema object.", param="tools")
    return parameters or {"properties": {}, "additionalProperties": False}


def _call(name: str, key: str) -> Object:
    return {
        "type": "object",
        "properties": {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/{key}"}},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _object_schema(answer: Grammar) -> Object:
    if answer.kind == "json_object":
        return {"type": "object"}
    schema = checked_source("json_schema", answer.source) if answer.kind == "json_schema" else None
    if not isinstance(schema, dict) or not _gives_objects(schema, schema):
        raise Unsupported(
            'Beside tools, structured output must be a schema of the type "object". Use one, or '
            'set tool_choice to "none".',
            param="tool_choice",
        )
    return schema


def _gives_objects(schema: Any, root: Object, depth: int = 3) -> bool:
    """An array could not be told from a list of calls."""
    if not isinstance(schema, dict) or not depth:
        return False
    if "type" in schema:
        return bool(schema["type"] == "object")
    choices = schema.get("anyOf") or schema.get("oneOf")
    match str(schema.get("$ref")).split("/"):
        case ["#", section, name] if isinstance(root.get(section), dict):
            choices = [root[section].get(name)]
    return isinstance(choices, list) and all(_gives_objects(c, root, depth - 1) for c in choices)


def _moved(schema: Object, key: str) -> Object:
    """A copy whose references still hold when it stands under `$defs`."""
    copy: Object = plain_copy(schema, "tools")
    for name in ("$schema", "$id"):
        copy.pop(name, None)
    for part in subschemas(copy):
        if isinstance(target := part.get("$ref"), str) and target.split("/")[0] == "#":
            part["$ref"] = f"#/$defs/{key}{target[1:]}"
    return copy
