"""A rendered prompt to ids, a segment at a time.

Backends find added tokens first and encode each gap between them alone. So where the same split
can be made here, a gap's ids depend on nothing but its text, and can be cached.
`chunks.py` spares a prompt most of this work.
"""

import re
from array import array
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from itertools import compress, count, pairwise, repeat
from operator import not_
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tokenlane.chat.cache import Cache
from tokenlane.chat.encoding.guard import Guard
from tokenlane.chat.encoding.hazards import find_hazard
from tokenlane.model.load import Model
from tokenlane.model.pipeline import AddedToken, Component, steps
from tokenlane.once import Once
from tokenlane.prompt import Run, json_of, merged
from tokenlane.tokenizer.checks import WHITESPACE
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.literals import any_of

_EMPTY = Run.of(())
_FEW_IDS = 128
# tokenizers 1.x encodes a prompt of so many characters sooner than its parts are looked up.
_SHORT_CHARS = 512
# A message's frame has at most four added tokens, and so much other text, such as its role.
_MOST_PIECES = 9
_FRAME_CHARS = 16


class SegmentStore:
    """The cache, and what it needs to know of one tokenizer. Templates share it."""

    def __init__(self, core: Core, max_bytes: int) -> None:
        self.hazard = find_hazard(core.pipeline)
        self.cache = Cache(max_bytes) if max_bytes and not self.hazard else None
        self.hits = self.misses = 0
        # Cached ids share these int objects, which would otherwise take 32 bytes each.
        self._ints = Once(lambda: list(range(core.vocab_size)))
        # With Metaspace's scheme "first", only the start of the whole text gains a space. The gaps
        # after the first are encoded alone, so they need a pipeline that adds none.
        later = replace(core.pipeline, pre_tokenizer=_never_prepending(core.pipeline.pre_tokenizer))
        differs = later.pre_tokenizer != core.pipeline.pre_tokenizer
        self.first_gap_differs = differs
        self.later_core = Once(
            lambda: Core(Model(core.info, later), core.backend_choice) if differs else core
        )

    def compact(self, ids: list[int], job: "Job") -> Run:
        """A run that is small enough to keep."""
        if not job.wants_numbers:
            return Run(json_of(ids), len(ids))
        # Shared int objects are quick to copy into a prompt's list, but slow to look up here. That
        # pays only for a long gap.
        if len(ids) < _FEW_IDS:
            return Run(json_of(ids), len(ids), array("I", ids))
        return Run(json_of(ids), len(ids), tuple(map(self._ints().__getitem__, ids)))


class Job(Struct, frozen=True):
    """How one prompt is encoded."""

    # Whether no gap may encode to a control token.
    protect: bool = False
    salt: str | None = None
    # Whether its ids will be read as numbers, and not only passed on as JSON.
    wants_numbers: bool = True


