"""The ways in which data sets write calls, each to OpenAI's."""

import ast
import json
from contextlib import suppress
from typing import Any

from tokenlane.errors import InvalidInput
from tokenlane.prompt import Prompt
from tokenlane.reply.detokenizer import Stops
from tokenlane.reply.events import Transcript
from tokenlane.reply.reader import ReplyReader, ReplyRules
from tokenlane.tokenizer.checks import check_text
from tokenlane.tokenizer.core import Core

# These formats have Hermes' tag around a call that is not JSON. A marker tells each.
_FORMATS = {"<function=": "qwen_xml", "<arg_key>": "glm"}
_CALL_KEYS = {"id", "type", "name", "arguments", "parameters"}


def calls_of(written: object) -> list[dict[str, Any]]:
    """It takes one call or a list of them, as a value or as text."""
    called = _parsed(written) if isinstance(written, str) else written
    return list(map(_call, called if called and isinstance(called, list) else [called]))


def tagged_calls(inside: str, core: Core, tools: list[Any] | None) -> list[dict[str, Any]]:
    """The calls between `<tool_call>` and its closer."""
    form = next((form for marker, form in _FORMATS.items() if marker in inside), None)
    if form is None or inside.lstrip().startswith(("{", "[")):
        # Some files have escaped the newlines around the call twice.
        return calls_of(inside.strip().removeprefix("\\n").removesuffix("\\n"))
    check_text(inside, "Its call")
    prompt = Prompt.from_ids([], tools=tools, reply_format=form)
    reader = ReplyReader(core, prompt, Stops(), ReplyRules(parse_tools=True))
    reply = Transcript(reader.read(core.encode(f"<tool_call>{inside}</tool_call>")))
    reply.add(reader.end("stop"))
    if not reply.calls or reply.text_of("content").strip():
        raise InvalidInput(f"Its call {inside!r:.80} cannot be read. Write it as JSON.")
    return [
        _call({"name": call.block.name, "arguments": _parsed(call.text)}) for call in reply.calls
    ]


def _call(written: object) -> dict[str, Any]:
    if isinstance(written, dict) and "function" in written:
        return written
    if not isinstance(written, dict) or written.keys() - _CALL_KEYS:
        raise InvalidInput(f'Its call {written!r:.80} is not a "name" and "arguments".')
    arguments = written.get("arguments", written.get("parameters"))
    call = {"type": "function", "function": {"name": written.get("name"), "arguments": arguments}}
    return {"id": str(written["id"])} | call if written.get("id") else call


def _parsed(call: str) -> object:
    try:
        return json_or_python(call)
    except ValueError as error:
        raise InvalidInput(f"Its function_call is not valid JSON ({error}).") from None


def json_or_python(text: str) -> object:
    """Some data sets have Python's quotes. It raises `ValueError` for a text that is neither."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            # Python has values that JSON lacks, such as sets, and those are refused.
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
        raise ValueError(error) from None
