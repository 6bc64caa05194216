"""Everything between text and token ids in an LLM server.

Importing this package starts and loads nothing: each name loads its module on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tokenlane.errors import EngineError, InvalidInput, LoadError, PoolError, TokenlaneError
from tokenlane.stored import old_pickles as _old_pickles

if TYPE_CHECKING:
    from tokenlane.chat.masks.example import Example
    from tokenlane.chat.renderer import Renderer
    from tokenlane.chat.reply_stream import ReplyStream
    from tokenlane.diagnosis.inspection import ModelReport, inspect_model
    from tokenlane.engines.engine import Engine, Sampling, Step
    from tokenlane.grammar.bad_words import BadWords, bad_word_ids
    from tokenlane.grammar.compiler import GrammarCompiler
    from tokenlane.grammar.matcher import Matcher
    from tokenlane.pool.pool import TokenizerPool
    from tokenlane.prompt import Prompt
    from tokenlane.reply.detokenizer import Detokenizer
    from tokenlane.reply.formats.format import ReplyFormat
    from tokenlane.server.chat_model import ChatModel
    from tokenlane.tokenizer.tokenizer import Tokenizer

__all__ = [
    "BadWords",
    "ChatModel",
    "Detokenizer",
    "Engine",
    "EngineError",
    "Example",
    "GrammarCompiler",
    "InvalidInput",
    "LoadError",
    "Matcher",
    "ModelReport",
    "PoolError",
    "Prompt",
    "Renderer",
    "ReplyFormat",
    "ReplyStream",
    "Sampling",
    "Step",
    "Tokenizer",
    "TokenizerPool",
    "TokenlaneError",
    "bad_word_ids",
    "inspect_model",
]

_HOMES = {
    "BadWords": "grammar.bad_words",
    "ChatModel": "server.chat_model",
    "Detokenizer": "reply.detokenizer",
    "Engine": "engines.engine",
    "Example": "chat.masks.example",
    "GrammarCompiler": "grammar.compiler",
    "Matcher": "grammar.matcher",
    "ModelReport": "diagnosis.inspection",
    "Prompt": "prompt",
    "Renderer": "chat.renderer",
    "ReplyFormat": "reply.formats.format",
    "ReplyStream": "chat.reply_stream",
    "Sampling": "engines.engine",
    "Step": "engines.engine",
    "Tokenizer": "tokenizer.tokenizer",
    "TokenizerPool": "pool.pool",
    "bad_word_ids": "grammar.bad_words",
    "inspect_model": "diagnosis.inspection",
}

_old_pickles.add_old_modules()


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # Hidden from type checkers, so that they still catch a misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tokenlane' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"tokenlane.{_HOMES[name]}"), name)
        return value
