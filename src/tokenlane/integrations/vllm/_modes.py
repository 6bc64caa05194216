"""What vLLM loads for our tokenizer modes."""

from typing import Any, ClassVar

from vllm.renderers.hf import HfRenderer
from vllm.tokenizers import get_tokenizer
from vllm.tokenizers.hf import ThreadSafeHFTokenizerMixin

from tokenlane.errors import LoadError
from tokenlane.integrations.transformers._drop_in import adapt
from tokenlane.tokenizer.backends.fastokens import FIRST_NEED_CHARS


class TokenizerLoader:
    # vLLM makes a deep copy for each worker of any tokenizer that lacks this base class.
    mixins: ClassVar[tuple[type, ...]] = (ThreadSafeHFTokenizerMixin,)

    @classmethod
    def from_pretrained(cls, name: Any, *args: Any, **kwargs: Any) -> Any:
        """vLLM's own choice of tokenizer, with its corrections for particular models, wrapped."""
        return adapt(get_tokenizer(name, *args, tokenizer_mode="hf", **kwargs), *cls.mixins)


class _ChatsAsIds:
    """vLLM asks for text, which cannot show who wrote a marker. It takes ids as well."""

    def apply_chat_template(self, *args: Any, **kwargs: Any) -> Any:
        kwargs |= {"tokenize": True, "return_dict": False, "protect_control_tokens": True}
        return super().apply_chat_template(*args, **kwargs)  # type: ignore[misc]


class ProtectedTokenizerLoader(TokenizerLoader):
    mixins = (_ChatsAsIds, *TokenizerLoader.mixins)


class VllmRenderer(HfRenderer):  # type: ignore[misc]
    def __init__(self, config: Any, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        if tokenizer is None:
            return
        # For a few model types vLLM loads a class of its own choice, whatever the mode.
        protects = config.model_config.tokenizer_mode == "tokenlane_protected"
        if protects and not isinstance(tokenizer, _ChatsAsIds):
            raise LoadError(
                "Control tokens cannot be protected with this model's tokenizer. "
                "Use --tokenizer-mode tokenlane."
            )
        # The first long text loads the encoder. Only this process needs it, and no request waits.
        self.tokenizer.encode("a " * FIRST_NEED_CHARS, verbose=False)
