"""One conversation and its options, checked and copied."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tokenlane.chat.templates.probe import Message
from tokenlane.errors import InvalidInput
from tokenlane.plain import check_strings, plain_copy
from tokenlane.prompt import Prompt

_RESERVED = frozenset(
    {"messages", "tools", "add_generation_prompt", "continue_final_message"}
    | {"dict", "namespace", "range", "raise_exception", "strftime_now"}
)


class Conversation(msgspec.Struct, frozen=True, kw_only=True):
    """Plain values, in the shape that the template reads. A `Prompt` keeps its own."""

    messages: list[Message]
    tools: list[Message] | None
    variables: dict[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool
    # The template's name or its Jinja source, if the call gave one.
    chat_template: str | None
    trusted: bool
    salt: str | None
    # Whether the guard is known to have nothing to tag in the messages and tools.
    harmless: bool = False
    # If not, those of the messages for which it is known.
    vetted: Sequence[Message] = ()
    # Whether it came as JSON. A server passes the ids on as JSON too.
    is_from_json: bool = False

    def check_strings(self) -> None:
        check_strings(self.messages, "messages")
        check_strings(self.tools, "tools")
        check_strings(self.variables, "template_kwargs")
        check_strings(self.chat_template, "chat_template")


def conversation_of(prompt: Prompt) -> Conversation | None:
    """What a prompt was rendered from. None for one that was made of ids."""
    conversation = prompt._conversation
    return conversation if isinstance(conversation, Conversation) else None


def template_variables(
    template_kwargs: Mapping[str, object] | None, reasoning_effort: str | None, tool_choice: object
) -> dict[str, Any]:
    variables = {} if template_kwargs is None else plain_copy(template_kwargs, "template_kwargs")
    if type(variables) is not dict:
        raise InvalidInput("template_kwargs must be a mapping.", param="template_kwargs")
    if variables and (reserved := _RESERVED.intersection(variables)):
        raise InvalidInput(
            f"template_kwargs cannot set {min(reserved)!r}. Leave it out.", param="template_kwargs"
        )
    if reasoning_effort is not None:
        if type(reasoning_effort) is not str:
            raise InvalidInput(
                'reasoning_effort must be a string, such as "low".', param="reasoning_effort"
            )
        variables.setdefault("reasoning_effort", reasoning_effort)
        variables.setdefault("enable_thinking", reasoning_effort != "none")
    if tool_choice is not None:
        variables.setdefault("tool_choice", tool_choice)
    return variables
