"""The parser's pieces of text, as the events of blocks."""

from tokenlane.reply.events import CONTENT, REASONING, Block, BlockEnd, BlockStart, Delta, Event
from tokenlane.reply.parser import Kind


class Blocks:
    """Neighbouring pieces of one kind become one `Delta`."""

    __slots__ = ("_call_id", "_events", "_texts", "block", "call_count", "kind")

    def __init__(self, call_count: int = 0) -> None:
        # The kind of piece that goes on with the open block. It is None while no block is open.
        self.kind: Kind | None = None
        self.block = CONTENT
        # A stream that was resumed counts calls that it has not seen.
        self.call_count = call_count
        self._call_id = ""
        self._texts: list[str] = []
        self._events: list[Event] = []

    def add(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if kind == self.kind:
            self._texts.append(text)
        elif kind == "id":
            self._call_id = text
        elif kind == "name":
            self._open("arguments", Block("call", self.call_count, self._call_id, text))
            self.call_count += 1
        elif kind == "arguments":
            # The call began before the stream was resumed, and its start was sent then.
            self.kind = kind
            self.block = Block("call", self.call_count - 1)
            self._texts.append(text)
        else:
            self._open(kind, REASONING if kind == "reasoning" else CONTENT)
            self._texts.append(text)

    def close(self) -> None:
        if self.kind:
            self._end_delta()
            self._events.append(BlockEnd(self.block))
            self.kind = None

    def take(self) -> list[Event]:
        """The events that are new since the last time."""
        if self._texts:
            self._end_delta()
        events = self._events
        self._events = []
        return events

    def _open(self, kind: Kind, block: Block) -> None:
        self.close()
        self.kind = kind
        self.block = block
        self._events.append(BlockStart(block))

    def _end_delta(self) -> None:
        if self._texts:
            self._events.append(Delta(self.block, "".join(self._texts)))
            self._texts.clear()
