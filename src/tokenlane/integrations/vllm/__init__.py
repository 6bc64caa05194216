"""`vllm serve MODEL --tokenizer-mode tokenlane`."""

__all__ = ["register"]

_MODULE = f"{__name__}._modes"
_MODES = {"tokenlane": "TokenizerLoader", "tokenlane_protected": "ProtectedTokenizerLoader"}


def register() -> None:
    """The plugin's entry point. vLLM calls it in each of its processes, whatever the mode."""
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers.registry import TokenizerRegistry

    for mode, loader in _MODES.items():
        if mode not in TokenizerRegistry.tokenizers:
            TokenizerRegistry.register(mode, _MODULE, loader)
            RENDERER_REGISTRY.register(mode, _MODULE, "VllmRenderer")
