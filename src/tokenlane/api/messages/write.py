"""A reply's events as an Anthropic message, whole or streamed, and errors in Anthropic's shape."""

import secrets
from collections.abc import Callable
from functools import partial

import msgspec

from tokenlane.api.errors import HttpError, http_error
from tokenlane.api.fields import Object
from tokenlane.api.json_parts import encode, server_event
from tokenlane.api.messages.read import MessagesRequest
from tokenlane.api.route import Call, Writer
from tokenlane.api.sampling import ReturnedIds
from tokenlane.api.toolbox import Toolbox
from tokenlane.api.translation import sealed
from tokenlane.generation.plan import Plan
from tokenlane.generation.updates import Update
from tokenlane.reply.events import Block, BlockEnd, BlockStart, BlockText, Delta, Finish, Transcript

_OVERLOADED = 529
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    502: "api_error",
    504: "timeout_error",
    _OVERLOADED: "overloaded_error",
}
# For options that only the chat route has, what this protocol's clients can do.
_ADVICE = {
    "overflow": "Shorten it, or drop older turns.",
    "continue_final_message": "End with a user's message.",
}
# For each kind of block, the type of its deltas and their fields, of which the last has the text.
_DELTAS = {
    "reasoning": b'"thinking_delta","estimated_tokens":null,"thinking"',
    "content": b'"text_delta","text"',
    "call": b'"input_json_delta","partial_json"',
}
_DELTA = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":%b:%b}}\n\n'
)
# Clients send a thinking block back only if it has a signature. We never check one.
_SIGNATURE = "dG9rZW5sYW5l"
# With this beta, a tool's input is streamed unless the tool says otherwise.
_EAGER_BETA = b"fine-grained-tool-streaming"
# Anthropic's schema requires each of these fields, with or without betas, though it may be null.
_EMPTY_MESSAGE = dict.fromkeys(
    (
        "container",
        "context_management",
        "diagnostics",
        "stop_details",
        "stop_reason",
        "stop_sequence",
    )
)
_EMPTY_DELTA_USAGE = dict.fromkeys(("fallback_credit", "iterations", "server_tool_use"))
_EMPTY_USAGE = dict.fromkeys(("cache_creation", "inference_geo", "service_tier", "speed"))
_decode_object = msgspec.json.Decoder(Object).decode


def error_body(error: HttpError) -> Object:
    if error.status == 503:
        error.status = _OVERLOADED
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    detail = {"type": kind, "message": error.with_advice(_ADVICE)}
    return {"type": "error", "error": detail, "request_id": None}


