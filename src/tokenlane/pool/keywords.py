"""The keywords of the pool and of its calls, spelled out so that type checkers can check them."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

from tokenlane.tokenizer.tokenizer import Side

PoolKind = Literal["thread", "process", "ray"]


class PoolOptions(TypedDict, total=False):
    """The keywords of `TokenizerPool`."""

    kind: PoolKind
    size: int | None
    max_queue: int
    start_timeout: float
    call_timeout: float
    ray_address: str | None
    actor_options: Mapping[str, object] | None


class EncodeOptions(TypedDict, total=False):
    """The keywords of `Tokenizer.encode`."""

    pair: str | None
    add_special_tokens: bool
    split_special_tokens: bool
    max_length: int | None
    truncation_side: Side


class DecodeOptions(TypedDict, total=False):
    """The keywords of `Tokenizer.decode`."""

    skip_special_tokens: bool


class _ChatOptions(TypedDict, total=False):
    tools: Sequence[object] | None
    tool_choice: str | Mapping[str, object] | None
    reasoning_effort: str | None
    template_kwargs: Mapping[str, object] | None
    chat_template: str | None
    max_prompt_tokens: int | None
    overflow: Literal["error", "drop_oldest"]
    trust_control_tokens: bool
    cache_salt: str | None


class RenderOptions(_ChatOptions, total=False):
    """The keywords of `Renderer.render`."""

    add_generation_prompt: bool | None
    continue_final_message: bool


class ExampleOptions(_ChatOptions, total=False):
    """The keywords of `Renderer.example`."""

    last_turn_only: bool
