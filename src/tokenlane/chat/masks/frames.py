"""What a template writes around an assistant's turn, learnt from tiny conversations."""

import json
import re
from typing import NamedTuple

from tokenlane.chat.chat_format import ChatFormat
from tokenlane.chat.messages.conversation import Conversation
from tokenlane.chat.messages.normalise import normalise, tools_for_template
from tokenlane.chat.templates.probe import SIMPLE_TOOL, Message
from tokenlane.errors import InvalidInput
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.reply.formats.patterns import split, words
from tokenlane.tokenizer.literals import any_of

# Frames are compared by whole words: a marker, a run of letters, or any other character.
_WORD = r"<[^<>\s]*>|\[/?[A-Z_]+\]|\w+|."
_LONGEST_HEADER_WORDS = 12
# The texts of the tiny conversations are digits, which no change of case hides.
_SYSTEM = "70717273"
_USER = "71727374"
_REPLY = "72737475"
_RESULT = "73747576"
_NEXT = "74757677"


class Setting(NamedTuple):
    """What a template's frames may depend on."""

    variables_json: str
    has_tools: bool
    # The strings, such as "/no_think", that the template would find in the system message, and
    # in the last user's message.
    system_switches: str
    user_switches: str


class Opening(NamedTuple):
    """What a generation prompt has after the text of its last message."""

    words: list[str]
    # The part of it before any reasoning marker, and each shorter ending of that part.
    headers: list[str]
    # The words after the header.
    rest: list[str]


class Frames:
    def __init__(self, chat_format: ChatFormat, setting: Setting) -> None:
        self._chat_format = chat_format
        self._setting = setting
        core = chat_format.core
        self._form = form = chat_format.reply_format or ReplyFormat("plain")
        user = {"role": "user", "content": f"{setting.user_switches}{_USER}"}
        reply = {"role": "assistant", "content": _REPLY}
        call = {"id": "abcDEF123", "function": {"name": _REPLY, "arguments": "{}"}}
        result = {"role": "tool", "content": _RESULT, "tool_call_id": call["id"]}

        self.after_user = self._opening(self._write([user]).partition(_USER)[2])
        exchange = self._write([user, {"role": "assistant", "tool_calls": [call]}, result])
        after_call, _, after_result = exchange.partition(_REPLY)[2].partition(_RESULT)
        self.after_result = self._opening(after_result)

        dialogue = self._write([user, reply, {"role": "user", "content": _NEXT}])
        before_reply, _, after_reply = dialogue.partition(_USER)[2].partition(_REPLY)
        after_reply = after_reply.partition(_NEXT)[0]
        stops = {core.added[i].content for i in core.end_ids if i in core.added} | {*form.ends}
        known = re.search(any_of(stops), after_reply)
        # What closes a turn of text in the history. It is empty if only whitespace does.
        self.closer = known[0] if known else self._closer(before_reply, after_reply)
        # gpt-oss's closer also ends reasoning, so it ends a turn only where nothing else does.
        if not any(self.closer in pattern for pattern in (*form.reasoning, *form.calls)):
            stops.add(self.closer)
        self.stops = re.compile(any_of(stops - {""}))
        self.ends = re.compile(any_of({*stops, self.closer} - {""}))

        # The ids that a model would end a turn of text, and one of calls, with.
        own_end = core.named_id("eos_token")
        if own_end is None:
            own_end = min(core.end_ids, default=None)
        self.text_stop_id = core.added_ids.get(self.closer, own_end)
        stop = self.stops.search(after_call)
        self.call_stop_id = core.added_ids.get(stop[0] if stop else "", self.text_stop_id)

        # What a turn may begin with, and what its calls may end in.
        self.openers = re.compile(any_of(filter(_is_telling, form.markers)))
        tails = (split(pattern).tail for pattern in (*form.calls, *form.call_lists))
        self.call_closers = {"}", ")", *(word for tail in tails for word in words(tail))}

    def _write(self, messages: list[Message]) -> str:
        """The generation prompt. It is empty if the template cannot write these messages."""
        setting = self._setting
        traits = self._chat_format.traits
        if setting.system_switches:
            system = {"role": "system", "content": f"{setting.system_switches}{_SYSTEM}"}
            messages = [system, *messages]
        try:
            conversation = Conversation(
                messages=normalise([dict(message) for message in messages], traits),
                tools=tools_for_template([SIMPLE_TOOL] if setting.has_tools else None, traits),
                variables=json.loads(setting.variables_json),
                add_generation_prompt=True,
                continue_final_message=False,
                chat_template=None,
                trusted=True,
                salt=None,
            )
            return self._chat_format.write(conversation, self._chat_format.guard())
        except InvalidInput:
            return ""

    def _opening(self, text: str) -> Opening:
        opener, closer = self._form.reasoning_markers or ("<think>", "</think>")
        word = re.compile(f"{re.escape(opener)}|{_WORD}", re.DOTALL)
        marker = next((marker for marker in (opener, closer) if marker in text), None)
        header = (text.rpartition(marker)[0] if marker else text).rstrip()
        parts = word.findall(header)[-_LONGEST_HEADER_WORDS:]
        headers = ["".join(parts[at:]) for at in range(len(parts))]
        return Opening(word.findall(text), headers, word.findall(text[len(header) :]))

    def _closer(self, after_user: str, after_reply: str) -> str:
        """A marker that only closes content does not count, unless it ends a user's turn too."""
        users_closer = self._first_marker(after_user)
        for ignored in self._form.ignore:
            if ignored != users_closer:
                after_reply = after_reply.removeprefix(ignored)
        return self._first_marker(after_reply)

    def _first_marker(self, frame: str) -> str:
        """The added token, or else the word in brackets, that a frame begins with."""
        text = frame.lstrip()
        tokens = [token for token in self._chat_format.core.added_ids if text.startswith(token)]
        found = re.match(r"<[^<>\s]+>|\[/?[A-Z_]+\]|[<\[]\S+", text)
        return max(filter(_is_telling, tokens), key=len, default=found[0] if found else "")


def _is_telling(marker: str) -> bool:
    """Whether it is more than a plain word, or plain punctuation."""
    return not marker.isalnum() and any(map(str.isalpha, marker))
