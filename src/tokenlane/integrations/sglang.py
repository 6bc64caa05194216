"""`TOKENLANE_SGLANG=1 sglang serve MODEL`."""

import logging
import os
from collections import Counter
from typing import Any

from tokenlane.errors import InvalidInput

__all__ = ["register"]

_LOADERS = (
    "sglang.srt.hf_transformers.tokenizer.get_tokenizer",
    "sglang.srt.hf_transformers.processor.get_processor",
)
_CHAT = "sglang.srt.entrypoints.openai.serving_chat.OpenAIServingChat"
_MANAGER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"


def register() -> None:
    """The plugin's entry point. SGLang runs all plugins, so this one waits to be asked."""
    if os.environ.get("TOKENLANE_SGLANG") != "1":
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from tokenlane.integrations.transformers._in_server import trusts_callers

    for loader in _LOADERS:
        HookRegistry.register(loader, _wrapped, HookType.AFTER)
    hooks: dict[str, Any] = {
        f"{_CHAT}._process_messages": _chat_with_salt,
        f"{_MANAGER}._tokenize_one_request": _text_with_salt,
    }
    if not trusts_callers():
        hooks[f"{_CHAT}._append_assistant_prefix_to_prompt_ids"] = _with_protected_prefill
        hooks[f"{_CHAT}._engine_prompt"] = _protected_engine_prompt
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)


def _wrapped(loaded: Any, /, *_: Any, **__: Any) -> Any:
    """SGLang's own choice of tokenizer, with its corrections for particular models, wrapped."""
    from transformers import PreTrainedTokenizerBase

    from tokenlane.integrations.transformers._drop_in import adapt
    from tokenlane.integrations.transformers._in_server import protected, trusts_callers

    logging.getLogger("tokenlane").info("tokenlane wraps the tokenizer.")
    wrap = adapt if trusts_callers() else protected
    if isinstance(loaded, PreTrainedTokenizerBase):
        return wrap(loaded)
    if isinstance(getattr(loaded, "tokenizer", None), PreTrainedTokenizerBase):
        loaded.tokenizer = wrap(loaded.tokenizer)
    return loaded


def _chat_with_salt(original: Any, chat: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    from tokenlane.integrations.transformers._encoder import salted

    with salted(request.cache_salt):
        return original(chat, request, *args, **kwargs)


async def _text_with_salt(original: Any, manager: Any, obj: Any) -> Any:
    from tokenlane.integrations.transformers._encoder import salted

    with salted(getattr(obj, "cache_salt", None)):  # A request for embeddings has none.
        return await original(manager, obj)


def _with_protected_prefill(
    original: Any, chat: Any, prompt_ids: Any, assistant_prefix: str
) -> Any:
    from tokenlane.integrations.transformers._in_server import ProtectedChats

    tokenizer: Any = chat.tokenizer_manager.tokenizer
    if tokenizer.chat_template and isinstance(tokenizer, ProtectedChats):
        assistant_prefix = tokenizer.protected_reply(assistant_prefix)
    return original(chat, prompt_ids, assistant_prefix)


def _protected_engine_prompt(original: Any, chat: Any, processed: Any, is_multimodal: bool) -> Any:
    """For a model that sees, SGLang decodes a chat's ids, and its processor encodes them again."""
    from tokenlane.integrations.transformers._in_server import WAY_OUT

    form, prompt = original(chat, processed, is_multimodal)
    ids = processed.prompt_ids
    if form != "text" or not (ids and isinstance(ids, list)):
        return form, prompt
    tokenizer = chat.tokenizer_manager.tokenizer
    gained = Counter(tokenizer.encode(prompt, add_special_tokens=False)) - Counter(ids)
    if not gained or gained.keys().isdisjoint(tokenizer.added_tokens_decoder):
        return form, prompt
    if processed.image_data or processed.video_data or processed.audio_data:
        raise InvalidInput(
            "A message spells a control token, which SGLang cannot keep as text beside images, "
            f"video or audio. Take it out. {WAY_OUT}"
        )
    return "input_ids", ids
