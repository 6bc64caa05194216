"""One served model: its renderer, its pool and the operator's settings."""

from typing import Any

from tokenlane.chat.renderer import Renderer
from tokenlane.errors import InvalidInput
from tokenlane.pool.pool import HEAVY, TokenizerPool, run
from tokenlane.service import prompts
from tokenlane.service.fetch import inline_remote_images
from tokenlane.service.prompts import Extras, Rendered, Room
from tokenlane.service.settings import Settings
from tokenlane.tokenizer.tokenizer import core_of

MAX_PROMPTS = 4096


class UnknownModel(InvalidInput):
    """A request names a model that is not the one served."""


class Service:
    """In each call, `chars` is the size of the request, by which the pool places it."""

    def __init__(self, renderer: Renderer, pool: TokenizerPool, settings: Settings) -> None:
        self.renderer, self.pool, self.settings = renderer, pool, settings
        self.info = core_of(renderer.tokenizer).info
        self.model_name = settings.model_names[0]
        self.max_model_len = settings.max_model_len or self.info.context_length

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
        if settings.allowed_media_domains:
            chars += await inline_remote_images(messages, settings.allowed_media_domains)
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

    async def detokenize(self, ids: list[int], skip_special_tokens: bool) -> str:
        return await run(
            self.pool, prompts.detokenize, ids, skip_special_tokens, chars=4 * len(ids)
        )
