"""The flags of `serve` that hold JSON: defaults for every request."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from tokenlane.chat.messages.conversation import template_variables
from tokenlane.errors import InvalidInput

T = TypeVar("T")


class _GenerationConfig(Struct, omit_defaults=True, forbid_unknown_fields=True):
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None


def read_template_kwargs(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    example = '{"enable_thinking": false}'
    given = _decode(text, dict[str, Any], "--default-chat-template-kwargs", example)
    return template_variables(given, None, None)


def read_generation_config(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    example = '{"temperature": 0.6}'
    given = _decode(text, _GenerationConfig, "--override-generation-config", example)
    config: dict[str, Any] = msgspec.to_builtins(given)
    return config


def _decode(text: str, kind: type[T], flag: str, example: str) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except ValueError as error:
        raise InvalidInput(f"{flag} must be JSON such as '{example}' ({error}).") from None
