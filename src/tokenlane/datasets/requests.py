"""A chat's record has the fields of a chat request, which become the arguments of a `Renderer`."""

from collections.abc import Mapping
from typing import Any

from tokenlane.chat.renderer import Renderer, chat_format_of
from tokenlane.datasets.listed_tools import without_listed_tools
from tokenlane.datasets.records import have_same_texts
from tokenlane.datasets.turns import in_openais_shape, role_of, with_whole_numbers
from tokenlane.errors import InvalidInput
from tokenlane.plain import plain_copy
from tokenlane.prompt import Prompt
from tokenlane.tools import check_tools


def tidied(renderer: Renderer, messages: list[Any], fields: Mapping[str, Any]) -> list[Any]:
    """The messages without what only a data set's way of writing has put into them."""
    tools, template = fields.get("tools"), fields.get("chat_template")
    if not isinstance(template, str | None):
        return messages  # The renderer says what is wrong with it.
    tools = check_tools(plain_copy(tools, "tools"))
    chat_format = chat_format_of(renderer, template, bool(tools))
    messages = in_openais_shape(messages, chat_format, tools)
    return with_whole_numbers(plain_copy(messages, "messages"), tools) if tools else messages


def render_request(
    renderer: Renderer, request: Mapping[str, Any], add_generation_prompt: bool
) -> Prompt:
    for flag in ("add_generation_prompt", "continue_final_message"):
        if not isinstance(request.get(flag), bool | None):
            raise InvalidInput(f"{flag} must be true or false.", param=flag)
    return renderer.render(
        messages_of(request),
        add_generation_prompt=add_generation_prompt and request.get("add_generation_prompt"),
        continue_final_message=bool(request.get("continue_final_message")),
        **options_of(request),
    )


def messages_of(request: Mapping[str, Any]) -> Any:
    """Anthropic's requests and ShareGPT's files keep the system text beside the messages."""
    messages = request.get("messages", ())
    system = request.get("system")
    if not system or not isinstance(messages, list) or not messages:
        return messages
    # Some data sets have it in both places.
    if role_of(messages[0]) == "system" and have_same_texts(system, messages[0].get("content")):
        return messages
    return [{"role": "system", "content": system}, *messages]


def whole_chat_of(messages: list[Any], fields: Mapping[str, Any]) -> list[Any]:
    """A record's messages with its system text, which leaves it to the template to list tools."""
    tools = check_tools(plain_copy(fields.get("tools"), "tools"))
    chat: list[Any] = messages_of({**fields, "messages": messages})
    return without_listed_tools(chat, tools) if tools else chat


def options_of(request: Mapping[str, Any]) -> dict[str, Any]:
    """The options that `render` and `example` share."""
    variables = request.get("chat_template_kwargs")
    if request.get("documents") is not None and isinstance(variables or {}, dict):
        variables = {**(variables or {}), "documents": request["documents"]}
    return {
        "tools": request.get("tools"),
        "tool_choice": request.get("tool_choice"),
        "reasoning_effort": request.get("reasoning_effort"),
        "template_kwargs": variables,
        "chat_template": request.get("chat_template"),
        "max_prompt_tokens": request.get("max_prompt_tokens"),
        "overflow": request.get("overflow") or "error",
    }
