"""Our tokenizer and segment cache, over a transformers pipeline."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import NamedTuple

import tokenizers
from transformers import TokenizersBackend

from tokenlane.chat.cache import SaltedCache
from tokenlane.chat.chat_format import ChatFormat
from tokenlane.chat.encoding.segments import Caller, Segmenter, SegmentStore
from tokenlane.chat.renderer import DEFAULT_CACHE_BYTES
from tokenlane.errors import LoadError
from tokenlane.once import Once
from tokenlane.prompt import join_ids
from tokenlane.tokenizer.backends import Match
from tokenlane.tokenizer.backends.fastokens import FIRST_NEED_CHARS
from tokenlane.tokenizer.core import CHUNK_CHARS
from tokenlane.tokenizer.literals import any_of
from tokenlane.tokenizer.tokenizer import Side, Tokenizer, core_of

# If a text has more characters than this for each id that truncation keeps, only part is encoded.
_CHARS_PER_ID = 8
_TEMPLATES = 16
_salt: ContextVar[str | None] = ContextVar("cache_salt", default=None)


@contextmanager
def salted(cache_salt: object) -> Iterator[None]:
    """Texts that are encoded in this block share the cache only with those of the same salt."""
    before = _salt.set(str(cache_salt) if cache_salt else None)
    try:
        yield
    finally:
        _salt.reset(before)


class Frame(NamedTuple):
    """What a post-processor does to a single text: the ids around it, and all the type ids."""

    before: list[int]
    after: list[int]
    types_before: list[int]
    text_type: int
    types_after: list[int]

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer, add_special_tokens: bool) -> "Frame | None":
        """Learnt from a sample text. None if the post-processor repeats or changes that text."""
        try:
            bare = backend.encode("a", add_special_tokens=False)
            framed = backend.encode("a", add_special_tokens=add_special_tokens)
        except Exception:  # tokenizers raises this if the vocabulary cannot spell the text.
            return None
        inside = [at for at, added in enumerate(framed.special_tokens_mask) if not added]
        ids = framed.ids
        types = framed.type_ids
        if not inside:
            return None
        start = inside[0]
        end = inside[-1] + 1
        if ids[start:end] != bare.ids:
            return None
        return cls(ids[:start], ids[end:], types[:start], types[start], types[end:])


class Encoder:
    """Loading takes seconds, so it waits for the first text that is long enough to gain."""

    def __init__(self, host: TokenizersBackend) -> None:
        self._loaded: Once[LoadedEncoder | LoadError] = Once(lambda: _load(host))

    def if_worthwhile(self, chars: int) -> "LoadedEncoder | None":
        loaded = self._loaded.value if chars < FIRST_NEED_CHARS else self._loaded()
        return loaded if isinstance(loaded, LoadedEncoder) else None

    def required(self) -> "LoadedEncoder":
        if isinstance(loaded := self._loaded(), LoadError):
            raise LoadError(str(loaded))
        return loaded


class LoadedEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._core = core = core_of(tokenizer)
        store = SegmentStore(core, DEFAULT_CACHE_BYTES)
        self._segmenter = Segmenter(core, store, frozenset())
        self._cache = store.cache
        # A text with added tokens is probably a chat. Only chats are worth caching, as their
        # segments come again in the next turn.
        self._added = re.compile(any_of(core.added_ids if store.cache.max_bytes else ()))
        self.chat_format = lru_cache(_TEMPLATES)(partial(ChatFormat, core, store, None))

    def cache(self) -> SaltedCache:
        return SaltedCache(self._cache, _salt.get())

    def encode(
        self, texts: list[str], match: Match, room: int | None, side: Side
    ) -> list[list[int]]:
        """The ids of each text, or at least the `room` ids that truncation keeps."""
        rows = [self._encode_apart(text, match, room, side) for text in texts]
        rest = [text for text, row in zip(texts, rows, strict=True) if row is None]
        together = iter(self._core.backend.encode_batch(rest, match) if rest else ())
        return [next(together) if row is None else row for row in rows]

    def _encode_apart(
        self, text: str, match: Match, room: int | None, side: Side
    ) -> list[int] | None:
        """None for a text that is best encoded in a batch."""
        core = self._core
        if len(text) < FIRST_NEED_CHARS:
            return None
        if room is not None and len(text) > _CHARS_PER_ID * room:
            encode_part = core.encode_head if side == "right" else core.encode_tail
            return encode_part(text, match, room)
        if match == "all" and self._added.search(text):
            return list(join_ids(self._segmenter.encode(text, (), Caller(self.cache(), False))))
        return core.encode(text, match) if len(text) > CHUNK_CHARS else None


def _load(host: TokenizersBackend) -> LoadedEncoder | LoadError:
    """The error is kept, since transformers can still encode with a pipeline that we cannot."""
    try:
        return LoadedEncoder(Tokenizer.from_transformers(host))
    except LoadError as error:
        return error
    except Exception as error:  # A stage that is written in Python cannot be serialized.
        return LoadError(f"tokenlane cannot read this tokenizer's pipeline ({error}).")
