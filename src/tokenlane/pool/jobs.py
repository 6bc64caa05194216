"""What a pool does with its renderer, in whichever process that is."""

from collections.abc import Sequence
from contextlib import suppress

from tokenlane.chat.masks.example import Example
from tokenlane.chat.renderer import Renderer, chat_format_of, store_of
from tokenlane.errors import InvalidInput, LoadError
from tokenlane.pool.keywords import DecodeOptions, EncodeOptions, ExampleOptions, RenderOptions
from tokenlane.prompt import Prompt
from tokenlane.tokenizer.backends.fastokens import FIRST_NEED_CHARS
from tokenlane.tokenizer.tokenizer import core_of


def warm(renderer: Renderer, *, encoder: bool = True) -> None:
    """Build now what would otherwise be built by the first call, perhaps on the event loop."""
    core = core_of(renderer.tokenizer)
    if encoder:
        core.encode("a " * FIRST_NEED_CHARS)
    store_of(renderer)
    with suppress(LoadError):  # A tokenizer that cannot decode says so when it is asked to.
        core.vocabulary().texts()
    with suppress(InvalidInput):  # A model with no chat template says so at its first render.
        for has_tools in (False, True):
            chat_format_of(renderer, None, has_tools)


def cache_counts(renderer: Renderer) -> dict[str, int]:
    store = store_of(renderer)
    return {
        "hits": store.hits,
        "misses": store.misses,
        "bytes": store.cache.bytes,
        "max_bytes": store.cache.max_bytes,
    }


def encode(renderer: Renderer, text: str, options: EncodeOptions) -> list[int]:
    return renderer.tokenizer.encode(text, **options)


def decode(renderer: Renderer, ids: list[int], options: DecodeOptions) -> str:
    return renderer.tokenizer.decode(ids, **options)


def render(renderer: Renderer, messages: Sequence[object], options: RenderOptions) -> Prompt:
    return renderer.render(messages, **options)


def example(renderer: Renderer, messages: Sequence[object], options: ExampleOptions) -> Example:
    return renderer.example(messages, **options)


def examples(
    renderer: Renderer, messages: Sequence[object], options: ExampleOptions
) -> list[Example]:
    return renderer.examples(messages, **options)


def extend(
    renderer: Renderer,
    prompt: Prompt,
    sampled_ids: list[int],
    new_messages: Sequence[object],
    keep_history: bool,
) -> Prompt:
    return renderer.extend(prompt, sampled_ids, new_messages, keep_history=keep_history)
