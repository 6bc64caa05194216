"""A list of scored pieces to a pipeline. SentencePiece and GGUF files both hold such a list."""

import base64
import re
import struct
from dataclasses import dataclass
from functools import cached_property

from tokenlane.errors import LoadError
from tokenlane.model import components
from tokenlane.model.components import SPACE
from tokenlane.model.pipeline import AddedToken, Component, Pipeline

# The kinds of piece, which both formats number alike.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
MARKER = re.compile(r"<[^ ]+>|\[[^ ]+\]")
# The work of deriving merges is the sum of the squares of the pieces' lengths. A real vocabulary of
# 262,000 pieces needs an eighth of this.
MAX_MERGE_WORK = 2**27


@dataclass(frozen=True)
class Pieces:
    """Each list is indexed by token id. `origin` names the file in errors."""

    origin: str
    spellings: list[str]
    kinds: list[int]
    scores: list[float]

    @cached_property
    def ids(self) -> dict[str, int]:
        ids = dict(zip(self.spellings, range(len(self.spellings)), strict=True))
        if len(ids) < len(self.spellings):
            twice = next(text for i, text in enumerate(self.spellings) if ids[text] != i)
            raise self.corrupt(f"it lists the token {twice!r:.60} twice")
        return ids

    def added_tokens(self) -> tuple[AddedToken, ...]:
        return tuple(
            AddedToken(token_id, self.spellings[token_id], special=kind != USER_DEFINED)
            for token_id, kind in enumerate(self.kinds)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        )

    def corrupt(self, cause: str) -> LoadError:
        return corrupt(self.origin, cause)


def corrupt(origin: str, cause: str) -> LoadError:
    return LoadError(f"{origin} has no valid vocabulary: {cause}. Download it again.")


@dataclass(frozen=True, kw_only=True)
class Normalization:
    add_prefix: bool
    collapse_spaces: bool = False
    # SentencePiece's compiled table of replacements, such as NFKC.
    charsmap: bytes = b""
    compose: bool = False


def bpe_pipeline(pieces: Pieces, rules: Normalization, unknown_id: int | None) -> Pipeline:
    return Pipeline(
        model=components.model(
            "BPE",
            vocab=pieces.ids,
            merges=_merges(pieces),
            unk_token=None if unknown_id is None else pieces.spellings[unknown_id],
            fuse_unk=True,
            byte_fallback="<0x0A>" in pieces.ids,
        ),
        added_tokens=pieces.added_tokens(),
        normalizer=_normalizer(pieces, rules),
        decoder=components.spaces_decoder(strip_first=rules.add_prefix),
    )


def unigram_pipeline(pieces: Pieces, rules: Normalization, unknown_id: int | None) -> Pipeline:
    if unknown_id is None:
        raise pieces.corrupt("it has no unknown token")
    # A control token gets a plain space in its spelling. Normalized text holds none, so the model
    # can never match that token.
    vocab = [
        (f" {spelling}", 0.0) if kind in (CONTROL, UNUSED) else (spelling, score)
        for spelling, kind, score in zip(pieces.ids, pieces.kinds, pieces.scores, strict=True)
    ]
    spans_words = any(SPACE in spelling[1:] for spelling, _ in vocab)
    return Pipeline(
        model=components.model(
            "Unigram", vocab=vocab, unk_id=unknown_id, byte_fallback=BYTE in pieces.kinds
        ),
        added_tokens=pieces.added_tokens(),
        normalizer=_normalizer(pieces, rules),
        pre_tokenizer=None if spans_words else components.metaspace("never", split=True),
        decoder=components.spaces_decoder(strip_first=rules.add_prefix),
    )


def _merges(pieces: Pieces) -> list[tuple[str, str]]:
    """Every way to join two pieces into a third, the best result first."""
    if sum(len(spelling) ** 2 for spelling in pieces.spellings) > MAX_MERGE_WORK:
        raise pieces.corrupt("its tokens are absurdly long")
    ids = pieces.ids
    # Among equal scores, as for runs of spaces, the leftmost pair is joined first. So the left
    # side keeps growing, which ranking a longer left side higher reproduces.
    ranked = [
        (-score, -cut, spelling[:cut], spelling[cut:])
        for spelling, kind, score in zip(ids, pieces.kinds, pieces.scores, strict=True)
        if kind not in (UNKNOWN, CONTROL, BYTE)
        for cut in range(1, len(spelling))
        if spelling[:cut] in ids and spelling[cut:] in ids
    ]
    ranked.sort()
    return [(left, right) for _, _, left, right in ranked]


def _normalizer(pieces: Pieces, rules: Normalization) -> Component | None:
    """Metaspace would not do here, since it adds no prefix to a text that starts with a space."""
    parts: list[Component] = [{"type": "NFC"}] if rules.compose else []
    if rules.charsmap:
        if not _is_sound(rules.charsmap):
            raise pieces.corrupt("its normalization table is damaged")
        table = base64.b64encode(rules.charsmap).decode()
        parts.append({"type": "Precompiled", "precompiled_charsmap": table})
    if rules.collapse_spaces:
        parts.append(components.replace(" {2,}", " ", regex=True))
        parts.append(components.replace(r"\A | \z", "", regex=True))
    if rules.add_prefix:
        parts.append({"type": "Prepend", "prepend": SPACE})
    return components.sequence("normalizers", [*parts, components.replace(" ", SPACE)])


def _is_sound(charsmap: bytes) -> bool:
    """tokenizers follows the offsets in this trie unchecked, and would panic in a later encode."""
    size = int.from_bytes(charsmap[:4], "little")
    if not size or size % 1024 or 4 + size > len(charsmap):
        return False
    units = struct.unpack_from(f"<{size // 4}I", charsmap, 4)
    texts = charsmap[4 + size :]
    # The trie is a double array. Bit 31 of a unit makes it a value, and bit 8 says that it has one
    # as a child. The bits from 10 up give the offset of its children, times 256 if bit 9 is set.
    for index, unit in enumerate(units):
        if index and unit >> 31:
            continue
        children = index ^ ((unit >> 10) << ((unit & 512) >> 6))
        if children >= len(units):
            return False
        if unit & 256:
            start = units[children] & 0x7FFFFFFF
            if start >= len(texts) or texts[start] & 0xC0 == 0x80:
                return False
    return True
