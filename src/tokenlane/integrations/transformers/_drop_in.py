"""The class of a wrapped tokenizer: its host's class, with calls that write to nothing shared.

transformers passes a call's options by setting them on the backend. So no call here runs on the
object's own backend. It runs on our encoder, or on a shallow copy of the object that has a
backend to itself.
"""

import copy
import os
import threading
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from tokenlane import stored
from tokenlane.errors import InvalidInput, LoadError
from tokenlane.integrations.transformers._batch import encode_quickly
from tokenlane.integrations.transformers._protect import protected_arguments
from tokenlane.integrations.transformers._snapshot import Snapshot, shallow_copy, snapshot_of

# The calls that encode, in classes that have their own ways to.
_ENCODING_CALLS = ("__call__", "encode", "tokenize", "encode_plus", "batch_encode_plus")
# Some classes keep their vocabulary and merges as attributes, which they only read.
_READ_ONLY = {"vocab", "_vocab", "_vocab_scores", "merges", "_merges"}
# Edits wait for each other, so that none is lost. Each process has its own lock, since a forked
# child could inherit one that is held.
_edit_locks: dict[int, threading.Lock] = {}


class DropIn:
    _host_class: type
    _mixins: tuple[type, ...]

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        host = cls._host_class.from_pretrained(*args, **kwargs)  # type: ignore[attr-defined]
        return adapt(host, *cls._mixins)

    @wraps(TokenizersBackend.apply_chat_template)
    def apply_chat_template(
        self, *args: Any, protect_control_tokens: bool = False, **kwargs: Any
    ) -> Any:
        if protect_control_tokens:
            if not can_protect(self):
                raise InvalidInput(
                    f"{type(self).__name__} encodes in a way of its own, so its control tokens "
                    "cannot be protected. Leave protect_control_tokens out.",
                    param="protect_control_tokens",
                )
            kwargs = protected_arguments(self._host(), args, kwargs)
            args = ()
        return super().apply_chat_template(*args, **kwargs)  # type: ignore[misc]

    def add_tokens(self, *args: Any, **kwargs: Any) -> Any:
        return self._edit(lambda host: host.add_tokens(*args, **kwargs))

    def add_special_tokens(self, *args: Any, **kwargs: Any) -> Any:
        return self._edit(lambda host: host.add_special_tokens(*args, **kwargs))

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        return self._detached().save_pretrained(*args, **kwargs)

    def __copy__(self) -> Any:
        return shallow_copy(self._detached(), type(self))

    def __deepcopy__(self, memo: object) -> Any:
        return self.__copy__()

    __reduce__ = stored.reduce

    def _host(self) -> TokenizersBackend:
        """An object of the original class, with this tokenizer's attributes."""
        return shallow_copy(self, self._host_class)

    def _detached(self) -> TokenizersBackend:
        host = self._host()
        return _detach(host, snapshot_of(host))

    def _edit(self, change: Callable[[Any], Any]) -> Any:
        """Change a copy and adopt it in one step, so that a call sees all of an edit or none."""
        with _edit_locks.setdefault(os.getpid(), threading.Lock()):
            host = self._detached()
            result = change(host)
            snapshot_of(host, edited=True)
            vars(self).update(vars(host))
        return result


class _UsualEncoding(DropIn):
    """For the classes whose every encode goes through transformers' common `_encode_plus`."""

    def _encode_plus(self, text: Any, text_pair: Any = None, **options: Any) -> Any:
        host = self._host()
        snapshot = snapshot_of(host)
        if (
            text_pair is not None
            or (batch := encode_quickly(host, snapshot, text, options)) is None
        ):
            return snapshot.run(host, "_encode_plus", text, text_pair, **options)
        return batch

    def tokenize(self, *args: Any, **kwargs: Any) -> Any:
        host = self._host()
        return snapshot_of(host).run(host, "tokenize", *args, **kwargs)


def can_protect(tokenizer: object) -> bool:
    return isinstance(tokenizer, _UsualEncoding)


def adapt(host: Any, *mixins: type) -> Any:
    if not isinstance(host, PreTrainedTokenizerBase):
        raise InvalidInput(
            f"Expected a transformers tokenizer, not {type(host).__name__}. Pass what "
            "AutoTokenizer.from_pretrained returns, or a processor's .tokenizer.",
            param="hf_tokenizer",
        )
    if isinstance(host, DropIn):
        return copy.copy(host)
    if not isinstance(host, TokenizersBackend):
        return host
    if not isinstance(host.backend_tokenizer, tokenizers.Tokenizer):
        raise LoadError(
            "Another library has replaced this tokenizer's backend. Leave out "
            "fastokens.patch_transformers() and VLLM_USE_FASTOKENS: tokenlane needs neither."
        )
    host_class: type = type(host)
    return shallow_copy(_detach(host, Snapshot(host)), _class_for(host_class, mixins))


@lru_cache(64)
def _class_for(host_class: Any, mixins: tuple[type, ...]) -> type:
    """It keeps its host's name, which transformers checks and writes to files."""
    members = {"_host_class": host_class, "_mixins": mixins, "__module__": __name__}
    if _encodes_as_usual(host_class):
        return type(host_class.__name__, (*mixins, _UsualEncoding, host_class), members)
    members |= {
        name: _with_own_backend(host_class, name)
        for name in _ENCODING_CALLS
        if name in dir(host_class)
    }
    return type(host_class.__name__, (*mixins, DropIn, host_class), members)


def _encodes_as_usual(host_class: Any) -> bool:
    return (
        host_class.__call__ is TokenizersBackend.__call__
        and host_class._encode_plus is TokenizersBackend._encode_plus
        and not hasattr(host_class, "_switch_to_input_mode")
    )


def _with_own_backend(host_class: type, name: str) -> Callable[..., Any]:
    """Translation, infilling and layout tokenizers rewrite their pipeline in mid-call."""

    @wraps(method := getattr(host_class, name))
    def call(self: DropIn, *args: Any, **kwargs: Any) -> Any:
        host = self._host()
        host._tokenizer = snapshot_of(host).scratch_backend()
        return method(host, *args, **kwargs)

    return call


def _detach(host: TokenizersBackend, snapshot: Snapshot) -> TokenizersBackend:
    """A copy that shares a tokenizer's vocabulary, and nothing that an edit changes."""
    detached = shallow_copy(host, type(host))
    vars(detached).update(_with_new_containers(vars(detached)), _tokenizer=snapshot.new_backend())
    # CLIP's tokenizer replaces `decode` on its backend object.
    if "decode" in vars(host._tokenizer) and hasattr(host, "_wrap_decode_method_backend_tokenizer"):
        detached._wrap_decode_method_backend_tokenizer()
    return detached


def _with_new_containers(value: Any) -> Any:
    if type(value) is dict:
        return {
            name: item if name in _READ_ONLY else _with_new_containers(item)
            for name, item in value.copy().items()
        }
    if type(value) is list:
        return list(map(_with_new_containers, value))
    return value.copy() if type(value) is set else value
