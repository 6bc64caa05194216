"""What a template writes for an assistant's turn, without the header and the end of that turn."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenlane.chat.learning.markup import MARKER, before_reasoning, last_marker_at, shared_start
from tokenlane.chat.templates.probe import (
    REASONING_FIELDS,
    REPLY,
    SIMPLE_TOOL,
    SYSTEM,
    USER,
    Message,
    Traits,
)
from tokenlane.chat.templates.template import Template
from tokenlane.errors import InvalidInput

# Words that no template writes by itself. The keys sort in this order, as some templates have them.
NAME, OTHER_NAME = "qfirst", "qsecond"
KEY, OTHER_KEY = "qkey", "rkey"
VALUE, OTHER_VALUE = "Qvalue", "Rvalue"
THOUGHT = "Qthought"
RESULT = "Qresult"
# So many calls are numbered with two digits, whether from 0 or from 1.
_MOST_CALLS = 12
IDS = ("abcDEF123", "uvwXYZ789", *(f"klmNOP{number:03}" for number in range(2, _MOST_CALLS)))
# Text that a template may escape or wrap.
AWKWARD = "a <b> & \u00e9\nQvalue"
# A value of each type but text.
TYPED = {"s_integer": 7193, "t_boolean": True, "u_array": [VALUE], "v_object": {KEY: VALUE}}
_TOOLS = [
    SIMPLE_TOOL | {"function": SIMPLE_TOOL["function"] | {"name": name}}
    for name in (NAME, OTHER_NAME)
]


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]


class Turn(NamedTuple):
    content: str = ""
    calls: tuple[Call, ...] = ()
    reasoning: str = ""


PLAIN = Turn(REPLY)
REASONED = Turn(REPLY, reasoning=THOUGHT)
ONE_CALL = Turn(calls=(Call(NAME, {KEY: VALUE}),))
TWO_CALLS = Turn(calls=(*ONE_CALL.calls, Call(OTHER_NAME, {KEY: OTHER_VALUE})))
# What differs between the first two calls may be a number, which only further calls show.
THREE_CALLS = Turn(calls=(*TWO_CALLS.calls, *ONE_CALL.calls))
MANY_CALLS = Turn(calls=TWO_CALLS.calls * (_MOST_CALLS // 2))
TEXT_AND_CALL = ONE_CALL._replace(content=REPLY)
REASONED_CALL = ONE_CALL._replace(reasoning=THOUGHT)
_UP_TO_LAST_WORD = re.compile(rf".*(?:{REPLY}|{THOUGHT}|{NAME}|{OTHER_NAME}|[QR]value)", re.DOTALL)


def calling(arguments: Mapping[str, Any]) -> Turn:
    return Turn(calls=(Call(NAME, arguments),))


class Samples:
    def __init__(self, template: Template, variables: Mapping[str, Any], traits: Traits) -> None:
        self._template = template
        self._variables = {"bos_token": "", "eos_token": "", **variables}
        self._traits = traits
        self._turns: dict[str, str] = {}
        prompt = self._after_user([], for_reply=True)
        if prompt.split() == self._after_user([]).split():
            # With no generation prompt, the header is what all kinds of turn begin with.
            wholes = filter(None, map(self._whole, (REASONED, ONE_CALL)))
            prompt = shared_start(self._whole(PLAIN).partition(REPLY)[0], *wholes)
        prompt = self._without_instructions(prompt)
        self.header = before_reasoning(prompt)
        # What a prompt has after the header, which opens reasoning or closes it.
        self.opening = prompt[len(self.header) :]
        self.turn_start = self._find_turn_start()
        self._endings = self._find_endings()

    def written(self, turn: Turn, call_id: str = "{id}") -> str:
        """Empty if the template fails. `call_id` is the form of the calls' ids."""
        text = self._without_header(self._whole(turn, call_id))
        if text.lstrip().startswith(THOUGHT):
            text = self.opening + text.lstrip()
        words = _UP_TO_LAST_WORD.match(text)
        ends = (text.find(ending, words.end() if words else 0) for ending in self._endings)
        return text[: min((end for end in ends if end >= 0), default=None)]

    def ends_as_usual(self, turn: Turn) -> bool:
        """Whether the turn ends in a marker that ends a plain one."""
        after_call = self._whole(turn).rpartition(VALUE)[2]
        return any(ending in after_call for ending in self._endings)

    def is_one_reply(self, turn: Turn) -> bool:
        """Whether all its calls are written. Some templates end the turn after the second one."""
        text = self.written(turn)
        if text.count(VALUE) + text.count(OTHER_VALUE) < len(turn.calls):
            return False
        usual = self.written(TWO_CALLS)
        return not any(ending in text and ending not in usual for ending in self._endings)

    def after_result(self) -> str:
        """What stands between a call's result and the next reply."""
        messages = self._messages(ONE_CALL, "{id}", "")
        return before_reasoning(self._after_user(messages, for_reply=True).partition(RESULT)[2])

    def _without_instructions(self, prompt: str) -> str:
        """A generation prompt may begin with a turn of its own, which no history has."""
        in_history = before_reasoning(self._whole(PLAIN).partition(REPLY)[0])
        start = in_history[last_marker_at(in_history) :]
        before, found, opening = prompt.rpartition(start) if start.strip() else ("", "", "")
        return in_history + opening if found and len(before + found) > len(in_history) else prompt

    def _find_turn_start(self) -> str:
        """The header from its last marker on, or from the one before if a reply has that too."""
        at = last_marker_at(self.header)
        after_header = self._whole(PLAIN).removeprefix(self.header).partition(REPLY)[0]
        if self._whole(PLAIN).startswith(self.header) and self.header[at:].strip() in after_header:
            at = last_marker_at(self.header[:at])
        return self.header[at:].lstrip()

    def _without_header(self, whole: str) -> str:
        """Templates may end the user's turn in another way once a reply follows it."""
        marker = MARKER.match(self.turn_start)
        if marker and marker[0] in whole and self.header.count(marker[0]) == 1:
            whole = whole[whole.index(marker[0]) :]
            header = self.turn_start
        else:
            header = self.header
        rest = whole.removeprefix(shared_start(whole, header))
        return rest.removeprefix(header[len(header.rstrip()) :])

    def _find_endings(self) -> list[str]:
        """The markers after a plain reply that neither frame it nor occur inside a turn."""
        after_reply = self._whole(PLAIN).partition(REPLY)[2]
        markers = MARKER.findall(after_reply)
        if not markers:
            return after_reply.split()[:1]
        after_call = self._whole(ONE_CALL).partition(VALUE)[2]
        inside = ""
        for turn in (REASONED, TWO_CALLS, TEXT_AND_CALL):
            words = _UP_TO_LAST_WORD.match(self._without_header(self._whole(turn)))
            inside += words[0] if words else ""
        shared = [marker for marker in markers if marker in after_call]
        unshared = markers[:1] if after_call == "" else markers[-1:]
        return [marker for marker in shared if marker not in inside] or shared[-1:] or unshared

    def _whole(self, turn: Turn, call_id: str = "{id}") -> str:
        """All that follows the user's words."""
        key = repr((turn, call_id))
        if key not in self._turns:
            self._turns[key] = self._render_turn(turn, call_id)
        return self._turns[key]

    def _render_turn(self, turn: Turn, call_id: str) -> str:
        text = ""
        # Some templates write calls only beside a null content, and some only before results.
        for empty in ("", None):
            messages = self._messages(turn, call_id, empty)
            for count in dict.fromkeys((1, len(messages))):
                text = self._after_user(messages[:count]).partition(RESULT)[0]
                if text and all(self._shows(call, text) for call in turn.calls[:1]):
                    return text
        return text

    def _shows(self, call: Call, text: str) -> bool:
        return next(iter(call.arguments), call.name) in text

    def _messages(self, turn: Turn, call_id: str, empty: str | None) -> list[Message]:
        """The assistant's message, and the results of its calls."""
        message = self._says("assistant", turn.content or empty)
        if turn.reasoning:
            message |= dict.fromkeys(REASONING_FIELDS, turn.reasoning)
        results = []
        for index, (name, arguments) in enumerate(turn.calls):
            own_id = IDS[index]
            if self._traits.long_call_ids:
                own_id = call_id.replace("{id}", own_id).replace("{name}", name)
            given = arguments if self._traits.object_arguments else _json(arguments)
            function = {"name": name, "arguments": given}
            call = {"id": own_id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
            results.append(self._says("tool", RESULT) | {"tool_call_id": own_id, "name": name})
        return [message, *results]

    def _says(self, role: str, text: str | None) -> Message:
        if self._traits.string_content or text is None:
            return {"role": role, "content": text}
        return {"role": role, "content": [{"type": "text", "text": text}]}

    def _after_user(self, messages: list[Message], for_reply: bool = False) -> str:
        traits = self._traits
        opening = [self._says("system", SYSTEM)] if traits.tools_need_system else []
        given = {
            "messages": [*opening, self._says("user", USER), *messages],
            "tools": _TOOLS if traits.tools else [] if traits.needs_tool_list else None,
            "add_generation_prompt": for_reply,
        }
        try:
            return self._template.render(self._variables | given).rpartition(USER)[2]
        except InvalidInput:
            return ""


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
