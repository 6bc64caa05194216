"""Everything between text and token ids in an LLM server.

Importing this package does nothing: each name loads its module on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tokenlane.errors import EngineError, InvalidInput, LoadError, PoolError, TokenlaneError

if TYPE_CHECKING:
    from tokenlane.chat.prompt import Prompt
    from tokenlane.reply.detokenizer import Detokenizer
    from tokenlane.tokenizer.tokenizer import Tokenizer

__all__ = [
    "Detokenizer",
    "EngineError",
    "InvalidInput",
    "LoadError",
    "PoolError",
    "Prompt",
    "Tokenizer",
    "TokenlaneError",
]

_HOMES = {
    "Detokenizer": "reply.detokenizer",
    "Prompt": "chat.prompt",
    "Tokenizer": "tokenizer.tokenizer",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # Hidden from type checkers, so that they still catch a misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tokenlane' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"tokenlane.{_HOMES[name]}"), name)
        return value
