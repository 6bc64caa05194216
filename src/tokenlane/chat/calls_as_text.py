"""Tool calls as the model wrote them, for a template that lists tools but writes only text."""

import json

from tokenlane.chat.templates.probe import Message
from tokenlane.formats import ReplyFormat
from tokenlane.formats.patterns import AT_START, SLOT, split


def can_write_calls(reply_format: ReplyFormat) -> bool:
    if not reply_format.calls:
        return False
    return split(reply_format.calls[0]).body in ("call", "arguments", "keywords")


def with_calls_as_text(message: Message, reply_format: ReplyFormat) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [_call_text(call, reply_format) for call in message["tool_calls"]]
    text = reply_format.separator.join(calls)
    if reply_format.call_lists:
        head, _, tail = split(reply_format.call_lists[0].removeprefix(AT_START))
        # In a format's notation a space is optional, and models write none here.
        text = head.replace(" ", "") + text + tail.replace(" ", "")
    written = {key: value for key, value in message.items() if key != "tool_calls"}
    return written | {"content": message["content"] + text}


def _call_text(call: Message, reply_format: ReplyFormat) -> str:
    name = call["function"]["name"]
    arguments = call["function"]["arguments"]
    head, slot, tail = split(reply_format.calls[0].removeprefix(AT_START))
    if slot == "keywords":
        keywords = [f"{key}={_python_literal(value)}" for key, value in arguments.items()]
        body = f"({', '.join(keywords)})"
    elif slot == "call":
        whole = {reply_format.name_keys[0]: name, reply_format.argument_keys[0]: arguments}
        body = json.dumps(whole, ensure_ascii=False)
    else:
        body = json.dumps(arguments, ensure_ascii=False)
    slots = {"name": name, "id": call.get("id") or "0"}
    return SLOT.sub(lambda found: slots.get(found[1], ""), head) + body + tail


def _python_literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
