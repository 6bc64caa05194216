"""Which grammar a reply is under, given its response format and its tools."""

from dataclasses import replace
from typing import Any

from tokenlane.constraints.grammar import checked_source, subschemas
from tokenlane.errors import InvalidInput
from tokenlane.formats import ReplyFormat
from tokenlane.plain import plain_copy
from tokenlane.prompt import Prompt, new_prompt, runs_of
from tokenlane.tokenizer.core import Core
from tokenlane.tool_definitions import tool_name

Object = dict[str, Any]
# Enough for the longest closer of reasoning, and the whitespace after it.
_TAIL_IDS = 16


def with_calls(
    prompt: Prompt, grammar: Object | None, *, required: bool, single: bool
) -> tuple[Prompt, Object]:
    """A grammar for calls to the prompt's tools, and a prompt whose reply is read by it.

    The calls are a JSON list in place of the family's own notation, because a JSON schema is the
    one grammar that every engine has. Unless they are required, `grammar` is the other choice.
    """
    tools = prompt.tools or []
    definitions = {
        f"tool{at}": _moved({"type": "object", **_parameters(tool)}, f"tool{at}")
        for at, tool in enumerate(tools)
    }
    calls = [_call(tool_name(tool), key) for tool, key in zip(tools, definitions, strict=True)]
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1}
    if single:
        schema["maxItems"] = 1
    if not required:
        definitions["answer"] = _moved(_object_schema(grammar or {}), "answer")
        schema = {"anyOf": [schema, {"$ref": "#/$defs/answer"}]}
    reply_format = replace(
        prompt.reply_format or ReplyFormat("json_list"),
        call_lists="^[{calls}]",
        calls="{call}",
        separator=",",
        name_keys="name",
        argument_keys="arguments",
    )
    prompt = new_prompt(runs_of(prompt), like=prompt, reply_format=reply_format)
    return prompt, {"json_schema": schema | {"$defs": definitions}}


def may_reason(core: Core, prompt: Prompt) -> bool:
    """False if the prompt has just closed the reasoning, as when thinking is turned off."""
    markers = prompt.reply_format and prompt.reply_format.reasoning_markers
    tail = core.vocabulary().decode(prompt.ids[-_TAIL_IDS:], skip_special_tokens=False)
    return bool(markers and not tail.rstrip().endswith(markers[1]))


def _parameters(tool: Object) -> Object:
    parameters = tool.get("function", tool).get("parameters")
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


def _object_schema(grammar: Object) -> Object:
    schema = {"type": "object"} if grammar.get("json_object") else grammar.get("json_schema")
    schema = None if schema is None else checked_source("json_schema", schema)
    if not isinstance(schema, dict) or not _gives_objects(schema, schema):
        raise InvalidInput(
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
