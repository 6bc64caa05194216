"""The small conversations that `doctor` gives a template, and what it writes for them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tokenlane.chat.renderer import Renderer, chat_format_of
from tokenlane.chat.templates.probe import SIMPLE_TOOL, Message
from tokenlane.errors import InvalidInput
from tokenlane.prompt import Prompt

# Words that no template writes by itself.
SYSTEM = "Qsystem"
QUESTION = "Qquestion"
REPLY = "Qreply"
NEXT = "Qnext"
THOUGHT = "Qthought"
VALUE = "Qvalue"
RESULT = "Qresult"
TOOL = SIMPLE_TOOL["function"]["name"]
# The variables by which templates turn reasoning on and off.
_SWITCHES = ("enable_thinking", "thinking")


def system(text: str = SYSTEM) -> Message:
    return {"role": "system", "content": text}


def user(text: str = QUESTION) -> Message:
    return {"role": "user", "content": text}


def reply(text: str = REPLY, reasoning: str = "") -> Message:
    message = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    return message


def call(*values: object, first: int = 0) -> Message:
    """A message with a call for each value. The calls are numbered from `first`."""
    calls = []
    for number, value in enumerate(values or [VALUE], first):
        arguments = json.dumps({"key": value}, ensure_ascii=False)
        function = {"name": TOOL, "arguments": arguments}
        calls.append({"id": _call_id(number), "type": "function", "function": function})
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(text: str = RESULT, number: int = 0) -> Message:
    return {"role": "tool", "content": text, "tool_call_id": _call_id(number)}


def _call_id(number: int) -> str:
    """Some templates take only ids of nine letters and digits."""
    return f"call{number:05}"


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Message] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)

    def then(self, *messages: Message) -> Self:
        return replace(self, messages=[*self.messages, *messages])

    def prompt(self, renderer: Renderer, for_reply: bool = True) -> Prompt:
        return renderer.render(
            self.messages,
            tools=self.tools,
            template_kwargs=self.variables,
            add_generation_prompt=for_reply,
        )

    def text(self, renderer: Renderer, for_reply: bool = True) -> str:
        """Empty if the template refuses the conversation."""
        try:
            return self.prompt(renderer, for_reply).text
        except InvalidInput:
            return ""

    def describe(self) -> str:
        """Such as "user, assistant, with tools"."""
        words = [message["role"] for message in self.messages]
        if self.tools:
            words.append("with tools")
        words += [f"with {name}={value}" for name, value in self.variables.items()]
        return ", ".join(words)


ASKED = Chat([user()])
INSTRUCTED = Chat([system(), user()])
WITH_TOOLS = Chat([user()], [SIMPLE_TOOL])


def reasoning_settings(renderer: Renderer) -> list[dict[str, bool]]:
    """Each way to turn reasoning on or off that the template reads."""
    chat_format = chat_format_of(renderer, None, has_tools=False)
    names = filter(chat_format.reads, _SWITCHES)
    return [{name: value} for name in names for value in (True, False)]


def between(text: str, first: str, second: str) -> str:
    """What stands between two words. It is empty unless both are there, in that order."""
    before, found, _ = text.partition(first)[2].partition(second)
    return before if found else ""


def after(text: str, word: str) -> str:
    """Empty if the word is not there."""
    return text.rpartition(word)[2] if word in text else ""
