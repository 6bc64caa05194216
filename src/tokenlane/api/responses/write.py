"""A reply's events as a response, whole or streamed, and errors in OpenAI's shape."""

import secrets
import time
from collections.abc import Callable

from msgspec import Raw

from tokenlane.api.errors import HttpError, http_error
from tokenlane.api.fields import Object
from tokenlane.api.json_parts import encode, server_event
from tokenlane.api.logprobs import chat_entries
from tokenlane.api.responses.items import (
    BuiltInCallItem,
    CustomCallItem,
    FunctionCallItem,
    Item,
    MessageItem,
    ReasoningItem,
    StreamEvent,
)
from tokenlane.api.responses.read import ReasoningConfig, ResponsesRequest
from tokenlane.api.responses.tools import offer_called
from tokenlane.api.route import Call, Writer
from tokenlane.api.sampling import AnswerFormat, ReturnedIds
from tokenlane.api.toolbox import Toolbox, Tools
from tokenlane.errors import ContextExceeded
from tokenlane.generation.plan import Plan
from tokenlane.generation.updates import Update
from tokenlane.reply.events import Block, BlockEnd, BlockStart, Delta, Finish

# What this protocol calls the parameters that errors name.
_PARAMS = {"messages": "input", "max_tokens": "max_output_tokens"}
_ADVICE = {
    "overflow": 'Shorten it, or set truncation to "auto".',
    "continue_final_message": 'Set the status of the last item to "completed".',
}
_PLACE = "what differs"


def error_body(error: HttpError) -> Object:
    detail = {
        "message": error.with_advice(_ADVICE),
        "type": "server_error" if error.status >= 500 else "invalid_request_error",
        "param": _PARAMS.get(error.param or "", error.param),
        "code": "context_length_exceeded" if isinstance(error.cause, ContextExceeded) else None,
    }
    return {"error": detail}


