"""`TOKENLANE_SGLANG=1 sglang serve MODEL`."""

import logging
import os
from typing import Any

__all__ = ["register"]

_LOADERS = (
    "sglang.srt.hf_transformers.tokenizer.get_tokenizer",
    "sglang.srt.hf_transformers.processor.get_processor",
)


def register() -> None:
    """The plugin's entry point. SGLang runs all plugins, so this one waits to be asked."""
    if os.environ.get("TOKENLANE_SGLANG") != "1":
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for loader in _LOADERS:
        HookRegistry.register(loader, _wrapped, HookType.AFTER)


def _wrapped(loaded: Any, /, *_: Any, **__: Any) -> Any:
    """SGLang's own choice of tokenizer, with its corrections for particular models, wrapped."""
    from transformers import PreTrainedTokenizerBase

    from tokenlane.integrations.transformers import wrap

    logging.getLogger("tokenlane").info("tokenlane wraps the tokenizer.")
    if isinstance(loaded, PreTrainedTokenizerBase):
        return wrap(loaded)
    if isinstance(getattr(loaded, "tokenizer", None), PreTrainedTokenizerBase):
        loaded.tokenizer = wrap(loaded.tokenizer)
    return loaded
