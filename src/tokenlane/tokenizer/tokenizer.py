"""`Tokenizer`: checks a caller's arguments, and applies the options of one call."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, Self

from msgspec.structs import replace

from tokenlane import stored
from tokenlane.errors import InvalidInput
from tokenlane.model.added_tokens import add_tokens
from tokenlane.model.adopt import adopt_model
from tokenlane.model.load import Model, load_model
from tokenlane.model.pipeline import steps
from tokenlane.once import Once
from tokenlane.stored import old_pickles
from tokenlane.tokenizer.backends import Match, Span, check_choice
from tokenlane.tokenizer.checks import (
    check_count,
    check_id,
    check_ids,
    check_list,
    check_text,
    check_texts,
)
from tokenlane.tokenizer.core import CHUNK_CHARS, Core
from tokenlane.tokenizer.pairs import Pair, longest_first

Side = Literal["left", "right"]


class Tokenizer:
    """Text to ids and back. It never changes, so any number of threads can share one.

    A copy is the same object. A pickle holds the whole tokenizer, so a worker needs no files.
    """

    __slots__ = ("__weakref__", "_core", "_source")
    _core: Once[Core]
    _source: tuple[str, str | None, str] | None

    def __init__(self) -> None:
        raise TypeError("Make a Tokenizer with Tokenizer.load or Tokenizer.from_transformers.")

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str],
        *,
        revision: str | None = None,
        backend: str = "auto",
        lazy: bool = False,
    ) -> Self:
        """Load a hub id, a folder or a file. With `lazy`, the first use loads it."""
        name = os.fspath(source) if isinstance(source, os.PathLike) else source
        check_text(name, "source")
        check_choice(backend)
        tokenizer = cls._lazy(lambda: Core(load_model(name, revision), backend))
        tokenizer._source = (name, revision, backend)
        if not lazy:
            tokenizer._core()
        return tokenizer

    @classmethod
    def from_transformers(cls, hf_tokenizer: Any) -> Self:
        """Adopt that object's pipeline and chat template. Later changes to it are not seen."""
        return cls._loaded(adopt_model(hf_tokenizer), "auto")

    @property
    def vocab_size(self) -> int:
        """One more than the highest id, added tokens included."""
        return self._core().vocab_size

    @property
    def end_ids(self) -> frozenset[int]:
        """The ids that end a reply."""
        return self._core().end_ids

    @property
    def bos_token_id(self) -> int | None:
        """The token that the model's files name as BOS, whether or not `encode` adds it."""
        return self._core().named_id("bos_token")

    @property
    def eos_token_id(self) -> int | None:
        """The token that the model's files name as EOS. A reply may end at any of `end_ids`."""
        return self._core().named_id("eos_token")

    @property
    def pad_token_id(self) -> int | None:
        return self._core().named_id("pad_token")

    @property
    def backend(self) -> str:
        """The library that encodes: "tokenizers-1", "tokenizers-0" or "fastokens"."""
        return self._core().backend.name

    def encode(
        self,
        text: str,
        *,
        pair: str | None = None,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        max_length: int | None = None,
        truncation_side: Side = "right",
    ) -> list[int]:
        """The ids of a text, or of it and `pair` as one input.

        `max_length` counts BOS and EOS, which survive truncation. Of a pair, the longer text is
        cut first. With `split_special_tokens`, a special token that the text spells is encoded as
        ordinary characters.
        """
        if pair is not None:
            return encode_pair(
                self,
                text,
                pair,
                add_special_tokens=add_special_tokens,
                split_special_tokens=split_special_tokens,
                max_length=max_length,
                truncation_side=truncation_side,
            ).ids
        core = self._core()
        check_text(text, "text")
        room = _room(core, add_special_tokens, max_length, truncation_side)
        ids = _encode(core, text, _match(split_special_tokens), room, truncation_side)
        return _add_bos_and_eos(core, ids) if add_special_tokens else ids

    def encode_batch(
        self,
        texts: Iterable[str],
        *,
        pairs: Iterable[str] | None = None,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        max_length: int | None = None,
        truncation_side: Side = "right",
    ) -> list[list[int]]:
        """What `encode` gives for each text, with the item of `pairs` at the same index."""
        core = self._core()
        match = _match(split_special_tokens)
        texts = check_texts(texts, "texts")
        if pairs is not None:
            pairs = check_texts(pairs, "pairs")
            if len(pairs) != len(texts):
                raise InvalidInput(
                    f"There are {len(texts)} texts but {len(pairs)} pairs. Give one for each text.",
                    param="pairs",
                )
            room = _room(core, add_special_tokens, max_length, truncation_side, for_pair=True)
            template = core.pair_template()
            both = (
                _encode_both(core, two, match, room, truncation_side)
                for two in zip(texts, pairs, strict=True)
            )
            return [template.join(*ids, add_special_tokens).ids for ids in both]
        room = _room(core, add_special_tokens, max_length, truncation_side)
        if room is None and max(map(len, texts), default=0) <= CHUNK_CHARS:
            batch = core.backend.encode_batch(texts, match)
        else:
            batch = [_encode(core, text, match, room, truncation_side) for text in texts]
        return [_add_bos_and_eos(core, ids) for ids in batch] if add_special_tokens else batch

    def encode_with_offsets(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        max_length: int | None = None,
        truncation_side: Side = "right",
    ) -> tuple[list[int], list[Span]]:
        """What `encode` gives, and each id's span of characters. BOS and EOS get `(0, 0)`."""
        core = self._core()
        check_text(text, "text")
        room = _room(core, add_special_tokens, max_length, truncation_side)
        ids, spans = core.encode_with_offsets(text, _match(split_special_tokens))
        if room is not None and room < len(ids):
            kept = _kept(len(ids), room, truncation_side)
            ids = ids[kept]
            spans = spans[kept]
        if not add_special_tokens:
            return ids, spans
        before = len(core.pipeline.prefix_ids)
        after = len(core.pipeline.suffix_ids)
        return _add_bos_and_eos(core, ids), [(0, 0)] * before + spans + [(0, 0)] * after

    def count(self, text: str) -> int:
        """How many ids a text has, without BOS or EOS."""
        check_text(text, "text")
        return len(self._core().encode(text))

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """The text of some ids. Bytes that are not UTF-8 become U+FFFD."""
        core = self._core()
        return core.vocabulary().decode(check_ids(ids, core.vocab_size, "ids"), skip_special_tokens)

    def decode_batch(
        self, batch: Iterable[Iterable[int]], *, skip_special_tokens: bool = False
    ) -> list[str]:
        """What `decode` gives for each list of ids."""
        return [
            self.decode(ids, skip_special_tokens=skip_special_tokens)
            for ids in check_list(batch, "batch", "lists of token ids")
        ]

    def token_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it, such as "Ġthe". None if there is none."""
        check_text(token, "token")
        return self._core().id_of(token)

    def token(self, token_id: int) -> str:
        """A token as the vocabulary spells it. It is empty for an id that the vocabulary skips."""
        core = self._core()
        return core.spelling(check_id(token_id, core.vocab_size, "token_id"))

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that a token adds in the middle of a text. They may be part of a character."""
        core = self._core()
        return core.vocabulary().bytes[check_id(token_id, core.vocab_size, "token_id")]

    def with_added_tokens(self, tokens: Iterable[str], *, special: bool = True) -> Self:
        """A new tokenizer that also has these tokens. New ones get the next free ids."""
        core = self._core()
        tokens = check_texts(tokens, "tokens")
        for index, token in enumerate(tokens):
            if not token:
                raise InvalidInput(f"tokens[{index}] is empty. Leave it out.", param="tokens")
        pipeline = add_tokens(core.pipeline, tokens, special=special)
        return self._loaded(Model(core.info, pipeline), core.backend_choice)

    def __repr__(self) -> str:
        if (core := self._core.value) is None:
            return "<Tokenizer, not loaded yet>"
        return f"<Tokenizer {core.info.name!r}, {core.vocab_size} ids, on {core.backend.name}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    __reduce__ = stored.reduce

    @classmethod
    def _lazy(cls, build: Callable[[], Core]) -> Self:
        tokenizer = object.__new__(cls)
        tokenizer._core = Once(build)
        tokenizer._source = None
        return tokenizer

    @classmethod
    def _loaded(cls, model: Model, backend: str) -> Self:
        tokenizer = cls._lazy(lambda: Core(model, backend))
        tokenizer._core()
        return tokenizer


