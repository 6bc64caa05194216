"""Events as OpenAI's deltas, and a transcript as its message."""

from typing import Any

from tokenlane.reply.events import Block, Transcript

# These are plain dicts, as OpenAI's JSON has them.
Object = dict[str, Any]


def text_delta(block: Block, text: str) -> Object:
    if block.kind == "call":
        return {"tool_calls": [{"index": block.index, "function": {"arguments": text}}]}
    return {block.kind: text}


def call_delta(block: Block, arguments: str = "") -> Object:
    """The first delta of a call."""
    return {"tool_calls": [{"index": block.index, **_call(block, arguments)}]}


def joined_delta(transcript: Transcript) -> Object:
    """One delta for a few events, with one entry for each call. Empty fields are left out."""
    delta: Object = {}
    for part in transcript.parts:
        block = part.block
        if block.kind == "call":
            own = call_delta(block, part.text) if block.name else text_delta(block, part.text)
            delta.setdefault("tool_calls", []).extend(own["tool_calls"])
        else:
            delta[block.kind] = delta.get(block.kind, "") + part.text
    return delta


def message_of(transcript: Transcript) -> Object:
    content: str | None = transcript.text_of("content")
    reasoning = transcript.text_of("reasoning")
    calls = [_call(part.block, part.text) for part in transcript.calls]
    if not content and (reasoning or calls):
        content = None
    return {
        "role": "assistant",
        "content": content,
        "reasoning": reasoning or None,
        "tool_calls": calls,
    }


def _call(block: Block, arguments: str) -> Object:
    function = {"name": block.name, "arguments": arguments}
    return {"id": block.id, "type": "function", "function": function}
