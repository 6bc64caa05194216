"""A reply as typed events, and the whole that they add up to.

A reply is a row of blocks. Each has a `BlockStart`, its `Delta`s and a `BlockEnd`, and no two
are open at once. One `Finish` comes last.
"""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

BlockKind = Literal["reasoning", "content", "call"]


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


class Part(Struct):
    """A block with its text so far."""

    block: Block
    pieces: list[str]

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Transcript:
    """The events, folded."""

    __slots__ = ("finish", "parts")

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.parts: list[Part] = []
        self.finish: Finish | None = None
        self.add(events)

    def add(self, events: Iterable[Event]) -> None:
        parts = self.parts
        for event in events:
            if type(event) is Delta:
                if not parts:  # A resumed stream can begin inside a block.
                    parts.append(Part(event.block, []))
                parts[-1].pieces.append(event.text)
            elif type(event) is BlockStart:
                parts.append(Part(event.block, []))
            elif type(event) is Finish:
                self.finish = event

    def text_of(self, kind: BlockKind) -> str:
        return "".join([part.text for part in self.parts if part.block.kind == kind])

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.block.kind == "call"]
