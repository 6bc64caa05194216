"""A shortcut: the ids of whole messages, found by the text that a template wrote.

Searching all of a long prompt for its added tokens costs more than the template does. But a
template writes its text in parts, and usually opens a part with a message's first token. The text
from one such part to the next is a chunk. Its ids depend on nothing else, so they are cached.
"""

import re
from itertools import compress, count, pairwise, repeat
from operator import not_

from tokenlane.chat.guard import Guard
from tokenlane.chat.segments import Job, Segmenter, SegmentStore
from tokenlane.id_runs import Run, merged
from tokenlane.tokenizer.literals import any_of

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
