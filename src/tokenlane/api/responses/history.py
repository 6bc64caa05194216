"""The input items of a Responses request, as a chat's messages."""

import json
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from tokenlane.api.content import LABELS, Content
from tokenlane.api.fields import Object
from tokenlane.api.json_parts import encode
from tokenlane.api.reading import Fields, NoEffect, Reader
from tokenlane.api.responses.built_in import BUILT_IN
from tokenlane.api.responses.tools import flat_name, offers_of, referred_name
from tokenlane.api.sampling import AnswerFormat
from tokenlane.api.toolbox import Change, Toolbox
from tokenlane.api.translation import (
    Translated,
    Translator,
    as_json,
    content_of,
    tool_call,
    unsealed,
)
from tokenlane.chat.messages.conversation import JsonMessages
from tokenlane.errors import InvalidInput
from tokenlane.generation.mending import file_part, image_part, text_part
from tokenlane.tools import free_text_arguments

# The kinds of entry that make up the assistant's turn.
_ASSISTANT_KINDS = ("reasoning", "answer", "call")
_INSTRUCTING_KINDS = ("system", "developer", "settings")
# The item of a tool that OpenAI ran has the call's result too, in these fields.
_RESULT_KEYS = ("result", "results", "output", "outputs", "error", "status")
# Each of these asks for what we cannot do, so it is refused if it is the last item.
_REQUESTS = {
    "item_reference": "it refers to a stored item, and nothing is stored here. Send the item",
    "compaction_trigger": "compaction is not supported. Ask the model for a summary in a message",
}
_KNOWN_PARTS = "The parts here are input_text, input_image and input_file, each with its data"


class ContentPart(Fields):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    file_data: str | None = None
    filename: str | None = None
    file_url: str | None = None
    file_id: NoEffect = None
    detail: NoEffect = None
    annotations: NoEffect = None
    logprobs: NoEffect = None
    prompt_cache_breakpoint: NoEffect = None


class InputItem(Fields, kw_only=True):
    type: str | None = None
    status: str | None = None
    id: NoEffect = None
    created_by: NoEffect = None


class MessageInput(InputItem):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Raw]
    phase: NoEffect = None


class ReasoningInput(InputItem):
    summary: list[ContentPart] | None = None
    content: list[ContentPart] | None = None
    encrypted_content: str | None = None


class CallInput(InputItem, kw_only=True, rename={"is_async": "async"}):
    call_id: str
    name: str
    namespace: str | None = None
    caller: NoEffect = None
    is_async: NoEffect = None


class FunctionCall(CallInput):
    arguments: str


class CustomCall(CallInput):
    input: str


class CallOutput(InputItem):
    output: Any
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    caller: NoEffect = None


class AgentMessage(InputItem):
    content: str | list[Raw]
    author: str | None = None
    recipient: str | None = None


class ToolList(InputItem):
    """Tools that the client adds, or that a search has found."""

    tools: list[Object]
    call_id: str | None = None
    role: NoEffect = None
    execution: NoEffect = None


class ReasoningUpdate(Fields):
    effort: str | None = None


class TextUpdate(Fields):
    format: AnswerFormat | None = None


class ToolUpdate(Fields):
    add: list[Object] | None = None
    remove: list[Object] | None = None
    replace: list[Object] | None = None


class ConfigurationUpdate(InputItem):
    reasoning: ReasoningUpdate | None = None
    text: TextUpdate | None = None
    tools: ToolUpdate | None = None


class Effects(Struct, frozen=True):
    """What an item does to the request, besides saying something. Few do anything."""

    tool_changes: tuple[Change, ...]
    effort: str | None
    format: AnswerFormat | None


class Entry(Translated, frozen=True):
    # Whether the assistant had not finished it.
    is_cut: bool = False
    effects: Effects | None = None

    def __sizeof__(self) -> int:
        if self.effects is None:
            return super().__sizeof__()
        changes = sum([change.__sizeof__() for change in self.effects.tool_changes])
        return super().__sizeof__() + changes + 8 * len(encode(self.effects.format))


class History(Struct):
    messages: JsonMessages
    # Whether the reply goes on with the last message.
    goes_on: bool = False
    ends_with_user: bool = False
    # What its items have set, in place of the request's own.
    effort: str | None = None
    format: AnswerFormat | None = None


