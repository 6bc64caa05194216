"""What a template writes between a sampled reply and the next one.

The conversation is rendered twice: as it was, and with a stand-in for the reply followed by the
new messages. If the second text goes on from the first, what follows the stand-in is the bridge.
"""

import json
import re
import secrets
from itertools import takewhile

from msgspec.structs import replace

from tokenlane.chat.dialect import Dialect
from tokenlane.chat.guard import Guard
from tokenlane.chat.messages import REASONING_FIELDS, normalise
from tokenlane.chat.probe import Message
from tokenlane.chat.request import Request
from tokenlane.chat.tools import tool_name
from tokenlane.errors import InvalidInput
from tokenlane.tokenizer.literals import any_of


class Bridge:
    """`said` is the reply's text, without `end`, the token that ended it (if one did)."""

    def __init__(self, dialect: Dialect, earlier: Request, said: str, end: str) -> None:
        self._dialect, self._earlier, self._said, self._end = dialect, earlier, said, end
        self._words, self._thoughts = (f"q{secrets.randbits(90)}q" for _ in range(2))
        reply_format = dialect.reply_format
        markers = reply_format and reply_format.reasoning_markers
        opener, self._closer = markers or ("<think>", "</think>")
        reasoning, closed, _ = said.partition(self._closer)
        self._reasoned = bool(closed and reasoning.replace(opener, "").strip())

    def request(self, new_messages: list[Message]) -> Request:
        """The whole conversation, with the stand-in."""
        earlier = self._earlier
        results = list(takewhile(_is_result, new_messages))
        reply: Message = {"role": "assistant", "content": None if results else self._words}
        if results:
            reply["tool_calls"] = self._calls(results)
        if self._reasoned:
            reply |= dict.fromkeys(REASONING_FIELDS, self._thoughts)
        history = earlier.messages
        if earlier.continue_final_message:
            *history, begun = history
            if type(begun["content"]) is str:
                reply["content"] = begun["content"] + (reply["content"] or "")
        return replace(
            earlier,
            messages=[*history, *normalise([reply, *new_messages], self._dialect.traits)],
            add_generation_prompt=True,
            continue_final_message=False,
        )

    def write(self, request: Request, guard: Guard, keep_history: bool) -> tuple[str, bool]:
        """The bridge's marked text, and whether it opens with the token that ended the reply."""
        after = self._dialect.write(request, guard)
        head, found, bridge = after.rpartition(self._words)
        if not found:
            raise InvalidInput(
                "This chat template does not write the reply out, so nothing can follow it. "
                "Render the whole conversation instead.",
                param="new_messages",
            )
        ends = re.compile(any_of(end_tokens(self._dialect)))
        if request.messages[len(self._earlier.messages) - self._is_prefill].get("tool_calls"):
            if not (end := ends.search(bridge)):
                raise _rewrites("ends a tool call with no end-of-turn token")
            bridge = bridge[end.start() :]
        written_end = ends.match(bridge.lstrip())
        if not keep_history:
            self._check_history(head, guard, written_end[0] if written_end else "")
        if self._end and written_end and written_end[0] == self._end:
            return bridge.lstrip(), True
        return bridge, False

    @property
    def _is_prefill(self) -> bool:
        return self._earlier.continue_final_message

    def _check_history(self, head: str, guard: Guard, written_end: str) -> None:
        before = self._dialect.write(self._earlier, guard)
        if not head.startswith(before):
            raise _rewrites("changes earlier turns once more follow")
        turn = head[len(before) :]
        if (
            self._closer in self._said
            and (self._thoughts if self._reasoned else self._closer) not in turn
        ):
            raise _rewrites("removes the reply's reasoning")
        if self._end and written_end and written_end != self._end:
            raise _rewrites(f"ends the reply with {written_end}, not with {self._end}")

    def _calls(self, results: list[Message]) -> list[Message]:
        """Some templates repeat a call's name in its result, so the real names are found."""
        offered = any_of(map(tool_name, self._earlier.tools or ()))
        names = re.findall(rf"(?<!\w)(?:{offered})(?!\w)", self._said.rpartition(self._closer)[2])
        arguments = json.dumps({"key": self._words})
        return [
            {
                "id": result.get("tool_call_id"),
                "function": {"name": result.get("name") or name, "arguments": arguments},
            }
            for result, name in zip(results, [*names, *["tool"] * len(results)], strict=False)
        ]


def end_tokens(dialect: Dialect) -> set[str]:
    """Every token that can close an assistant's turn."""
    core, reply_format = dialect.core, dialect.reply_format
    ends = {*map(core.spelling, core.end_ids), *(reply_format.ends if reply_format else ())}
    return (ends | dialect.markers.closing) & core.added_ids.keys()


def _is_result(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") == "tool"


def _rewrites(how: str) -> InvalidInput:
    return InvalidInput(
        f"This chat template rewrites history: it {how}. So the next prompt is not a continuation "
        "of this one. Render the whole conversation, or pass keep_history=True to keep the "
        "sampled ids all the same.",
        param="prompt",
    )