def core_of(tokenizer: Tokenizer) -> Core:
    """For the rest of the package: what is behind a tokenizer. This loads a lazy one."""
    if not isinstance(tokenizer, Tokenizer):
        raise InvalidInput(
            f"Expected a tokenlane Tokenizer, not {type(tokenizer).__name__}. "
            "Make one with Tokenizer.load or Tokenizer.from_transformers.",
            param="tokenizer",
        )
    return tokenizer._core()


def lowercasing(tokenizer: Tokenizer) -> Tokenizer:
    """For the rest of the package: one that lowercases a text first, unless it does that later."""
    core = core_of(tokenizer)
    normalizers = list(steps(core.pipeline.normalizer))
    if any(step["type"] == "Lowercase" for step in normalizers):
        return tokenizer
    normalizer = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *normalizers]}
    pipeline = replace(core.pipeline, normalizer=normalizer)
    return Tokenizer._loaded(Model(core.info, pipeline), "auto")


def encode_pair(
    tokenizer: Tokenizer,
    text: str,
    pair: str,
    *,
    add_special_tokens: bool = True,
    split_special_tokens: bool = False,
    max_length: int | None = None,
    truncation_side: Side = "right",
) -> Pair:
    """For the rest of the package: a pair's ids, its token type ids, and what each text kept."""
    core = core_of(tokenizer)
    check_text(text, "text")
    check_text(pair, "pair")
    room = _room(core, add_special_tokens, max_length, truncation_side, for_pair=True)
    both = _encode_both(core, (text, pair), _match(split_special_tokens), room, truncation_side)
    return core.pair_template().join(*both, add_special_tokens)


