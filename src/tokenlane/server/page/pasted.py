"""A request body as someone pasted it, in any protocol that generates."""

import json
import re
from typing import Any, NamedTuple, TypeVar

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
from tokenlane.api.reading import Reader, off_the_loop
from tokenlane.api.responses.read import ResponsesRequest, read_responses
from tokenlane.api.route import Call
from tokenlane.chat.messages.conversation import decode
from tokenlane.errors import InvalidInput
from tokenlane.generation.request import Chat, GenerationRequest
from tokenlane.server.page.protocols import Protocol, Verdict, protocol_of
from tokenlane.tools import check_tools, tool_name

_Body = TypeVar("_Body")
_EXCERPT_CHARS = 24


class Pasted(Struct):
    # JSON, as it was typed: a request body, or only its list of messages.
    body: str
    # By default, the body's fields tell.
    protocol: Protocol | None = None


class Reading(NamedTuple):
    request: GenerationRequest
    verdict: Verdict
    # Of all the tools that the body defines, whether or not the model is shown them.
    tool_names: list[str]


async def read_pasted(call: Call, pasted: Pasted) -> Reading:
    """A body may have been meant for another server, so a model that is not here is ignored."""
    text, verdict = await off_the_loop(len(pasted.body), _whole_body, pasted)
    toolbox = None
    match verdict.protocol:
        case "chat":
            request = read_chat(await _decoded(call, text, ChatRequest), call.body_bytes)
        case "completions":
            request = read_completion(
                await _decoded(call, text, CompletionRequest), call.body_bytes
            )
        case "responses":
            responses_body = await _decoded(call, text, ResponsesRequest)
            request, toolbox = await read_responses(call, responses_body)
        case "messages":
            messages_body = await _decoded(call, text, CountTokensRequest)
            request, toolbox = await read_messages(call, messages_body)
    if not call.model.serves(request.model):
        request = replace(request, model=None)
    return Reading(request, verdict, list(toolbox.offers) if toolbox else _tool_names(request))


def _whole_body(pasted: Pasted) -> tuple[str, Verdict]:
    """The JSON of a body, also where only its list of messages was pasted, and its protocol."""
    text = pasted.body.removeprefix("\ufeff")
    value = _parsed(text)
    if not isinstance(value, dict | list):
        raise InvalidInput("Give a request body in braces, or a list of messages.", param="body")
    verdict = Verdict(pasted.protocol, []) if pasted.protocol else protocol_of(value)
    if isinstance(value, list):
        field = "input" if verdict.protocol == "responses" else "messages"
        text = f'{{"{field}": {text}}}'
    return text, verdict


def _tool_names(request: GenerationRequest) -> list[str]:
    source = request.input
    if not (isinstance(source, Chat) and source.tools):
        return []
    return [tool_name(tool) for tool in check_tools(decode(source.tools, "tools")) or ()]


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
