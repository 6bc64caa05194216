"""What a tokenizer does differently inside vLLM or SGLang, whose callers are not trusted.

Both ask the template for text, and encode that text in a later call. A plain string cannot show
who wrote a marker, so here the template gives a `ChatText`, which can.
"""

import os
from bisect import bisect_left
from collections.abc import Collection
from functools import wraps
from typing import Any, Self

from transformers import TokenizersBackend

from tokenlane.errors import InvalidInput, LoadError
from tokenlane.integrations.transformers._batch import ENCODE_WITH
from tokenlane.integrations.transformers._drop_in import adapt, can_protect
from tokenlane.integrations.transformers._protect import Protection, named_arguments

# The server reads it too, for its flag --trust-control-tokens.
_TRUST_VARIABLE = "TOKENLANE_TRUST_CONTROL_TOKENS"
WAY_OUT = f"Set {_TRUST_VARIABLE}=1 if callers may write control tokens."


def trusts_callers() -> bool:
    return os.environ.get(_TRUST_VARIABLE, "").lower() in ("1", "true", "yes", "on")


def protected(host: Any, *mixins: type) -> Any:
    """As `adapt`, for a tokenizer whose chats are all protected."""
    tokenizer = adapt(host, ProtectedChats, *mixins)
    check_protected(tokenizer)
    return tokenizer


def check_protected(tokenizer: Any) -> None:
    is_protected = isinstance(tokenizer, ProtectedChats) and can_protect(tokenizer)
    if not is_protected and getattr(tokenizer, "chat_template", None):
        raise LoadError(
            f"Control tokens cannot be protected with {type(tokenizer).__name__}. {WAY_OUT}"
        )


class ChatText(str):
    """A prompt's text, which also keeps the form that has the guard's tags."""

    _tagged: str
    _protection: Protection

    @classmethod
    def of(cls, tagged: str, protection: Protection) -> Self:
        text = cls(protection.guard.untag(tagged)[0])
        text._tagged = tagged
        text._protection = protection
        return text

    def ids(self) -> list[int]:
        return self._protection.encode(self._tagged)

    def __getitem__(self, index: Any) -> str:
        """vLLM cuts a long text before it encodes it."""
        if not isinstance(index, slice) or index.step is not None:
            return super().__getitem__(index)
        guard = self._protection.guard
        _, tags = guard.untag(self._tagged)
        start, end = (
            at + len(guard.tag) * bisect_left(tags, at) for at in index.indices(len(self))[:2]
        )
        return self.of(self._tagged[start:end], self._protection)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """Hosts keep a prompt's text in their results, which can be pickled."""
        return str, (str(self),)


class ProtectedChats:
    """A mixin for `adapt`."""

    # What the host itself writes into a message's text, to mark the place of an image or a sound.
    media_markers: Collection[str] = ()

    @wraps(TokenizersBackend.apply_chat_template)
    def apply_chat_template(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not can_protect(self):
            raise InvalidInput(f"This model's control tokens cannot be protected. {WAY_OUT}")
        given = named_arguments(args, kwargs)
        protection = Protection(self._host(), given, self.media_markers)
        result = super().apply_chat_template(**protection.arguments(given))  # type: ignore[misc]
        if given.get("tokenize", True):
            return result
        if isinstance(result, str):
            return ChatText.of(result, protection)
        return [ChatText.of(text, protection) for text in result]

    def protected_reply(self: Any, text: str) -> ChatText:
        """For the start of an assistant's turn, which the host encodes apart from its chat."""
        protection = Protection(self._host(), {})
        [message] = protection.guard.messages([{"role": "assistant", "content": text}])
        return ChatText.of(message["content"], protection)

    def _encode_plus(self, text: Any, text_pair: Any = None, **options: Any) -> Any:
        encode = super()._encode_plus  # type: ignore[misc]
        texts = text if isinstance(text, list | tuple) else [text]
        if not any(isinstance(each, ChatText) for each in texts):
            return encode(text, text_pair, **options)

        def ids_of(each: str) -> Any:
            if isinstance(each, ChatText):
                return each.ids()
            return encode(each, add_special_tokens=False)["input_ids"]

        wants_offsets = options.pop("return_offsets_mapping", False)
        result = encode(text, text_pair, **options, **{ENCODE_WITH: ids_of})
        if not wants_offsets:
            return result
        with_offsets = encode(text, text_pair, **options, return_offsets_mapping=True)
        if with_offsets["input_ids"] != result["input_ids"]:
            raise InvalidInput(
                "There are no offsets for a conversation whose text spells a control token."
            )
        return with_offsets
