"""A reply's blocks as output items. Each gives the events that open it, add to it and close it."""

from abc import ABC, abstractmethod

from tokenlane.api.fields import Object
from tokenlane.api.json_parts import LongList
from tokenlane.api.responses.built_in import BUILT_IN
from tokenlane.api.toolbox import Offer
from tokenlane.api.translation import sealed
from tokenlane.reply.events import Block
from tokenlane.tools import free_text_of

# An event's type without "response.", and its own fields.
StreamEvent = tuple[str, Object]


class Item(ABC):
    id_prefix: str
    # Whether it is announced only once it is whole.
    is_held = False

    def __init__(self, response_id: str, index: int) -> None:
        self.id = f"{self.id_prefix}_{response_id}_{index}"
        self.status = "in_progress"
        self.pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @abstractmethod
    def as_json(self) -> Object: ...

    def opening(self) -> list[StreamEvent]:
        return []

    @abstractmethod
    def delta(self, text: str) -> StreamEvent | None: ...

    @abstractmethod
    def closing(self) -> list[StreamEvent]: ...


class MessageItem(Item):
    id_prefix = "msg"

    def __init__(self, response_id: str, index: int) -> None:
        super().__init__(response_id, index)
        self.logprobs = LongList()

    def as_json(self) -> Object:
        content = [self._part()] if self.pieces else []
        fields = {"role": "assistant", "content": content}
        return {"id": self.id, "type": "message", "status": self.status, **fields}

    def opening(self) -> list[StreamEvent]:
        empty = self._part() | {"logprobs": ()}
        return [("content_part.added", {"content_index": 0, "part": empty})]

    def delta(self, text: str) -> StreamEvent:
        return "output_text.delta", {"content_index": 0, "delta": text, "logprobs": ()}

    def closing(self) -> list[StreamEvent]:
        done = {"content_index": 0, "text": self.text, "logprobs": self.logprobs}
        return [
            ("output_text.done", done),
            ("content_part.done", {"content_index": 0, "part": self._part()}),
        ]

    def _part(self) -> Object:
        fields = {"annotations": (), "logprobs": self.logprobs}
        return {"type": "output_text", "text": self.text, **fields}


class ReasoningItem(Item):
    id_prefix = "rs"

    def __init__(self, response_id: str, index: int, *, is_sealed: bool) -> None:
        super().__init__(response_id, index)
        self._is_sealed = is_sealed

    def as_json(self) -> Object:
        content = [self._part()] if self.pieces else []
        json: Object = {"id": self.id, "type": "reasoning", "summary": (), "content": content}
        if self.status == "incomplete":
            json["status"] = self.status
        if self._is_sealed and self.pieces:
            json["encrypted_content"] = sealed(self.text)
        return json

    def opening(self) -> list[StreamEvent]:
        return [("content_part.added", {"content_index": 0, "part": self._part()})]

    def delta(self, text: str) -> StreamEvent:
        return "reasoning_text.delta", {"content_index": 0, "delta": text}

    def closing(self) -> list[StreamEvent]:
        return [
            ("reasoning_text.done", {"content_index": 0, "text": self.text}),
            ("content_part.done", {"content_index": 0, "part": self._part()}),
        ]

    def _part(self) -> Object:
        return {"type": "reasoning_text", "text": self.text}


class FunctionCallItem(Item):
    id_prefix = "fc"

    def __init__(self, response_id: str, index: int, block: Block, offer: Offer | None) -> None:
        super().__init__(response_id, index)
        self._names = {"call_id": block.id, "name": block.name}
        if offer and offer.namespace:
            self._names |= {"name": offer.own_name, "namespace": offer.namespace}

    def as_json(self) -> Object:
        fields = {**self._names, "arguments": self.text}
        return {"id": self.id, "type": "function_call", "status": self.status, **fields}

    def delta(self, text: str) -> StreamEvent | None:
        return "function_call_arguments.delta", {"delta": text}

    def closing(self) -> list[StreamEvent]:
        done = {"name": self._names["name"], "arguments": self.text}
        return [("function_call_arguments.done", done)]


class CustomCallItem(FunctionCallItem):
    """The model writes its text inside JSON, so that is sent in one piece at the end."""

    id_prefix = "ctc"

    def as_json(self) -> Object:
        fields = {**self._names, "input": self._input()}
        return {"id": self.id, "type": "custom_tool_call", "status": self.status, **fields}

    def delta(self, text: str) -> None:
        return None

    def closing(self) -> list[StreamEvent]:
        return [
            ("custom_tool_call_input.delta", {"delta": self._input()}),
            ("custom_tool_call_input.done", {"input": self._input()}),
        ]

    def _input(self) -> str:
        return free_text_of(self.text)


class BuiltInCallItem(FunctionCallItem):
    """Arguments that do not fit the tool's own item stay a function's call, where they show."""

    is_held = True

    def __init__(self, response_id: str, index: int, block: Block, offer: Offer) -> None:
        self._kind = offer.kind
        self.id_prefix = BUILT_IN[offer.kind].id_prefix
        super().__init__(response_id, index, block, offer)

    def as_json(self) -> Object:
        fields = BUILT_IN[self._kind].item_fields(self.text)
        if fields is None or self.status == "incomplete":
            return super().as_json()
        names = {"id": self.id, "type": f"{self._kind}_call", "call_id": self._names["call_id"]}
        return {**names, "status": self.status, **fields}

    def delta(self, text: str) -> None:
        return None

    def closing(self) -> list[StreamEvent]:
        return []
