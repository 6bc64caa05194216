"""Marker tokens as single characters, so that one text scanner also matches by id.

Decoded text never holds a surrogate. So a surrogate can stand in for a sampled marker token, and
no spelled-out copy of that token can pass for it. Text that may hold stand-ins is "raw", and is
spelled out before a caller sees it.
"""

import re
from collections.abc import Iterable

from tokenlane.model.pipeline import AddedToken
from tokenlane.tokenizer.literals import any_of

# Only low surrogates are used. Two in a row never make a pair, so raw text survives JSON.
CODES = range(0xDC00, 0xDFFF)
# The same, for use inside a character class.
STAND_INS = "\udc00-\udffe"
# This stands in for a special token that is left out. It has no text, but it ends a name.
GAP = "\udfff"
# A model can also write a surrogate as a JSON escape. It must not reach a caller.
_STRAYS = dict.fromkeys(range(0xD800, 0xE000), "\ufffd") | {ord(GAP): ""}


class StandIns:
    """The stand-ins of the added tokens that a format's markers are made of."""

    def __init__(self, added_tokens: Iterable[AddedToken], markers: Iterable[str]) -> None:
        listed = " ".join(markers)
        tokens = [token for token in added_tokens if is_part_of(token, listed)]
        codes = list(zip(CODES, tokens, strict=False))
        self.by_id = {token.id: chr(code) for code, token in codes}
        self._by_content = {token.content: chr(code) for code, token in codes}
        self._contents = re.compile(any_of(self._by_content))
        self._spellings = _STRAYS | {code: token.content for code, token in codes}
        skipped = {code: "" for code, token in codes if token.special}
        self._plain_spellings = self._spellings | skipped

    def as_sampled(self, marker: str) -> str:
        """A format's marker as it looks when its tokens are sampled."""
        return self._contents.sub(lambda found: self._by_content[found[0]], marker)

    def spell(self, raw: str, skip_special_tokens: bool = False) -> str:
        if raw.isascii():
            return raw
        return raw.translate(self._plain_spellings if skip_special_tokens else self._spellings)


def is_part_of(token: AddedToken, markers: str) -> bool:
    """A token with whitespace in it is never a marker, since whitespace in one is optional."""
    return token.content in markers and token.content.split() == [token.content]
