"""A shortcut for long prompts: the ids of whole messages, found by the text that a template wrote.

Searching all of a long prompt for its added tokens costs more than the template does. But a
template writes its text in parts, and usually opens a part with a message's first token. The text
from one such part to the next is a chunk. Its ids depend on nothing else, so they are cached.
"""

import re
from collections.abc import Hashable
from itertools import compress, count, pairwise
from operator import not_

from tokenlane.chat.guard import Guard
from tokenlane.chat.segments import Job, Segmenter, SegmentStore
from tokenlane.id_runs import Run, merged
from tokenlane.tokenizer.literals import any_of

# A shorter prompt is split sooner than it is cut into chunks.
WORTH_CHUNKING = 4096
# A chunk of more runs is likely a whole history in one part, which changes with each turn.
_MOST_RUNS = 128
# A gap that is all of its chunk but for so many characters is not cached a second time.
_FRAME_CHARS = 80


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
        owner = (self._key, job.salt, job.protect)
        keys: list[Hashable] = [(owner, chunk) for chunk in chunks]
        runs = cache.get_many(keys)
        missing = list(compress(count(), map(not_, runs)))
        self._store.hits += len(runs) - len(missing)
        for index in missing:
            chunk = chunks[index]
            text, forged = guard.untag(chunk)
            # A tag is never the same again, so then the gaps are all that is worth keeping.
            is_lasting = len(text) == len(chunk)
            most_kept = len(chunk) - _FRAME_CHARS if is_lasting else len(chunk)
            own = self._segmenter.encode(text, forged, job, max(most_kept, _FRAME_CHARS))
            runs[index] = merged(own)
            if is_lasting and len(own) <= _MOST_RUNS:
                cache.put(keys[index], runs[index])
        return runs

    def _chunks(self, parts: list[str], tag: str) -> list[str]:
        starts = list(compress(count(), map(self._opens, parts)))
        if tag:
            # The token at the start of such a part may be the caller's text.
            starts = [start for start in starts if tag not in parts[start]]
        bounds = [0, *starts, len(parts)]
        return ["".join(parts[start:end]) for start, end in pairwise(bounds)]
