"""A rendered prompt to ids, a segment at a time.

Backends find added tokens first, and encode alone each gap that lies between two of them. So a
text can be cut at its added tokens, and the ids of each segment depend on nothing else. They are
cached by its text.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Container, Hashable, Sequence
from itertools import compress, count, pairwise
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tokenlane.chat.cache import NO_CACHE, Cache, SaltedCache, new_kind
from tokenlane.chat.encoding.hazards import find_hazard
from tokenlane.model.load import Model
from tokenlane.model.pipeline import AddedToken, Component, steps
from tokenlane.once import Once
from tokenlane.prompt import Run, join_ids
from tokenlane.tokenizer.backends import Match
from tokenlane.tokenizer.checks import WHITESPACE
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.literals import any_of

# tokenizers 1.x encodes a prompt of so many characters sooner than its segments are looked up.
_SHORT_CHARS = 512


class Caller(Struct, frozen=True):
    """What matters of a text's caller when it is encoded."""

    cache: SaltedCache
    # Whether no gap may encode to a control token.
    protect: bool
    # Whether it reads the ids as numbers, and does not only pass them on as JSON.
    reads_numbers: bool = True


class SegmentStore:
    """The cache, and what it needs to know of one tokenizer. Templates share it."""

    def __init__(self, core: Core, max_bytes: int) -> None:
        self.hazard = find_hazard(core.pipeline)
        self.cache = Cache(0 if self.hazard else max_bytes)
        self.hits = 0
        self.misses = 0
        # Cached ids share these int objects, which would otherwise take 32 bytes each.
        self._ints = Once(lambda: list(range(core.vocab_size)))
        # With Metaspace's scheme "first", only the start of the whole text gains a space. Later
        # gaps are encoded alone, so they need a pipeline that adds none.
        later = replace(core.pipeline, pre_tokenizer=_never_prepending(core.pipeline.pre_tokenizer))
        differs = later.pre_tokenizer != core.pipeline.pre_tokenizer
        self.first_gap_differs = differs
        self.later_core = Once(
            lambda: Core(Model(core.info, later), core.backend_choice) if differs else core
        )

    def compact(self, ids: list[int], caller: Caller) -> Run:
        """A run that is small enough to keep."""
        numbers = tuple(map(self._ints().__getitem__, ids)) if caller.reads_numbers else None
        return Run(Run.of(ids).json, len(ids), numbers)

    def count(self, hits: int, misses: int) -> None:
        if self.cache.max_bytes:
            self.hits += hits
            self.misses += misses