if not TYPE_CHECKING:  # Hidden from type checkers, so that they still catch a misspelt name.
    # Pickles of earlier releases ask this module for two functions.
    __getattr__ = old_pickles.find


def _match(split_special_tokens: bool) -> Match:
    return "non-special" if split_special_tokens else "all"


def _room(
    core: Core,
    add_special_tokens: bool,
    max_length: int | None,
    side: Side,
    *,
    for_pair: bool = False,
) -> int | None:
    """How many ids of the text fit beside BOS and EOS."""
    if side not in ("left", "right"):
        raise InvalidInput(
            f'truncation_side must be "left" or "right", not {side!r:.40}.', param="truncation_side"
        )
    if max_length is None:
        return None
    check_count(max_length, "max_length")
    if not add_special_tokens:
        return max_length
    specials = core.pair_template().special_count if for_pair else len(_add_bos_and_eos(core, []))
    if max_length < specials:
        raise InvalidInput(
            f"max_length is {max_length}, but this tokenizer adds {specials} special tokens. "
            "Raise it, or pass add_special_tokens=False.",
            param="max_length",
        )
    return max_length - specials


def _encode(core: Core, text: str, match: Match, room: int | None, side: Side) -> list[int]:
    if room is None:
        return core.encode(text, match)
    if side == "right":
        return core.encode_head(text, match, room)
    return core.encode_tail(text, match, room)


def _encode_both(
    core: Core, texts: tuple[str, str], match: Match, room: int | None, side: Side
) -> tuple[list[int], list[int]]:
    """The ids of a pair's two texts, which share the room."""
    first, second = (_encode(core, text, match, room, side) for text in texts)
    if room is None:
        return first, second
    if room % 2 and len(first) == len(second) == room:
        # The odd place goes to the longer text, and only the whole texts show which that is.
        first, second = (core.encode(text, match) for text in texts)
    of_first, of_second = longest_first(len(first), len(second), room)
    return first[_kept(len(first), of_first, side)], second[_kept(len(second), of_second, side)]


def _kept(length: int, count: int, side: Side) -> slice:
    """The `count` items that stay when a list is cut on one side."""
    return slice(count) if side == "right" else slice(length - count, None)


def _add_bos_and_eos(core: Core, ids: list[int]) -> list[int]:
    """Adds BOS and EOS to the list, in place."""
    ids[:0] = core.pipeline.prefix_ids
    ids += core.pipeline.suffix_ids
    return ids