_ITEMS = {
    "message": Reader[Any](MessageInput, "input"),
    "reasoning": Reader[Any](ReasoningInput, "input"),
    "function_call": Reader[Any](FunctionCall, "input"),
    "custom_tool_call": Reader[Any](CustomCall, "input"),
    "function_call_output": Reader[Any](CallOutput, "input"),
    "custom_tool_call_output": Reader[Any](CallOutput, "input"),
    "agent_message": Reader[Any](AgentMessage, "input"),
    "additional_tools": Reader[Any](ToolList, "input"),
    "tool_search_output": Reader[Any](ToolList, "input"),
    "configuration_update": Reader[Any](ConfigurationUpdate, "input"),
}
_PARTS = {key: Reader[ContentPart](ContentPart, f"input.{key}") for key in ("content", "output")}
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def read_history(
    translator: Translator, items: list[bytes], toolbox: Toolbox, *, keeps_old_reasoning: bool
) -> History:
    """A turn of the assistant is several items, and one message."""
    entries = translator.each(_translate_item, items, "input")
    messages = JsonMessages()
    history = History(messages, ends_with_user=_check_newest(entries))
    if not keeps_old_reasoning:
        entries = _without_old_reasoning(entries)
    turn: list[bytes] = []

    def end_turn() -> None:
        if len(turn) == 1:
            messages.append(turn[0])
        else:
            messages.extend(translator.one(_merge, b"[%b]" % b",".join(turn), "input").messages)
        turn.clear()

    last_kind = ""
    is_at_start = True
    for item in entries:
        kind = item.kind
        if kind in _ASSISTANT_KINDS:
            # Only calls go on from an answer. Anything else begins another message.
            if turn and last_kind == "answer" and kind != "call":
                end_turn()
            turn += item.messages
        else:
            said = item.messages
            is_at_start = is_at_start and not turn and kind in _INSTRUCTING_KINDS
            if kind == "hosted call":
                turn.append(said[0])
                said = said[1:]
            if turn:
                end_turn()
            if item.effects:
                said = _follow_effects(item, history, toolbox, is_at_start)
            messages += said
        last_kind = kind
    history.goes_on = bool(turn) and entries[-1].is_cut and bool(entries[-1].messages)
    if history.goes_on and last_kind == "call":
        raise InvalidInput(
            "The status of the last item says that it is unfinished, and continuing a call is not "
            "supported. Leave that item out.",
            param="input",
        )
    if turn:
        end_turn()
    return history


def _check_newest(entries: list[Entry]) -> bool:
    """Refuse the newest entry if it may be. Gives whether that is a message of the user's."""
    for index in reversed(range(len(entries))):
        entry = entries[index]
        if entry.refusal and entry.kind in ("user", "request"):
            param = f"input[{index}]"
            raise InvalidInput(f"{param} is not valid: {entry.refusal}.", param=param)
        if entry.kind not in _INSTRUCTING_KINDS and not entry.is_cut:
            return entry.kind == "user"
    return False


def _follow_effects(
    entry: Entry, history: History, toolbox: Toolbox, is_at_start: bool
) -> tuple[bytes, ...]:
    assert entry.effects
    history.effort = entry.effects.effort or history.effort
    history.format = entry.effects.format or history.format
    if not entry.effects.tool_changes:
        return entry.messages
    return toolbox.follow(entry.messages, entry.effects.tool_changes, is_at_start=is_at_start)


def _without_old_reasoning(entries: list[Entry]) -> list[Entry]:
    start = max((at for at, entry in enumerate(entries) if entry.kind == "user"), default=0)
    return [entry for entry in entries[:start] if entry.kind != "reasoning"] + entries[start:]


def _translate_item(item_json: bytes) -> Entry:
    fields = _decode_fields(item_json)
    item_type = msgspec.json.decode(fields.get("type", b"null"), type=str | None) or (
        "item_reference" if fields.keys() <= {"id", "type"} else "message"
    )
    said = _Said()
    item = None
    try:
        if item_type in _ITEMS:
            item = _ITEMS[item_type].read(item_json, said.unread)
    except (msgspec.ValidationError, InvalidInput) as error:
        if item_type == "message":
            message = said.misfit(msgspec.json.decode(item_json), error)
            return Entry("user", as_json([message]), said.refusal, ignored=said.ignored)
        said.ignore(item_type)
    if item is None:
        kind, messages = said.of_other(item_type, msgspec.json.decode(item_json))
    else:
        kind, messages = said.of_item(item)
    status = item.status if item and kind in _ASSISTANT_KINDS else None
    is_cut = status in ("in_progress", "incomplete")
    effects = None
    if said.changes or said.effort or said.format:
        effects = Effects(tuple(said.changes), said.effort, said.format)
    if said.refusal and kind == "user":
        said.refusal += f". {_KNOWN_PARTS}"
    return Entry(kind, as_json(messages), said.refusal, is_cut, effects, ignored=said.ignored)


