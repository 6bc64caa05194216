"""Marker tokens as single characters, so that one text scanner also matches by id.

Decoded text never holds a surrogate. So a surrogate can stand for a sampled marker token, and
no spelled-out copy of that token can pass for it. Text with such stand-ins is "marked".
"""

import re
from collections.abc import Iterable

from tokenlane.model.pipeline import AddedToken
from tokenlane.tokenizer.literals import any_of

# Low surrogates only: two in a row never make a pair, so marked text survives JSON.
_STAND_INS = range(0xDC00, 0xDFFF)
# The same, for use inside a character class.
MARKS = "\udc00-\udffe"
# A special token that is left out. It has no text, but it ends a name.
GAP = "\udfff"
# A model can also write a surrogate as a JSON escape. It must not reach a caller.
_STRAYS = dict.fromkeys(range(0xD800, 0xE000), "\ufffd") | {ord(GAP): ""}


class Marks:
    def __init__(self, added_tokens: Iterable[AddedToken], markers: Iterable[str]) -> None:
        listed = " ".join(markers)
        tokens = [
            t for t in added_tokens if t.content in listed and t.content.split() == [t.content]
        ]
        codes = list(zip(_STAND_INS, tokens, strict=False))
        self.by_id = {token.id: chr(code) for code, token in codes}
        self._by_content = {token.content: chr(code) for code, token in codes}
        self._contents = re.compile(any_of(self._by_content))
        self._spellings = _STRAYS | {code: token.content for code, token in codes}
        self._plain_spellings = self._spellings | {code: "" for code, t in codes if t.special}

    def mark(self, marker: str) -> str:
        """A format's marker as it looks when its tokens are sampled."""
        return self._contents.sub(lambda found: self._by_content[found[0]], marker)

    def spell(self, text: str, skip_special_tokens: bool = False) -> str:
        if text.isascii():
            return text
        return text.translate(self._plain_spellings if skip_special_tokens else self._spellings)