class Segmenter:
    def __init__(
        self,
        core: Core,
        store: SegmentStore,
        control: frozenset[str],
        in_turns: Container[str] = (),
    ) -> None:
        """The tokens `in_turns` open no turn. With no cut there, a message takes one look-up."""
        self._core = core
        self._store = store
        self._kind = new_kind()
        self._too_short = _SHORT_CHARS if core.backend.name == "tokenizers-1" else 0
        normalizes = any(steps(core.pipeline.normalizer))
        self._tokens = {
            token.content: token
            for token in core.added.values()
            if token.content in control or not (token.normalized and normalizes)
        }
        self._runs = {content: Run.of((token.id,)) for content, token in self._tokens.items()}
        self._splitter = re.compile(f"({any_of(self._tokens)})")
        self._strips = any(token.lstrip or token.rstrip for token in self._tokens.values())
        openers = [content for content in _openers(self._tokens) if content not in in_turns]
        self._opens_a_segment = re.compile(any_of(openers)).match
        settings = core.pipeline.settings()
        # Honest text can encode to the unknown token, so that special token is not guarded.
        self._unknown_id = core.id_of(settings.unk_token) if settings.unk_token else settings.unk_id
        self._control_ids = {core.added_ids[marker] for marker in control} - {self._unknown_id}
        # A normalizer can make a marker out of other text, as can a model that has it as a word.
        self._text_can_be_control = bool(store.hazard) or any(
            map(core.is_in_model, self._control_ids)
        )

    def encode_pieces(self, pieces: list[str], message_count: int, caller: Caller) -> list[Run]:
        """As `encode`, for the pieces in which a template wrote a text with no forged marker.

        Searching all of a long prompt for its added tokens costs more than the template does. But
        most templates open a piece with each message's first token, which gives the cuts for free.
        """
        if not self._is_worth_caching(sum(map(len, pieces))):
            return self.encode("".join(pieces), (), caller)
        # Most pieces are the template's own few, so each is tested only once.
        opening = set(filter(self._opens_a_segment, set(pieces)))
        starts = list(compress(count(), map(opening.__contains__, pieces)))
        if 2 * len(starts) <= message_count:
            return self.encode("".join(pieces), (), caller)
        bounds = [0, *filter(None, starts), len(pieces)]
        # The pieces are not joined, since the long ones know their hashes from earlier turns.
        whole = tuple(pieces)
        segments = [whole[start:end] for start, end in pairwise(bounds)]

        def encode_segment(index: int) -> list[int]:
            text = "".join(segments[index])
            ids = self._encode_whole(text, caller.protect)
            return ids or join_ids(self.encode(text, (), Caller(NO_CACHE, caller.protect)))

        return self._cached("message", segments, encode_segment, caller)

    def encode(self, text: str, forged: Sequence[int], caller: Caller) -> list[Run]:
        """`forged` holds the positions of a caller's characters, which no marker may cover."""
        # With nothing to cache or to escape, the backend can take the text whole.
        is_whole = not (forged or self._is_worth_caching(len(text)))
        if is_whole and (ids := self._encode_whole(text, caller.protect)):
            self._store.count(hits=0, misses=1)
            return [Run.of(ids)]
        split = self._split(text, forged)
        gaps = split[::2]
        markers = split[1::2]
        if self._strips:
            _strip_gaps(gaps, [self._tokens[marker] for marker in markers])
        keys: list[Hashable] = list(gaps)
        if self._store.first_gap_differs:
            keys[0] = gaps[0].encode()  # As bytes, it equals no later gap.

        def encode_gap(index: int) -> list[int]:
            return self._encode_gap(gaps[index], index == 0, caller.protect, bool(forged))

        runs: list[Any] = split
        runs[1::2] = map(self._runs.__getitem__, markers)
        runs[::2] = self._cached("gap", keys, encode_gap, caller)
        return runs

    def _is_worth_caching(self, chars: int) -> bool:
        return self._store.cache.max_bytes > 0 and chars > self._too_short

    def _cached(
        self,
        kind: str,
        keys: Sequence[Hashable],
        encode: Callable[[int], list[int]],
        caller: Caller,
    ) -> list[Run]:
        """Kinds share no entry: a marker in a gap is text, and one in a message is a token."""
        missed = []

        def make(index: int) -> Run:
            missed.append(index)
            return self._store.compact(encode(index), caller)

        runs = caller.cache.each(f"{self._kind} {kind} {caller.protect}", keys, make)
        self._store.count(hits=len(runs) - len(missed), misses=len(missed))
        return runs

    def _encode_whole(self, text: str, protect: bool) -> list[int] | None:
        """None if the backend finds more control tokens than the template wrote."""
        ids = _encode(self._core, text, "all")
        if protect and self._text_can_be_control:
            markers = self._splitter.findall(text)
            written = sum(self._tokens[marker].id in self._control_ids for marker in markers)
            if sum(map(self._control_ids.__contains__, ids)) > written:
                return None
        return ids

    def _split(self, text: str, forged: Sequence[int]) -> list[str]:
        """Gaps and added tokens by turns. A forged marker stays inside its gap."""
        if not forged:
            return self._splitter.split(text)
        split: list[str] = []
        gap_start = at = 0
        while found := self._splitter.search(text, at):
            start, end = found.span()
            covers_forged = bisect_left(forged, start) < bisect_left(forged, end)
            if covers_forged and self._is_control(found[0]):
                at = start + 1
            else:
                split += text[gap_start:start], found[0]
                gap_start = at = end
        return [*split, text[gap_start:]]

    def _is_control(self, content: str) -> bool:
        token = self._tokens[content]
        return token.special or token.id in self._control_ids

    def _encode_gap(self, gap: str, is_first: bool, protect: bool, has_forged: bool) -> list[int]:
        core = self._core if is_first else self._store.later_core()
        # Any marker still in a gap is the caller's.
        ids = _encode(core, gap, "none" if has_forged and self._splitter.search(gap) else "all")
        if protect and self._text_can_be_control and not self._control_ids.isdisjoint(ids):
            return self._spelled_out(core.encode(gap, "none"))
        return ids

    def _spelled_out(self, ids: list[int]) -> list[int]:
        """The ids with each control token replaced by the ids of its characters."""
        core = self._core
        safe = []
        for token_id in ids:
            if token_id not in self._control_ids:
                safe.append(token_id)
                continue
            for char_id in map(core.id_of, core.spelling(token_id)):
                if char_id is not None and char_id not in self._control_ids:
                    safe.append(char_id)
                elif self._unknown_id is not None:
                    safe.append(self._unknown_id)
        return safe


def _encode(core: Core, text: str, match: Match) -> list[int]:
    """Raises `UnicodeEncodeError` for half a surrogate pair."""
    try:
        return core.encode(text, match)
    except Exception:
        text.encode()  # Each backend refuses such a text, with an error of its own.
        raise


def _openers(tokens: dict[str, AddedToken]) -> list[str]:
    """The added tokens before which a text can always be cut, and each side encoded alone."""
    # No token that begins earlier can reach into one whose first character is inside none.
    unsafe = {char for content in tokens for char in content[1:]}
    unsafe |= {content[0] for content, token in tokens.items() if token.lstrip}
    return [content for content in tokens if content[0] not in unsafe]


def _strip_gaps(gaps: list[str], tokens: list[AddedToken]) -> None:
    for index, token in enumerate(tokens):
        if token.lstrip:
            gaps[index] = gaps[index].rstrip(WHITESPACE)
        if token.rstrip:
            gaps[index + 1] = gaps[index + 1].lstrip(WHITESPACE)


def _never_prepending(step: Component | None) -> Component | None:
    if step and step["type"] == "Sequence":
        return step | {"pretokenizers": list(map(_never_prepending, step["pretokenizers"]))}
    if step and step.get("prepend_scheme") == "first":
        return step | {"prepend_scheme": "never"}
    return step
