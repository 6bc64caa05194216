"""`TokenizerPool`: a tokenizer's and a renderer's calls, without blocking the event loop."""

import asyncio
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal, Self, TypeVar

from tokenlane.chat.jinja.budget import weigh
from tokenlane.chat.prompt import Prompt
from tokenlane.chat.renderer import Renderer, dialect_of
from tokenlane.errors import InvalidInput, LoadError
from tokenlane.pool.scheduler import Scheduler
from tokenlane.tokenizer.backends.accelerated import FIRST_NEED_CHARS
from tokenlane.tokenizer.checks import check_count, check_list
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of

T = TypeVar("T")
DEFAULT_MAX_QUEUE = 1024
# For work that could take any time, whatever its length.
HEAVY = 2**31
# About two milliseconds of work, in characters.
_INLINE_CHARS = {"tokenizers-0": 2 * 1024, "tokenizers-1": 64 * 1024, "fastokens": 32 * 1024}


class TokenizerPool:
    """Use it as `async with TokenizerPool(...) as pool`."""

    def __init__(
        self,
        source: Tokenizer | Renderer,
        *,
        kind: Literal["thread"] = "thread",
        size: int | None = None,
        max_queue: int = DEFAULT_MAX_QUEUE,
    ) -> None:
        """`size=0` runs everything inline. Past `max_queue` waiting calls, a call raises."""
        if kind != "thread":
            raise InvalidInput(f'kind must be "thread", not {kind!r:.40}.', param="kind")
        size = min(max(os.cpu_count() or 1, 2), 8) if size is None else size
        check_count(size, "size")
        check_count(max_queue, "max_queue", least=1)
        self._renderer = source if isinstance(source, Renderer) else Renderer(source)
        self._scheduler = Scheduler(self._renderer, size, max_queue)
        self._inline_chars = 0

    async def __aenter__(self) -> Self:
        await asyncio.to_thread(_warm, self._renderer)
        self._inline_chars = _INLINE_CHARS[self._renderer.tokenizer.backend]
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._scheduler.close()

    async def encode(self, text: str, **options: Any) -> list[int]:
        """As `Tokenizer.encode`."""
        return await run(self, _encode, text, options, chars=weigh(text, HEAVY))

    async def decode(self, ids: Iterable[int], **options: Any) -> str:
        """As `Tokenizer.decode`."""
        ids = check_list(ids, "ids", "token ids")
        return await run(self, _decode, ids, options, chars=4 * len(ids))

    async def render(self, messages: Sequence[Any], **options: Any) -> Prompt:
        """As `Renderer.render`."""
        chars = HEAVY if options.get("chat_template") else weigh([messages, options], 2**17)
        return await run(self, _render, messages, options, chars=chars)


async def run(pool: TokenizerPool, job: Callable[..., T], *args: Any, chars: int) -> T:
    """For the rest of the package: `job(renderer, *args)`, whose work is about `chars` of text.

    The job is a module-level function, and its arguments and result can be pickled.
    """
    return await pool._scheduler.run(job, args, small=chars <= pool._inline_chars)


def pending_jobs(pool: TokenizerPool) -> int:
    return pool._scheduler.pending


def _warm(renderer: Renderer) -> None:
    """Build now what would otherwise be built by the first call, on the event loop."""
    core = core_of(renderer.tokenizer)
    core.encode("a " * FIRST_NEED_CHARS)
    with suppress(LoadError):  # A tokenizer that cannot decode says so when it is asked to.
        core.vocabulary()
    with suppress(InvalidInput):  # So does a model with no chat template.
        for has_tools in (False, True):
            dialect_of(renderer, None, has_tools)


def _encode(renderer: Renderer, text: str, options: dict[str, Any]) -> list[int]:
    return renderer.tokenizer.encode(text, **options)


def _decode(renderer: Renderer, ids: list[int], options: dict[str, Any]) -> str:
    return renderer.tokenizer.decode(ids, **options)


def _render(renderer: Renderer, messages: Sequence[Any], options: dict[str, Any]) -> Prompt:
    return renderer.render(messages, **options)