class MessageWriter(Writer):
    def __init__(self, call: Call, body: MessagesRequest, plan: Plan, toolbox: Toolbox) -> None:
        self._usage = call.usage
        self._id = f"msg_{secrets.token_hex(12)}"
        self._model = plan.adapter or call.model.name
        self._context = plan.facts.context
        self._transcript = Transcript()
        self._has_started = False
        # The place of the open block among the message's.
        self._index = -1
        self._ids = ReturnedIds(body, plan)
        self._shows_thinking = body.shows_thinking
        self._offers = toolbox.offers
        self._is_eager = _EAGER_BETA in call.headers.get(b"anthropic-beta", b"")
        # Whether the open block's text is held until it is whole.
        self._holds = False
        self._held: list[str] = []

    def add(self, update: Update) -> None:
        self._ids.add(update)
        self._transcript.add(update.events)

    def whole(self) -> Object:
        assert self._transcript.finish
        content = [self._whole_block(part) for part in self._transcript.block_texts]
        return self._message(content) | self._ending(self._transcript.finish) | self._ids.as_json()

    def stream(self, update: Update) -> bytes:
        sent = b"" if self._has_started else self.ping()
        self._ids.add(update)
        for event in update.events:
            if type(event) is Delta and self._holds:
                self._hold(event.text)
            elif type(event) is Delta:
                sent += self._delta(event.block, event.text)
            elif type(event) is BlockStart:
                self._index += 1
                self._holds = self._is_held(event.block)
                start = {"index": self._index, "content_block": _empty_block(event.block)}
                sent += server_event("content_block_start", start)
            elif update.error:
                # What broke off is not closed, so that no client takes it for whole.
                return sent + server_event("error", error_body(http_error(update.error)))
            elif type(event) is BlockEnd:
                sent += self._block_end(event.block)
            elif type(event) is Finish:
                end: Object = {"delta": self._ending(event), "usage": self._usage_json()}
                end |= {"context_management": None} | self._ids.as_json()
                sent += server_event("message_delta", end) + server_event("message_stop", {})
        return sent

    def text_writer(self, block: Block) -> Callable[[str], bytes] | None:
        if self._ids.are_wanted:
            return None
        return self._hold if self._holds else partial(self._delta, block)

    def end_stream(self) -> bytes:
        return b""

    def ping(self) -> bytes:
        ping = server_event("ping", {})
        if self._has_started:
            return ping
        self._has_started = True
        return server_event("message_start", {"message": self._message([])}) + ping

    def _is_held(self, block: Block) -> bool:
        """Clients make a valid input out of half of one, so a call's is held unless they ask.

        Reasoning that is not shown is held for its signature.
        """
        if block.kind != "call":
            return block.kind == "reasoning" and not self._shows_thinking
        offer = self._offers.get(block.name)
        return not (self._is_eager if offer is None or offer.is_eager is None else offer.is_eager)

    def _hold(self, text: str) -> bytes:
        self._held.append(text)
        return b""

    def _delta(self, block: Block, text: str) -> bytes:
        return _DELTA % (self._index, _DELTAS[block.kind], encode(text))

    def _block_end(self, block: Block) -> bytes:
        stop = server_event("content_block_stop", {"index": self._index})
        if block.kind == "content" or (block.kind == "call" and not self._holds):
            return stop
        held = "".join(self._held)
        self._held.clear()
        if block.kind == "call":
            return self._delta(block, encode(_input_of(held)).decode()) + stop
        signature = encode(self._signature(held))
        return _DELTA % (self._index, b'"signature_delta","signature"', signature) + stop

    def _whole_block(self, part: BlockText) -> Object:
        block = _empty_block(part.block)
        if part.block.kind == "reasoning":
            shown = part.text if self._shows_thinking else ""
            return block | {"thinking": shown, "signature": self._signature(part.text)}
        if part.block.kind == "content":
            return block | {"text": part.text}
        return block | {"input": _input_of(part.text)}

    def _signature(self, reasoning: str) -> str:
        return _SIGNATURE if self._shows_thinking else sealed(reasoning)

    def _message(self, content: list[Object]) -> Object:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "usage": self._usage_json() | _EMPTY_USAGE,
            **_EMPTY_MESSAGE,
        }

    def _ending(self, finish: Finish) -> Object:
        stop_sequence = None
        if finish.reason == "tool_calls":
            reason = "tool_use"
        elif finish.reason == "length":
            is_full = self._usage.prompt_tokens + self._usage.completion_tokens == self._context
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif isinstance(finish.stop_reason, str):
            reason = "stop_sequence"
            stop_sequence = finish.stop_reason
        else:
            reason = "end_turn"
        return {
            "stop_reason": reason,
            "stop_sequence": stop_sequence,
            "stop_details": None,
            "container": None,
        }

    def _usage_json(self) -> Object:
        """Anthropic counts the tokens that were cached apart from the other input."""
        usage = self._usage
        cached = usage.cached_tokens or 0
        return {
            "input_tokens": usage.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
            **_EMPTY_DELTA_USAGE,
        }


def _empty_block(block: Block) -> Object:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    if block.kind == "content":
        return {"type": "text", "text": "", "citations": None}
    return {
        "type": "tool_use",
        "id": block.id,
        "name": block.name,
        "input": {},
        "caller": {"type": "direct"},
    }


def _input_of(arguments: str) -> Object:
    try:
        return _decode_object(arguments)
    except (ValueError, RecursionError):
        # The input must be an object, and this is the one that Anthropic suggests for such text.
        return {"INVALID_JSON": arguments}