class ResponseWriter(Writer):
    def __init__(self, call: Call, body: ResponsesRequest, plan: Plan, toolbox: Toolbox) -> None:
        self._usage = call.usage
        self._id = secrets.token_hex(12)
        self._offers = toolbox.offers
        self._seals_reasoning = body.includes("reasoning.encrypted_content")
        self._ids = ReturnedIds(body, plan)
        self._items: list[Item] = []
        # The scores of ids whose text is still held back.
        self._scores: list[Object] = []
        self._event_count = 0
        self._has_plain_deltas = plan.request.sampling.logprobs is None and not self._ids.are_wanted
        # The bytes of a delta of the open item, around its text and its number.
        self._frame: list[bytes] = []
        self._response = {
            "id": body.request_id or f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": plan.adapter or call.model.name,
            "status": "in_progress",
            "completed_at": None,
            "incomplete_details": None,
            "error": None,
            "output": [],
            "usage": None,
            **_settings(body, plan, toolbox.tools),
        }

    def add(self, update: Update) -> None:
        self._advance(update)

    def whole(self) -> Object:
        return self._response

    def stream(self, update: Update) -> bytes:
        only = update.events[0] if len(update.events) == 1 else None
        if type(only) is Delta and (write := self.text_writer(only.block)):
            return write(only.text)
        events: list[StreamEvent] = []
        if not self._event_count:
            events += [
                (kind, {"response": dict(self._response)}) for kind in ("created", "in_progress")
            ]
        sent = b""
        for kind, fields in events + self._advance(update):
            fields["sequence_number"] = self._event_count
            self._event_count += 1
            sent += server_event(kind if kind == "error" else f"response.{kind}", fields)
        return sent

    def text_writer(self, block: Block) -> Callable[[str], bytes] | None:
        return self._write_text if self._has_plain_deltas and self._event_count else None

    def end_stream(self) -> bytes:
        return b"data: [DONE]\n\n"

    def _write_text(self, text: str) -> bytes:
        self._items[-1].pieces.append(text)
        if not self._frame:
            return b""
        before, between, after = self._frame
        number = self._event_count
        self._event_count += 1
        return b"%b%b%b%d%b" % (before, encode(text), between, number, after)

    def _new_frame(self, item: Item) -> list[bytes]:
        """The item's deltas differ only in their text and their number. It may have none."""
        event = item.delta(_PLACE)
        if event is None:
            return []
        kind, fields = self._placed(event)
        whole = server_event(f"response.{kind}", fields | {"sequence_number": _PLACE})
        return whole.split(encode(_PLACE))

    def _advance(self, update: Update) -> list[StreamEvent]:
        """Add an update to the response, and give the events that tell of it."""
        self._ids.add(update)
        if update.scores:
            self._scores += chat_entries(update.scores)
        ends_early = update.finish and update.finish.reason == "length"
        events: list[StreamEvent] = []
        for event in update.events:
            if type(event) is Delta:
                events += self._add_text(event.text)
            elif type(event) is BlockStart:
                events += self._open(event.block)
            elif update.error:
                # What broke off is not closed, so that no client takes it for whole.
                return events + self._fail(http_error(update.error))
            elif type(event) is BlockEnd:
                is_cut = ends_early and event is update.events[-2]
                events += self._close("incomplete" if is_cut else "completed")
            elif type(event) is Finish:
                events.append(self._finish(event))
        return events

    def _open(self, block: Block) -> list[StreamEvent]:
        index = len(self._items)
        item: Item
        if block.kind == "content":
            item = MessageItem(self._id, index)
        elif block.kind == "reasoning":
            item = ReasoningItem(self._id, index, is_sealed=self._seals_reasoning)
        elif (offer := offer_called(self._offers, block.name)) is None or offer.kind == "function":
            item = FunctionCallItem(self._id, index, block, offer)
        elif offer.kind == "custom":
            item = CustomCallItem(self._id, index, block, offer)
        else:
            item = BuiltInCallItem(self._id, index, block, offer)
        self._items.append(item)
        self._frame = self._new_frame(item)
        if item.is_held:
            return []
        added = ("output_item.added", {"output_index": index, "item": item.as_json()})
        return [added, *map(self._placed, item.opening())]

    def _add_text(self, text: str) -> list[StreamEvent]:
        item = self._items[-1]
        item.pieces.append(text)
        event = item.delta(text)
        if self._scores:
            if event and isinstance(item, MessageItem):
                item.logprobs.extend(self._scores)
                event[1]["logprobs"] = self._scores
            self._scores = []
        return [self._placed(event)] if event else []

    def _close(self, status: str) -> list[StreamEvent]:
        item = self._items[-1]
        item.status = status
        index = len(self._items) - 1
        whole = item.as_json()
        events = list(map(self._placed, item.closing()))
        if item.is_held:
            added = {"output_index": index, "item": whole | {"status": "in_progress"}}
            events.insert(0, ("output_item.added", added))
        return [*events, ("output_item.done", {"output_index": index, "item": whole})]

    def _placed(self, event: StreamEvent) -> StreamEvent:
        """An event of the open item, with the fields that say so."""
        kind, fields = event
        return kind, {"item_id": self._items[-1].id, "output_index": len(self._items) - 1, **fields}

    def _finish(self, finish: Finish) -> StreamEvent:
        if finish.reason == "length":
            return self._end("incomplete", incomplete_details={"reason": "max_output_tokens"})
        return self._end("completed", completed_at=int(time.time()))

    def _fail(self, error: HttpError) -> list[StreamEvent]:
        if self._items and self._items[-1].status == "in_progress":
            self._items[-1].status = "incomplete"
        cause = {"code": "server_error", "message": error.message}
        # OpenAI's type has the cause at the top, and its client raises only on `error`.
        notice = ("error", {**cause, "param": None, "error": error_body(error)["error"]})
        return [notice, self._end("failed", error=cause)]

    def _end(self, status: str, **fields: object) -> StreamEvent:
        usage = self._usage
        self._response |= fields | self._ids.as_json()
        self._response["status"] = status
        self._response["output"] = [item.as_json() for item in self._items]
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cached_tokens or 0,
                "cache_write_tokens": 0,
            },
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        return status, {"response": self._response}


def _settings(body: ResponsesRequest, plan: Plan, tools: Tools) -> Object:
    """What a response repeats of its request, with the defaults filled in."""
    sampling = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    for name, default in sampling.items():
        given = getattr(body, name)
        sampling[name] = plan.facts.sampling_defaults.get(name, default) if given is None else given
    reasoning = body.reasoning or ReasoningConfig()
    return {
        **sampling,
        "instructions": body.instructions,
        "tools": Raw(tools.echo),
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": {"format": _format_json((body.text and body.text.format) or AnswerFormat())},
        "reasoning": {"effort": reasoning.effort, "summary": reasoning.summary},
        "truncation": body.truncation or "disabled",
        "max_output_tokens": body.max_output_tokens,
        "top_logprobs": body.top_logprobs or 0,
        "metadata": body.metadata or {},
        "prompt_cache_key": body.prompt_cache_key,
        "safety_identifier": body.safety_identifier,
        "previous_response_id": None,
        "max_tool_calls": None,
        "store": False,
        "background": False,
        "service_tier": "default",
    }


def _format_json(given: AnswerFormat) -> Object:
    if given.type != "json_schema":
        return {"type": given.type or "text"}
    named = given.json_schema or given
    return {
        "type": "json_schema",
        "name": named.name or "answer",
        "description": named.description,
        "schema": named.schema,
        "strict": bool(named.strict),
    }
