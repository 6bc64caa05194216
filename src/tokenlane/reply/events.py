"""A reply as typed events, and the whole that they add up to.

A reply is a row of blocks. Each has a `BlockStart`, its `Delta`s and a `BlockEnd`, and no two
are open at once. One `Finish` comes last.
"""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

BlockKind = Literal["reasoning", "content", "call"]
# What the parser gives. A call begins with an "id" piece and a "name" piece.
PieceKind = Literal["content", "reasoning", "id", "name", "arguments"]
# These are plain dicts, as OpenAI's JSON has them.
Object = dict[str, Any]


class Block(Struct, frozen=True, gc=False):
    """A stretch of reasoning or of content, or one tool call."""

    kind: BlockKind
    # The rest is for a call: its place among the reply's calls, its id, and the tool's name.
    index: int = 0
    id: str = ""
    name: str = ""


REASONING = Block("reasoning")
CONTENT = Block("content")


class BlockStart(Struct, frozen=True, gc=False):
    block: Block


class Delta(Struct, frozen=True, gc=False):
    """More of the open block's text. A call's text is the JSON of its arguments."""

    block: Block
    text: str


class BlockEnd(Struct, frozen=True, gc=False):
    block: Block


class Finish(Struct, frozen=True, gc=False):
    # "stop", "tool_calls", "length", "abort" or "error".
    reason: str
    # The stop string or stop id that ended the reply, or the message of an error.
    stop_reason: str | int | None = None
    reasoning_tokens: int = 0


Event = BlockStart | Delta | BlockEnd | Finish


class BlockText(Struct):
    """A block with its text so far."""

    block: Block
    pieces: list[str]

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Transcript:
    """The events, folded."""

    __slots__ = ("block_texts", "finish")

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.block_texts: list[BlockText] = []
        self.finish: Finish | None = None
        self.add(events)

    def add(self, events: Iterable[Event]) -> None:
        block_texts = self.block_texts
        for event in events:
            if type(event) is Delta:
                if not block_texts:  # A resumed stream can begin inside a block.
                    block_texts.append(BlockText(event.block, []))
                block_texts[-1].pieces.append(event.text)
            elif type(event) is BlockStart:
                block_texts.append(BlockText(event.block, []))
            elif type(event) is Finish:
                self.finish = event

    def text_of(self, kind: BlockKind) -> str:
        return "".join([each.text for each in self.block_texts if each.block.kind == kind])

    @property
    def calls(self) -> list[BlockText]:
        return [each for each in self.block_texts if each.block.kind == "call"]


class Blocks:
    """Neighbouring pieces of one kind become one `Delta`."""

    __slots__ = ("_call_id", "_events", "block", "call_count", "kind", "texts")

    def __init__(self, call_count: int = 0) -> None:
        # The kind of piece that goes on with the open block. It is None while no block is open.
        self.kind: PieceKind | None = None
        self.block = CONTENT
        # A stream that was resumed counts calls that it has not seen.
        self.call_count = call_count
        self._call_id = ""
        # What the open block has had since its last `Delta`.
        self.texts: list[str] = []
        self._events: list[Event] = []

    def add(self, kind: PieceKind, text: str) -> None:
        if not text:
            return
        if kind == self.kind:
            self.texts.append(text)
        elif kind == "id":
            self._call_id = text
        elif kind == "name":
            self._open("arguments", Block("call", self.call_count, self._call_id, text))
            self.call_count += 1
        elif kind == "arguments":
            # The call began before the stream was resumed, and its start was sent then.
            self.kind = kind
            self.block = Block("call", self.call_count - 1)
            self.texts.append(text)
        else:
            self._open(kind, REASONING if kind == "reasoning" else CONTENT)
            self.texts.append(text)

    def close(self) -> None:
        if self.kind:
            self._end_delta()
            self._events.append(BlockEnd(self.block))
            self.kind = None

    def take(self) -> list[Event]:
        """The events that are new since the last time."""
        if self.texts:
            self._end_delta()
        events = self._events
        self._events = []
        return events

    def _open(self, kind: PieceKind, block: Block) -> None:
        self.close()
        self.kind = kind
        self.block = block
        self._events.append(BlockStart(block))

    def _end_delta(self) -> None:
        if self.texts:
            self._events.append(Delta(self.block, "".join(self.texts)))
            self.texts.clear()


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
    for each in transcript.block_texts:
        block = each.block
        if block.kind == "call":
            own = call_delta(block, each.text) if block.name else text_delta(block, each.text)
            delta.setdefault("tool_calls", []).extend(own["tool_calls"])
        else:
            delta[block.kind] = delta.get(block.kind, "") + each.text
    return delta


def message_of(transcript: Transcript) -> Object:
    content: str | None = transcript.text_of("content")
    reasoning = transcript.text_of("reasoning")
    calls = [_call(each.block, each.text) for each in transcript.calls]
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
