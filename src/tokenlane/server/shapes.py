"""OpenAI's responses, with vLLM's additions."""

from collections.abc import Sequence
from itertools import accumulate

from msgspec import UNSET, Struct, UnsetType

from tokenlane.server.wire import ChatRequest, Object

# For each sampled id, (bytes, logprob) of itself and then of the best.
Scored = Sequence[Sequence[tuple[bytes, float]]]


class Choice(Struct, kw_only=True):
    index: int
    message: Object | UnsetType = UNSET
    delta: Object | UnsetType = UNSET
    text: str | UnsetType = UNSET
    logprobs: Object | None
    finish_reason: str | None
    stop_reason: str | int | None
    token_ids: list[int] | None
    prompt_token_ids: list[int] | UnsetType = UNSET


class Completion(Struct, kw_only=True):
    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: Object | None
    kv_transfer_params: Object | UnsetType | None = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    dropped_messages: tuple[int, ...] | UnsetType = UNSET


def message_of(deltas: list[Object], request: ChatRequest | None, is_chunk: bool) -> Object:
    """A message or a delta, without its role."""
    message = join_deltas(deltas)
    calls = message.pop("tool_calls")
    if request and request.parallel_tool_calls is False:
        calls = [call for call in calls if call["index"] == 0]
    if not is_chunk:
        calls = [{key: value for key, value in call.items() if key != "index"} for call in calls]
        if not (calls or message["content"] or message["reasoning"]):
            message["content"] = ""
    if request and not request.include_reasoning:
        message["reasoning"] = None
    return message | {"tool_calls": calls} if calls else message


def chat_logprobs(scored: Scored) -> Object:
    def entry(data: bytes, logprob: float) -> Object:
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    content = [
        entry(*own) | {"top_logprobs": [entry(*score) for score in best]} for own, *best in scored
    ]
    return {"content": content}


def text_logprobs(scored: Scored, offset: int) -> tuple[Object, int]:
    """The logprobs, and the offset at which the next token begins."""
    tokens = [scores[0][0] for scores in scored]
    *offsets, offset = accumulate(map(_chars_begun, tokens), initial=offset)
    logprobs = {
        "text_offset": offsets,
        "token_logprobs": [scores[0][1] for scores in scored],
        "tokens": list(map(_name, tokens)),
        "top_logprobs": [{_name(data): p for data, p in scores[1:]} for scores in scored],
    }
    return logprobs, offset


def usage_of(prompt_tokens: int, completion_tokens: int) -> Object:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens": completion_tokens,
        "completion_tokens_details": None,
    }


def _chars_begun(data: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in data)


def _name(data: bytes) -> str:
    """Part of a character is written as OpenAI writes it, so that two such keys differ."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def join_deltas(deltas: list[Object]) -> Object:
    """One delta that says the same, with one entry for each call. It uses the deltas up."""
    calls: dict[int, Object] = {}
    for part in (part for delta in deltas for part in delta.get("tool_calls", ())):
        if (call := calls.setdefault(part["index"], part)) is not part:
            call["function"]["arguments"] += part["function"]["arguments"]
    texts = {
        kind: "".join([delta.get(kind, "") for delta in deltas]) or None
        for kind in ("content", "reasoning")
    }
    return {**texts, "tool_calls": list(calls.values())}
