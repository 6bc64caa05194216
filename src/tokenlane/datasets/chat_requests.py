"""A chat request, as a file or the command line has it, to the arguments of `Renderer.render`."""

from collections.abc import Mapping
from typing import Any

from tokenlane.chat.renderer import Renderer
from tokenlane.errors import InvalidInput
from tokenlane.prompt import Prompt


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
    opening = {"role": "system", "content": system}
    # Some data sets have it in both places.
    return messages if messages[0] == opening else [opening, *messages]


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
