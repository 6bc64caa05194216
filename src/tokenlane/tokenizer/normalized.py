"""A text as a pipeline's normalizer rewrites it, with the character that each byte came from.

Only what changes characters is applied, such as lower case and NFKC. Spaces that a pipeline adds,
trims or collapses stay as they are in the text.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tokenlane.model import components
from tokenlane.model.byte_level import ALPHABET
from tokenlane.model.pipeline import Component, Pipeline, steps
from tokenlane.tokenizer.backends import open_backend
from tokenlane.tokenizer.literals import any_of

# Besides marks, these join the character before them: the two joiners, the vowels and finals of
# Hangul, and the half-width voicing signs of katakana.
_JOINS = re.compile("[\u200c\u200d\u1160-\u11ff\uff9e\uff9f]")
_TRIM = {"Regex": r"\A | \z"}


class Normalized(NamedTuple):
    data: bytes
    # For each byte, and for the end, the index of its character in the original text.
    char_at: Sequence[int]

    def without(self, dropped: bytes) -> "Normalized":
        data = self.data.translate(None, dropped)
        if data == self.data:
            return self
        kept = [self.char_at[at] for at, byte in enumerate(self.data) if byte not in dropped]
        return Normalized(data, [*kept, self.char_at[-1]])


class Normalizer:
    def __init__(self, pipeline: Pipeline) -> None:
        rewrites = list(filter(_changes_characters, steps(pipeline.normalizer)))
        patterns = (step["pattern"].get("String", "") for step in rewrites if "pattern" in step)
        # Strings that the normalizer reads as one, such as two backticks that become a quote.
        self._phrases = {"\r\n", *filter(None, patterns)}
        # tokenizers 1.x never shows normalized text, but a tokenizer whose ids are bytes spells it.
        speller = Pipeline(
            model=components.model(
                "BPE", vocab={letter: byte for byte, letter in enumerate(ALPHABET)}, merges=[]
            ),
            normalizer=components.sequence("normalizers", rewrites),
            pre_tokenizer=components.byte_level(use_regex=False),
        )
        self._speller = open_backend(speller, "tokenizers") if rewrites else None

    def normalize(self, text: str, verbatim: Iterable[str]) -> Normalized:
        """`verbatim` has the added tokens that are matched before the normalizer runs."""
        data = text.encode()
        if self._rewrite(text) == data:
            return Normalized(data, _char_indices(text))
        known = {token: (token.encode(), _char_indices(token)[:-1]) for token in verbatim}
        wholes = re.compile(any_of([*known, *self._phrases]))
        parts = []
        char_at: list[int] = []
        for start, cluster in _clusters(text, wholes):
            if cluster not in known:
                known[cluster] = self._rewrite_cluster(cluster)
            part, indices = known[cluster]
            parts.append(part)
            char_at += [start + index for index in indices]
        return Normalized(b"".join(parts), [*char_at, len(text)])

    def _rewrite(self, text: str) -> bytes:
        return bytes(self._speller.encode(text, "none")) if self._speller else text.encode()

    def _rewrite_cluster(self, cluster: str) -> tuple[bytes, Sequence[int]]:
        data = self._rewrite(cluster)
        each = [self._rewrite(char) for char in cluster]
        if b"".join(each) == data:
            return data, [index for index, part in enumerate(each) for _ in part]
        # Characters were composed or reordered, so they are paired off in order.
        return data, [min(index, len(cluster) - 1) for index in _char_indices(data.decode())[:-1]]


def _changes_characters(step: Component) -> bool:
    if step["type"] == "Replace":
        return step["content"] not in (" ", components.SPACE) and step["pattern"] != _TRIM
    return step["type"] not in ("Prepend", "Strip", "ByteLevel")


def _clusters(text: str, wholes: re.Pattern[str]) -> Iterator[tuple[int, str]]:
    """The smallest parts that can be normalized alone, each with its position."""
    start = 0
    while start < len(text):
        if whole := wholes.match(text, start):
            end = whole.end()
        else:
            end = start + 1
            while end < len(text) and _joins_previous(text[end]):
                end += 1
        yield start, text[start:end]
        start = end


def _joins_previous(char: str) -> bool:
    return not char.isascii() and (unicodedata.category(char)[0] == "M" or bool(_JOINS.match(char)))


def _char_indices(text: str) -> Sequence[int]:
    if text.isascii():
        return range(len(text) + 1)
    return [*(index for index, char in enumerate(text) for _ in char.encode()), len(text)]
