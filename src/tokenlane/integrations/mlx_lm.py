"""mlx-lm's streaming detokenizer, over our `Detokenizer`."""

import copy
from typing import Any

from mlx_lm import tokenizer_utils

from tokenlane.errors import InvalidInput
from tokenlane.reply.detokenizer import Detokenizer
from tokenlane.tokenizer.tokenizer import Tokenizer

__all__ = ["StreamingDetokenizer", "wrap"]


class StreamingDetokenizer(tokenizer_utils.StreamingDetokenizer):  # type: ignore[misc]
    """A `detokenizer_class` for `TokenizerWrapper`, which gives each request a reset copy."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = Tokenizer.from_transformers(tokenizer)
        self.reset()

    def reset(self) -> None:
        # Copies are shallow, so every part of the state is replaced, never cleared.
        self._stream = self._new_stream([])
        self._parts: list[str] = []
        self._unread_from = 0
        self.tokens: list[int] = []
        self.offset = 0

    def add_token(self, token: int) -> None:
        self._parts.append(self._stream.push(token))
        self.tokens.append(token)

    def finalize(self) -> None:
        self._parts.append(self._stream.finish())
        self._stream = self._new_stream(self.tokens)

    @property
    def text(self) -> str:
        return "".join(self._parts)

    @property
    def last_segment(self) -> str:
        """The text since this was last read, at a cost that does not grow with the reply."""
        segment = "".join(self._parts[self._unread_from :])
        self._unread_from = len(self._parts)
        self.offset += len(segment)
        return segment

    def _new_stream(self, prompt_ids: list[int]) -> Detokenizer:
        # mlx-lm decides where a reply ends, and looks for tool calls by their special tokens' text.
        return Detokenizer(
            self._tokenizer, prompt_ids=prompt_ids, skip_special_tokens=False, ignore_eos=True
        )


def wrap(tokenizer_wrapper: Any) -> Any:
    """A copy of the tokenizer that `mlx_lm.load` returns, which streams with our detokenizer."""
    if not isinstance(tokenizer_wrapper, tokenizer_utils.TokenizerWrapper):
        raise InvalidInput(
            f"Expected mlx-lm's TokenizerWrapper, not {type(tokenizer_wrapper).__name__}. "
            "Pass the tokenizer that mlx_lm.load returns.",
            param="tokenizer_wrapper",
        )
    wrapper = copy.copy(tokenizer_wrapper)
    wrapper.eos_token_ids = set(wrapper.eos_token_ids)
    wrapper._detokenizer = StreamingDetokenizer(wrapper._tokenizer)
    return wrapper
