"""A request body as someone pasted it, in any protocol that generates."""

import json
import re
from typing import Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from tokenlane.api.body import read_body
from tokenlane.api.completions.read import (
    ChatRequest,
    CompletionRequest,
    read_chat,
    read_completion,
)
from tokenlane.api.errors import schema_error
from tokenlane.api.messages.read import CountTokensRequest, read_messages
from tokenlane.api.reading import Reader
from tokenlane.api.responses.read import ResponsesRequest, read_responses
from tokenlane.api.route import Call
from tokenlane.errors import InvalidInput
from tokenlane.generation.request import GenerationRequest

Protocol = Literal["chat", "completions", "responses", "messages"]
_Body = TypeVar("_Body")

# Of the two protocols that have `messages`, only Anthropic's has these.
_ANTHROPIC_FIELDS = {"system", "stop_sequences", "output_config", "output_format"}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "document")
_EXCERPT_CHARS = 24


class Pasted(Struct):
    # JSON, as it was typed: a request body, or only its list of messages.
    body: str
    # By default, the body's fields tell.
    protocol: Protocol | None = None


async def read_pasted(call: Call, pasted: Pasted) -> tuple[GenerationRequest, Protocol]:
    """A body may have been meant for another server, so a model that is not here is ignored."""
    text = pasted.body.removeprefix("\ufeff")
    fields = _parsed(text)
    if isinstance(fields, list):
        text = f'{{"messages": {text}}}'
        fields = {"messages": fields}
    if not isinstance(fields, dict):
        raise InvalidInput("Give a request body in braces, or a list of messages.", param="body")
    protocol = pasted.protocol or _protocol_of(fields)
    match protocol:
        case "chat":
            request = read_chat(await _decoded(call, text, ChatRequest), call.body_bytes)
        case "completions":
            request = read_completion(
                await _decoded(call, text, CompletionRequest), call.body_bytes
            )
        case "responses":
            request, _ = await read_responses(call, await _decoded(call, text, ResponsesRequest))
        case "messages":
            request, _ = await read_messages(call, await _decoded(call, text, CountTokensRequest))
    if not call.model.serves(request.model):
        request = replace(request, model=None)
    return request, protocol


async def _decoded(call: Call, text: str, kind: type[_Body]) -> _Body:
    try:
        return await read_body(call, Reader[_Body](kind), text.encode())
    except (ValueError, RecursionError) as error:
        raise schema_error(error) from None


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        excerpt = text[max(error.pos - _EXCERPT_CHARS, 0) : error.pos + _EXCERPT_CHARS]
        raise InvalidInput(
            f"This is not JSON at line {error.lineno}, column {error.colno}, near "
            f"`{' '.join(excerpt.split())}`. {_cause(error)}",
            param="body",
        ) from None
    except (ValueError, RecursionError) as error:
        raise schema_error(error) from None


def _cause(error: json.JSONDecodeError) -> str:
    """People often paste what Python or JavaScript printed."""
    before = error.doc[: error.pos].rstrip()
    rest = error.doc[error.pos :]
    if rest.startswith(("'", "“", "”")):
        return 'JSON takes only straight double quotes (").'
    if rest.startswith(("None", "True", "False")):
        return "Write null, true and false for None, True and False."
    # From Python 3.13 on, the place is the comma's.
    if (before.endswith(",") and rest.startswith(("]", "}"))) or re.match(r",\s*[]}]", rest):
        return "Remove the comma after the last item."
    return f"{error.msg.removesuffix(' at').removesuffix(' starting')}."


def _protocol_of(fields: dict[str, Any]) -> Protocol:
    if "messages" in fields:
        return "messages" if _is_anthropics(fields) else "chat"
    if "input" in fields or "instructions" in fields:
        return "responses"
    if "prompt" in fields:
        return "completions"
    raise InvalidInput('A request body needs "messages", "input" or "prompt".', param="body")


def _is_anthropics(fields: dict[str, Any]) -> bool:
    blocks = [block for m in _objects(fields["messages"]) for block in _objects(m.get("content"))]
    return (
        not _ANTHROPIC_FIELDS.isdisjoint(fields)
        or isinstance(fields.get("thinking"), dict)
        or any("input_schema" in tool for tool in _objects(fields.get("tools")))
        or any(block.get("type") in _ANTHROPIC_BLOCKS or "source" in block for block in blocks)
    )


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
