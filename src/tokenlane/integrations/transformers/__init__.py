"""A transformers tokenizer that threads can share."""

import os
from typing import Any

import transformers

from tokenlane.integrations.transformers._drop_in import adapt

__all__ = ["AutoTokenizer", "wrap"]


def wrap(hf_tokenizer: Any) -> Any:
    """A copy of a loaded tokenizer, of a subclass of its class. The original is left alone.

    One that does not run on the tokenizers library has no backend to race on, and comes back
    as it is.
    """
    return adapt(hf_tokenizer)


class AutoTokenizer:
    """In place of `transformers.AutoTokenizer`."""

    @staticmethod
    def from_pretrained(
        pretrained_model_name_or_path: str | os.PathLike[str], *inputs: Any, **kwargs: Any
    ) -> Any:
        """What transformers loads for the same arguments, wrapped."""
        load = transformers.AutoTokenizer.from_pretrained
        return wrap(load(pretrained_model_name_or_path, *inputs, **kwargs))

    register = staticmethod(transformers.AutoTokenizer.register)
