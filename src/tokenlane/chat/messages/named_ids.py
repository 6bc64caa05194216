"""Call ids that hold the tool's name, for a template that writes the name nowhere else.

Kimi's do, as `functions.NAME:N`. A history from another model, or from a client that makes up its
own ids, would not tell the model which tools it called.
"""

import re

from tokenlane.chat.templates.probe import Message


class NamedIds:
    def __init__(self, form: str) -> None:
        """`form` is a reply format's `call_id`, with both `{name}` and `{id}`."""
        self._form = form
        pattern = re.escape(form).replace(r"\{name\}", "(?P<name>.+)")
        self._pattern = re.compile(pattern.replace(r"\{id\}", "(?P<number>[0-9]+)"), re.DOTALL)

    def name_in(self, call_id: object) -> str | None:
        found = self._pattern.fullmatch(str(call_id))
        return found["name"] if found else None

    def given_to(self, messages: list[Message]) -> list[Message]:
        """The messages with such ids. One that needs no change is not copied.

        An id that has the form keeps its number. Any other gets the count of the calls before it,
        as the model numbers them, so a later turn changes no earlier id.
        """
        named: list[Message] = []
        count = 0
        # The old id and the new one of each call that has no result yet.
        waiting: list[tuple[object, str]] = []
        for message in messages:
            if calls := message.get("tool_calls"):
                ids = [self._id_of(call, number) for number, call in enumerate(calls, count)]
                count += len(calls)
                old_ids = [call.get("id") for call in calls]
                if not (named and named[-1].get("tool_calls")):
                    waiting = []
                waiting += zip(old_ids, ids, strict=True)
                if ids != old_ids:
                    calls = [call | {"id": new} for call, new in zip(calls, ids, strict=True)]
                    message = message | {"tool_calls": calls}
            elif message["role"] == "tool":
                message = _answering(message, waiting)
            named.append(message)
        return named

    def _id_of(self, call: Message, number: int) -> str:
        found = self._pattern.fullmatch(call.get("id") or "")
        numbered = self._form.replace("{id}", found["number"] if found else str(number))
        return numbered.replace("{name}", call["function"]["name"])


def _answering(result: Message, waiting: list[tuple[object, str]]) -> Message:
    """The result with its call's new id. With no id, it answers the first call that waits."""
    given = result.get("tool_call_id")
    for index, (old, new) in enumerate(waiting):
        if given is None or given == old:
            del waiting[index]
            return result if new == given else result | {"tool_call_id": new}
    return result
