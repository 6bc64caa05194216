"""Tool calls in the model's own format, under a grammar in the notation that an engine takes."""

from itertools import repeat
from operator import is_
from typing import Any, NamedTuple

from tokenlane.constraints.calls.grammar import CallGrammar, Notation
from tokenlane.constraints.calls.parts import Inexpressible
from tokenlane.constraints.calls.replies import ToolSchema
from tokenlane.constraints.refusals import Unsupported
from tokenlane.constraints.schemas import Schema, subschemas
from tokenlane.formats import ReplyFormat
from tokenlane.tokenizer.core import Core
from tokenlane.tool_definitions import Tool, function_of, tool_name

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