class _Said(Content):
    """What one item says. Its methods give the entry's kind, and its messages."""

    def __init__(self) -> None:
        super().__init__()
        self.changes: list[Change] = []
        self.effort: str | None = None
        self.format: AnswerFormat | None = None

    def of_item(self, item: InputItem) -> tuple[str, list[Object]]:
        match item:
            case MessageInput(role, content):
                kind = "answer" if role == "assistant" else role
                return kind, [_message(role, self._content(content, "content"))]
            case CallOutput(output, call_id, name, namespace):
                parts = self._content(output, "output")
                if name and not call_id:  # No call shows whose output it is.
                    parts.insert(0, text_part(f"Output of {flat_name(namespace, name)}:"))
                return "output", [_result(call_id, parts)]
            case FunctionCall(arguments):
                return "call", [
                    _call(item.call_id, flat_name(item.namespace, item.name), arguments)
                ]
            case CustomCall(text):
                name = flat_name(item.namespace, item.name)
                return "call", [_call(item.call_id, name, free_text_arguments(text))]
            case AgentMessage(content, author, recipient):
                label = text_part(f"[Message from {author or 'an agent'} to {recipient or 'you'}]")
                return "other", [_message("user", [label, *self._content(content, "content")])]
            case ToolList():
                return self._of_tool_list(item)
            case ConfigurationUpdate():
                return self._of_update(item)
        assert isinstance(item, ReasoningInput)
        if text := _reasoning_text(item):
            return "reasoning", [{"role": "assistant", "content": "", "reasoning": text}]
        if item.encrypted_content:
            self.ignore("reasoning")
        return "reasoning", []

    def of_other(self, item_type: str, fields: Object) -> tuple[str, list[Object]]:
        """OpenAI names all calls and their outputs alike, so one that is new is read as well."""
        if item_type in _REQUESTS:
            self.refusal = _REQUESTS[item_type]
            return "request", [_message("user", [self.note(item_type)])]
        name = item_type.removesuffix("_output").removesuffix("_call")
        if name not in BUILT_IN:
            self.ignore(item_type)
        call_id = fields.get("call_id") or fields.get("id")
        call_id = str(call_id) if call_id else None
        if item_type.endswith("_output"):
            if fields.get("status") == "completed" and fields.get("output"):
                del fields["status"]
            return "output", [_result(call_id, self.written(fields))]
        if item_type.endswith("_call") or item_type == "program":
            return self._of_call(name, call_id, fields)
        return "other", [_message("user", [text_part(f"[{item_type:.80}]"), *self._body(fields)])]

    def known(self, fields: Object) -> list[Object] | None:
        if fields.get("type") in ("input_text", "output_text", "input_image", "input_file"):
            return self._parts_of(encode(fields), "content")
        return None

    def _body(self, fields: Object) -> list[Object]:
        return self.written(fields) or [self.note(str(fields.get("type")))]

    def _of_call(self, name: str, call_id: str | None, fields: Object) -> tuple[str, list[Object]]:
        outcome = {key: fields.pop(key) for key in _RESULT_KEYS if key in fields}
        arguments: object = {key: value for key, value in fields.items() if key not in LABELS}
        if name in BUILT_IN:
            arguments = fields.get(BUILT_IN[name].key)
            if isinstance(arguments, dict):
                arguments = {key: value for key, value in arguments.items() if value is not None}
        elif isinstance(fields.get("name"), str) and "arguments" in fields:
            name = flat_name(str(fields.get("server_label") or ""), fields["name"])
            arguments = fields["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        call = _call(call_id, name, arguments)
        if name in BUILT_IN or fields.get("call_id"):
            return "call", [call]
        parts = self.written(outcome)
        if not any(value for key, value in outcome.items() if key != "status"):
            parts.append(self.note(f"the result of {name}"))
        return "hosted call", [call, _result(call_id, parts)]

    def _of_tool_list(self, item: ToolList) -> tuple[str, list[Object]]:
        is_found = item.type == "tool_search_output"
        parts = [part for tool in item.tools for part in self._add_tool(tool, is_found)]
        if not is_found:
            return "settings", [_message("system", parts)] if parts or self.changes else []
        if not self.changes:
            parts.append(text_part("No tool was found."))
        return "output", [_result(item.call_id, parts)]

    def _of_update(self, item: ConfigurationUpdate) -> tuple[str, list[Object]]:
        self.effort = item.reasoning.effort if item.reasoning else None
        self.format = item.text.format if item.text else None
        tools = item.tools or ToolUpdate()
        if tools.replace is not None:
            self.changes.append(Change("remove all"))
        for reference in tools.remove or ():
            self._refer("remove", reference)
        parts = []
        for entry in [*(tools.replace or ()), *(tools.add or ())]:
            if isinstance(definition := entry.get("definition"), dict):
                parts += self._add_tool(definition, is_found=False)
            else:
                self._refer("add", entry.get("reference"))
        return "settings", [_message("system", parts)] if parts or self.changes else []

    def _refer(self, action: Literal["add", "remove"], reference: object) -> None:
        if name := referred_name(reference):
            self.changes.append(Change(action, name))
        else:
            self.ignore_tool(str(reference.get("type") if isinstance(reference, dict) else None))

    def _add_tool(self, fields: Object, is_found: bool) -> list[Object]:
        """Gives a note if the tool cannot be offered."""
        try:
            offers = offers_of(fields, self)
        except ValueError:
            self.ignore_tool(str(fields.get("name")))
            return [self.note("tool", fields.get("name"))]
        for offer in offers:
            offer = replace(offer, is_deferred=False) if is_found else offer
            self.changes.append(Change("add", offer.name, offer))
        return []

    def _content(self, content: object, key: str) -> list[Object]:
        if isinstance(content, str):
            return [text_part(content)]
        if not isinstance(content, list):
            return self.bare(content)
        return [part for each in content for part in self._parts_of(encode(each), key)]

    def _parts_of(self, part_json: bytes, key: str) -> list[Object]:
        try:
            part = _PARTS[key].read(part_json, self.unread)
        except msgspec.ValidationError:
            return self.unknown(msgspec.json.decode(part_json))
        if part.type in ("input_text", "output_text", "text") and part.text is not None:
            return [text_part(part.text)]
        if part.type == "refusal" and part.refusal is not None:
            return [text_part(part.refusal)]
        if part.type == "input_image":
            return [image_part(part.image_url) if part.image_url else self.note("image")]
        if part.type == "input_file":
            file = file_part(part.file_data, part.filename)
            return [file or self.note("file", part.filename or part.file_url)]
        return self.unknown(msgspec.json.decode(part_json))


def _message(role: str, parts: list[Object]) -> Object:
    return {"role": role, "content": content_of(parts)}


def _result(call_id: str | None, parts: list[Object]) -> Object:
    if call_id is None:
        return _message("tool", parts)
    return {"role": "tool", "tool_call_id": call_id, "content": content_of(parts)}


def _call(call_id: str | None, name: str, arguments: str) -> Object:
    call = tool_call(call_id or "", name, arguments)
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _reasoning_text(item: ReasoningInput) -> str:
    """Clients keep different ones of these three fields."""
    if item.content:
        return "".join(part.text or "" for part in item.content)
    summary = "\n\n".join(part.text or "" for part in item.summary or ())
    return unsealed(item.encrypted_content) or summary


def _merge(turn_json: bytes) -> Translated:
    """Several messages of the assistant as one."""
    parts: list[Object] = []
    reasoning = ""
    calls = []
    for message in msgspec.json.decode(turn_json):
        content = message["content"]
        parts += [text_part(content)] if content and isinstance(content, str) else content
        reasoning += message.get("reasoning", "")
        calls += message.get("tool_calls", ())
    merged: Object = {"role": "assistant", "content": content_of(parts)}
    if reasoning:
        merged["reasoning"] = reasoning
    if calls:
        merged["tool_calls"] = calls
    return Translated("turn", as_json([merged]))
