"""What vLLM loads for our tokenizer modes."""

from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from vllm.renderers.hf import HfRenderer
from vllm.tokenizers import get_tokenizer
from vllm.tokenizers.hf import ThreadSafeHFTokenizerMixin

from tokenlane.integrations.transformers._drop_in import adapt
from tokenlane.integrations.transformers._encoder import salted
from tokenlane.integrations.transformers._in_server import (
    check_protected,
    protected,
    trusts_callers,
)
from tokenlane.tokenizer.backends.fastokens import FIRST_NEED_CHARS

# Some models number their placeholders, and have a token for each of the first few.
_NUMBERED_PLACEHOLDERS = 64


def _protects(mode: str) -> bool:
    return mode == "tokenlane_protected" or not trusts_callers()


class TokenizerLoader:
    mode = "tokenlane"

    @classmethod
    def from_pretrained(cls, name: Any, *args: Any, **kwargs: Any) -> Any:
        """vLLM's own choice of tokenizer, with its corrections for particular models, wrapped."""
        host = get_tokenizer(name, *args, tokenizer_mode="hf", **kwargs)
        wrap = protected if _protects(cls.mode) else adapt
        # vLLM makes a deep copy for each worker of any tokenizer that lacks this base class.
        return wrap(host, ThreadSafeHFTokenizerMixin)


class ProtectedTokenizerLoader(TokenizerLoader):
    mode = "tokenlane_protected"


class VllmRenderer(HfRenderer):  # type: ignore[misc]
    """vLLM does not tell a tokenizer of a request's `cache_salt`, so the four render calls do."""

    def __init__(self, config: Any, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        if tokenizer is None:
            return
        if _protects(config.model_config.tokenizer_mode):
            # For a few model types vLLM loads a class of its own choice, whatever the mode.
            check_protected(tokenizer)
            self.tokenizer.media_markers = _media_markers(config.model_config)
        _pass_context_to(self._executor)
        # The first long text loads the encoder. Only this process needs it, and no request waits.
        self.tokenizer.encode("a " * FIRST_NEED_CHARS, verbose=False)

    def render_chat(self, *args: Any, **options: Any) -> Any:
        with salted(_salt(options)):
            return super().render_chat(*args, **options)

    def render_cmpl(self, *args: Any, **options: Any) -> Any:
        with salted(_salt(options)):
            return super().render_cmpl(*args, **options)

    async def render_chat_async(self, *args: Any, **options: Any) -> Any:
        with salted(_salt(options)):
            return await super().render_chat_async(*args, **options)

    async def render_cmpl_async(self, *args: Any, **options: Any) -> Any:
        with salted(_salt(options)):
            return await super().render_cmpl_async(*args, **options)


def _salt(options: dict[str, Any]) -> object:
    return (options.get("prompt_extras") or {}).get("cache_salt")


def _pass_context_to(executor: Any) -> None:
    """Its threads then know the salt of the request that they work for."""
    submit = executor.submit

    def submit_in_context(*args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = submit(copy_context().run, *args, **kwargs)
        return future

    executor.submit = submit_in_context


def _media_markers(model_config: Any) -> list[str]:
    """What vLLM writes into the text of a message, where the template takes no list of parts."""
    markers = {"<prompt_embeds>"} if model_config.enable_prompt_embeds else set()
    if model_config.is_multimodal_model:
        from vllm.model_executor.model_loader import get_model_cls

        model = get_model_cls(model_config)
        for modality in ("image", "video", "audio"):
            with suppress(ValueError):  # The model lacks this one.
                for number in range(1, _NUMBERED_PLACEHOLDERS + 1):
                    markers.add(model.get_placeholder_str(modality, number))
    return sorted(filter(None, markers), key=len, reverse=True)
