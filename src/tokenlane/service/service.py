"""One served model: its renderer, its pool, its engine and the operator's settings."""

from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Self

from tokenlane.chat.media.layouts import LAYOUTS
from tokenlane.chat.message_cache import JsonMessages, decode
from tokenlane.chat.renderer import Renderer
from tokenlane.constraints.compiler import GrammarCompiler
from tokenlane.constraints.matcher import Matcher
from tokenlane.engines.engine import Engine
from tokenlane.errors import InvalidInput, PoolError
from tokenlane.pool.pool import HEAVY, TokenizerPool, run
from tokenlane.service import prompts
from tokenlane.service.fetch import inline_remote_images, parts_of
from tokenlane.service.prompts import Extras, Rendered, Room
from tokenlane.service.settings import Settings
from tokenlane.service.startup import info_without_tokenizer, make_engine
from tokenlane.tokenizer.tokenizer import core_of

MAX_PROMPTS = 4096
MAX_WAITING_GRAMMARS = 256
# A tiny image can expand to thousands of ids, which is the work of this much text.
_IMAGE_CHARS = 32 * 1024


class UnknownModel(InvalidInput):
    """A request names a model that is not the one served."""


@dataclass
class Counts:
    """For metrics."""

    # Replies that the engine is working on.
    generating: int = 0
    generated_tokens: int = 0
    engine_failures: int = 0


class Service:
    """Use it as `async with service`. With no renderer and no pool, it takes and gives only ids.

    In each call, `chars` is the size of the request, by which the pool places it.
    """

    def __init__(
        self, renderer: Renderer | None, pool: TokenizerPool | None, settings: Settings
    ) -> None:
        self._renderer, self._pool, self.settings = renderer, pool, settings
        self.tokenizer = renderer.tokenizer if renderer else None
        self.model_name = settings.model_names[0]
        files = settings.source or self.model_name, settings.revision
        self.info = (
            core_of(self.tokenizer).info if self.tokenizer else info_without_tokenizer(*files)
        )
        self.max_model_len = settings.max_model_len or self.info.context_length
        self.engine: Engine | None = (
            make_engine(settings.engine, *files) if settings.engine else None
        )
        self.counts = Counts()
        self._takes_images = str(self.info.config.get("model_type")) in LAYOUTS
        self._grammars, self._waiting_grammars = GrammarCompiler(self.tokenizer), 0
        self._open = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            if self._pool:
                await stack.enter_async_context(self._pool)
            if self.engine:
                stack.push_async_callback(self.engine.close)
                if context := await self.engine.start(self.tokenizer):
                    self.max_model_len = min(context, self.max_model_len or context)
            self._open = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._open.aclose()

    @cached_property
    def renderer(self) -> Renderer:
        if self._renderer is None:
            raise needs_tokenizer("This request")
        return self._renderer

    @cached_property
    def pool(self) -> TokenizerPool:
        if self._pool is None:
            raise needs_tokenizer("This request")
        return self._pool

    def check_model(self, name: str | None) -> None:
        if name and name not in self.settings.model_names:
            raise UnknownModel(
                f"The model {name!r:.100} is not served here. Use {self.model_name!r}, or leave "
                "the model out.",
                param="model",
            )

    async def chat_prompt(
        self, messages: list[Any], options: dict[str, Any], room: Room, extras: Extras, chars: int
    ) -> Rendered:
        """`options` are those of `Renderer.render`."""
        settings, template = self.settings, options.get("chat_template")
        if template is not None:
            if (
                template not in self.info.chat_templates
                and not settings.trust_request_chat_template
            ):
                raise InvalidInput(
                    "A template in a request is refused unless the server runs with "
                    "--trust-request-chat-template. Leave chat_template out.",
                    param="chat_template",
                )
            chars = HEAVY
        if type(messages) is JsonMessages and (
            settings.allowed_media_domains or self._takes_images
        ):
            messages = [decode(json, "messages") for json in messages]
        if settings.allowed_media_domains:
            chars += await inline_remote_images(messages, settings.allowed_media_domains)
        if self._takes_images:
            chars += _IMAGE_CHARS * _count_images(messages)
        options["trust_control_tokens"] = settings.trust_control_tokens
        return await run(
            self.pool, prompts.chat_prompt, messages, options, room, extras, chars=chars
        )

    async def text_prompts(
        self, given: list[str | list[int]], room: Room, extras: Extras, chars: int
    ) -> list[Rendered]:
        if len(given) > MAX_PROMPTS:
            raise InvalidInput(
                f"There are {len(given)} prompts, and the limit is {MAX_PROMPTS}. Send fewer.",
                param="prompt",
            )
        chars += 256 * len(given)
        return await run(self.pool, prompts.text_prompts, given, room, extras, chars=chars)

    async def compile_grammar(self, options: dict[str, Any]) -> Matcher:
        if self._waiting_grammars >= MAX_WAITING_GRAMMARS:
            raise PoolError(f"{MAX_WAITING_GRAMMARS} grammars are being compiled. Try again later.")
        self._waiting_grammars += 1
        try:
            return await self._grammars.compile_async(**options)
        finally:
            self._waiting_grammars -= 1

    async def detokenize(self, ids: list[int], skip_special_tokens: bool) -> str:
        return await run(
            self.pool, prompts.detokenize, ids, skip_special_tokens, chars=4 * len(ids)
        )


def _count_images(messages: list[Any]) -> int:
    """Any part that is not text counts: the renderer refuses the rest."""
    parts = chain.from_iterable(map(parts_of, messages))
    return sum(type(part) is dict and part.get("type") != "text" for part in parts)


def needs_tokenizer(what: str, param: str | None = None) -> InvalidInput:
    return InvalidInput(
        f"{what} needs a tokenizer, and the server runs with --skip-tokenizer-init. Send only ids, "
        "to /v1/completions, or start the server without that flag.",
        param=param,
    )
