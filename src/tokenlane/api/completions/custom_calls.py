"""Calls of custom tools in a chat completion. The model writes them as calls of functions."""

from collections.abc import Container

from tokenlane.api.fields import Object
from tokenlane.reply.events import BlockEnd, BlockStart, Delta, Event
from tokenlane.tools import free_text_of


class WholeCustomCalls:
    """Holds the events of such a call until it ends, since its input stands inside JSON."""

    def __init__(self, names: Container[str]) -> None:
        self._names = names
        self._held: list[Event] = []

    def pass_on(self, events: list[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            is_start = type(event) is BlockStart and event.block.name in self._names
            if is_start or (self._held and type(event) is Delta):
                self._held.append(event)
                continue
            if type(event) is BlockEnd:
                passed += self._held
            self._held = []
            passed.append(event)
        return passed


def reshape_custom_calls(message: Object, names: Container[str]) -> None:
    """In a message or a delta, in place."""
    for call in message.get("tool_calls", ()):
        if call["function"].get("name") in names:
            function = call.pop("function")
            call["type"] = "custom"
            call["custom"] = {
                "name": function["name"],
                "input": free_text_of(function["arguments"]),
            }
