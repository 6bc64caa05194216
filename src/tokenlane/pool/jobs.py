"""What a pool does with its renderer, in whichever process that is."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tokenlane.chat.renderer import Renderer, chat_format_of, store_of
from tokenlane.errors import InvalidInput, LoadError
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
    with suppress(InvalidInput):  # So does a model with no chat template.
        for has_tools in (False, True):
            chat_format_of(renderer, None, has_tools)


def cache_counts(renderer: Renderer) -> dict[str, int]:
    store = store_of(renderer)
    size, most = (store.cache.bytes, store.cache.max_bytes) if store.cache else (0, 0)
    return {"hits": store.hits, "misses": store.misses, "bytes": size, "max_bytes": most}


def encode(renderer: Renderer, text: str, options: dict[str, Any]) -> list[int]:
    return renderer.tokenizer.encode(text, **options)


def decode(renderer: Renderer, ids: list[int], options: dict[str, Any]) -> str:
    return renderer.tokenizer.decode(ids, **options)


def render(renderer: Renderer, messages: Sequence[Any], options: dict[str, Any]) -> Prompt:
    return renderer.render(messages, **options)