class Segmenter:
    def __init__(self, core: Core, store: SegmentStore, control: frozenset[str]) -> None:
        self._core = core
        self._store = store
        self.too_short_to_cache = _SHORT_CHARS if core.backend.name == "tokenizers-1" else 0
        normalizes = any(steps(core.pipeline.normalizer))
        self._tokens = {
            token.content: token
            for token in core.added.values()
            if token.content in control or not (token.normalized and normalizes)
        }
        self._runs = {content: Run.of((token.id,)) for content, token in self._tokens.items()}
        self._splitter = re.compile(f"({any_of(self._tokens)})")
        self._strips = any(token.lstrip or token.rstrip for token in self._tokens.values())
        settings = core.pipeline.settings()
        # Honest text can encode to the unknown token, so that special token is not guarded.
        self._unknown_id = core.id_of(settings.unk_token) if settings.unk_token else settings.unk_id
        self._control_ids = {core.added_ids[marker] for marker in control} - {self._unknown_id}
        # A normalizer can make a marker out of other text, as can a model that has it as a word.
        self._text_can_be_control = bool(store.hazard) or any(
            map(core.is_in_model, self._control_ids)
        )

    def encode(self, text: str, forged: Sequence[int], job: Job) -> list[Run]:
        """`forged` holds the positions of a caller's characters, which no marker may cover."""
        skips_cache = not self._store.cache or len(text) <= self.too_short_to_cache
        # With nothing to cache or to escape, the backend can take the text whole.
        if skips_cache and not forged and (ids := self._encode_whole(text, job)):
            return [Run.of(ids)]
        pieces = self._split(text, forged)
        gaps = pieces[::2]
        markers = pieces[1::2]
        if self._strips:
            _strip_gaps(gaps, [self._tokens[marker] for marker in markers])
        runs: list[Run] = [_EMPTY] * len(pieces)
        runs[1::2] = map(self._runs.__getitem__, markers)
        runs[::2] = self._encode_gaps(gaps, job, bool(forged))
        return runs

    def encode_message(self, text: str, job: Job) -> Run | None:
        """For a text with no forged marker that is one gap in a small frame. None for any other."""
        pieces = self._splitter.split(text)
        if len(pieces) > _MOST_PIECES:
            return None
        if sum(sorted(map(len, pieces[::2]))[:-1]) > _FRAME_CHARS:
            return None
        ids = self._encode_whole(text, job)
        return self._store.compact(ids, job) if ids else None

    def chunk_openers(self) -> list[str]:
        """The added tokens before which a text can always be cut, and each side encoded alone."""
        if not self._store.cache:
            return []
        tokens = self._tokens
        # No token that begins earlier can reach into one whose first character is inside none.
        unsafe = {char for content in tokens for char in content[1:]}
        unsafe |= {content[0] for content, token in tokens.items() if token.lstrip}
        return [content for content in tokens if content[0] not in unsafe]

    def _encode_whole(self, text: str, job: Job) -> list[int] | None:
        """None if the backend finds more control tokens than the template wrote."""
        text.encode()  # Raises for half a surrogate pair.
        ids = self._core.encode(text)
        if job.protect and self._text_can_be_control:
            markers = self._splitter.findall(text)
            written = sum(self._tokens[marker].id in self._control_ids for marker in markers)
            if sum(map(self._control_ids.__contains__, ids)) > written:
                return None
        self._store.misses += bool(self._store.cache)
        return ids

    def _split(self, text: str, forged: Sequence[int]) -> list[str]:
        """The text as a gap, an added token, a gap and so on. A forged marker stays in its gap."""
        if not forged:
            return self._splitter.split(text)
        pieces: list[str] = []
        gap_start = at = 0
        while found := self._splitter.search(text, at):
            start, end = found.span()
            covers_forged = bisect_left(forged, start) < bisect_left(forged, end)
            if covers_forged and self._is_control(found[0]):
                at = start + 1
            else:
                pieces += text[gap_start:start], found[0]
                gap_start = at = end
        return [*pieces, text[gap_start:]]

    def _is_control(self, content: str) -> bool:
        token = self._tokens[content]
        return token.special or token.id in self._control_ids

    def _encode_gaps(self, gaps: list[str], job: Job, has_forged: bool) -> list[Run]:
        store = self._store
        cache = store.cache
        salt = job.salt
        keys: Sequence[Hashable] = gaps if salt is None else [(salt, gap) for gap in gaps]
        if store.first_gap_differs:
            keys = [(salt, gaps[0], "first"), *keys[1:]]
        runs: list[Any] = cache.get_many(keys) if cache else [None] * len(gaps)
        # A gap can come twice, and the cache need not take it.
        encoded: dict[Hashable, Run] = {}
        # This loops over only the gaps that were not found, which in a long chat are few.
        for index in list(compress(count(), map(not_, runs))):
            key = keys[index]
            if key not in encoded:
                ids, is_plain = self._encode_gap(gaps[index], index == 0, job.protect, has_forged)
                if cache and is_plain:
                    encoded[key] = store.compact(ids, job)
                    cache.put(key, encoded[key])
                else:
                    encoded[key] = Run.of(ids)
            runs[index] = encoded[key]
        if cache:
            store.hits += len(gaps) - len(encoded)
            store.misses += len(encoded)
        return runs

    def _encode_gap(
        self, gap: str, is_first: bool, protect: bool, has_forged: bool
    ) -> tuple[list[int], bool]:
        """The ids, and whether they are the same with and without protection."""
        core = self._core if is_first else self._store.later_core()
        gap.encode()  # Raises for half a surrogate pair, which no cached gap can hold.
        # Any marker still in a gap is the caller's.
        ids = core.encode(gap, "none" if has_forged and self._splitter.search(gap) else "all")
        if not self._text_can_be_control or self._control_ids.isdisjoint(ids):
            return ids, True
        return self._spelled_out(core.encode(gap, "none")) if protect else ids, False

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


# A chunk of more runs is likely a whole history in one part, which changes with each turn.
_MOST_RUNS = 128


class Chunker:
    def __init__(self, segmenter: Segmenter, store: SegmentStore, key: object) -> None:
        """`key` stands for the segmenter's markers in the cache."""
        self._segmenter = segmenter
        self._store = store
        self._key = key
        openers = segmenter.chunk_openers()
        self.is_usable = bool(openers)
        self._opens = re.compile(any_of(openers)).match

    def encode(self, parts: list[str], guard: Guard, job: Job) -> list[Run]:
        """The parts may have the guard's tags in them."""
        cache = self._store.cache
        assert cache
        chunks = self._chunks(parts, guard.tag)
        keys = list(zip(repeat(self._key), repeat(job.salt), repeat(job.protect), chunks))
        runs = cache.get_many(keys)
        missing = list(compress(count(), map(not_, runs)))
        self._store.hits += len(runs) - len(missing)
        for index in missing:
            text, forged = guard.untag(chunks[index])
            run = None if forged else self._segmenter.encode_message(text, job)
            if run is None:
                own = self._segmenter.encode(text, forged, job)
                run = merged(own)
                # A tag is never the same again, so then the gaps are all that is worth keeping.
                if forged or len(own) > _MOST_RUNS:
                    runs[index] = run
                    continue
            runs[index] = run
            cache.put(keys[index], run)
        return runs

    def _chunks(self, parts: list[str], tag: str) -> list[str]:
        starts = list(compress(count(), map(self._opens, parts)))
        if tag:
            # The token at the start of such a part may be the caller's text.
            starts = [start for start in starts if tag not in parts[start]]
        bounds = [*starts, len(parts)] if starts[:1] == [0] else [0, *starts, len(parts)]
        return ["".join(parts[start:end]) for start, end in pairwise(bounds)]
