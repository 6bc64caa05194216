"""A parser's events as OpenAI deltas, and the message that they add up to."""

from typing import Any

from tokenlane.reply.parser import Kind

Delta = dict[str, Any]


class Transcript:
    """Everything that has been sent."""

    __slots__ = ("_calls", "_new", "call_count", "parts")

    def __init__(self, call_count: int = 0) -> None:
        # "arguments" are those of the latest call.
        self.parts: dict[Kind, list[str]] = {"content": [], "reasoning": [], "arguments": []}
        self._calls: list[tuple[str, str, list[str]]] = []
        self._new: list[tuple[Kind, list[str], int]] = []
        # A stream that was resumed counts calls that it has not seen.
        self.call_count = call_count

    def add(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if kind == "name":
            (call_id,) = self._new.pop()[1]
            self.parts["arguments"] = []
            self._calls.append((call_id, text, self.parts["arguments"]))
            self._new.append((kind, [call_id, text], self.call_count))
            self.call_count += 1
            return
        if kind != "id":
            self.parts[kind].append(text)
        if self._new and self._new[-1][0] == kind:
            self._new[-1][1].append(text)
        else:
            self._new.append((kind, [text], self.call_count - 1))

    def take_deltas(self) -> list[Delta]:
        """What is new since the last time. Neighbours of one kind are joined."""
        if not self._new:
            return []
        new, self._new = self._new, []
        return [_delta(*entry) for entry in new]

    def message(self) -> dict[str, Any]:
        content, reasoning = ("".join(self.parts[kind]) for kind in ("content", "reasoning"))
        return {
            "role": "assistant",
            "content": content or (None if reasoning or self._calls else ""),
            "reasoning": reasoning or None,
            "tool_calls": [_call(i, name, "".join(parts)) for i, name, parts in self._calls],
        }


def join_deltas(deltas: list[Delta]) -> Delta:
    """One delta that says the same, with one entry for each call. It uses the deltas up."""
    calls: dict[int, dict[str, Any]] = {}
    for part in (part for delta in deltas for part in delta.get("tool_calls", ())):
        if (call := calls.setdefault(part["index"], part)) is not part:
            call["function"]["arguments"] += part["function"]["arguments"]
    texts = {
        kind: "".join([delta.get(kind, "") for delta in deltas]) or None
        for kind in ("content", "reasoning")
    }
    return {**texts, "tool_calls": list(calls.values())}


def arguments_delta(index: int, text: str) -> Delta:
    return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}


def _delta(kind: Kind, parts: list[str], index: int) -> Delta:
    if kind == "name":
        return {"tool_calls": [{"index": index, **_call(parts[0], parts[1], "")}]}
    text = "".join(parts)
    return arguments_delta(index, text) if kind == "arguments" else {kind: text}


def _call(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
