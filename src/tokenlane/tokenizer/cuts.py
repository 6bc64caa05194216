"""Places where a text can be cut without changing its ids.

At such a cut, the ids before it do not depend on the text after it, and the ids after it depend
only on the one letter before it. A pipeline has cuts only if its structure proves this.
"""

import re

from tokenlane.model.pipeline import Component, Pipeline, steps
from tokenlane.tokenizer.literals import any_of
from tokenlane.tokenizer.split_patterns import ends_words, is_known_step

# Letters that stay letters under every normal form: Latin, Greek, Cyrillic, kana, Han, Hangul.
_LETTER = "[A-Za-zà-öα-ωа-яぁ-ゖァ-ヺ一-龥가-힣]"
_BEFORE_SPACE = f"{_LETTER}(?= {_LETTER})"
_AFTER_WORD = f'{_LETTER}(?=[ \n,.:;"，。、])'

_UNICODE_NORMALIZERS = {"NFC", "NFKC", "Lowercase"}
_LOCAL_NORMALIZERS = _UNICODE_NORMALIZERS | {
    *("NFD", "NFKD", "StripAccents", "BertNormalizer", "Precompiled", "Prepend", "Strip")
}
_SPACE_SPLITTERS = {"WhitespaceSplit", "Whitespace", "BertPreTokenizer"}


class Cuts:
    def __init__(self, pipeline: Pipeline) -> None:
        pattern = _cut_pattern(pipeline)
        self._pattern = re.compile(pattern) if pattern else None
        contents = [token.content for token in pipeline.added_tokens]
        # A cut always follows a letter. So it can disturb only an added token in which a word ends,
        # or one that must be a whole word.
        risky = [
            token.content
            for token in pipeline.added_tokens
            if token.single_word or re.search(f"{_LETTER}([\\W]|$)", token.content)
        ]
        self._added = re.compile(any_of(risky))
        self._reach = max(map(len, contents), default=0) + 1

    def find(self, text: str, start: int, end: int) -> int | None:
        """The first cut in `text[start:end]`, as the position of the character after it."""
        if self._pattern is None:
            return None
        for match in self._pattern.finditer(text, start, end):
            cut = match.end()
            if not self._added.search(text, max(cut - self._reach, 0), cut + self._reach):
                return cut
        return None


def _cut_pattern(pipeline: Pipeline) -> str | None:
    """A pattern for the letter before a cut. None if this pipeline has no safe cuts."""
    normalizers = list(steps(pipeline.normalizer))
    splits = list(steps(pipeline.pre_tokenizer))
    if normalizers and any(
        # Such a token is matched after normalization, so `find` could not see it and avoid it.
        token.normalized and (token.rstrip or re.search(r'\w[\s,.:;"，。、▁]', token.content))
        for token in pipeline.added_tokens
    ):
        return None
    if all(map(is_known_step, splits)) and any(map(ends_words, splits)):
        plain = all(step["type"] in _UNICODE_NORMALIZERS for step in normalizers)
        return _AFTER_WORD if plain else None
    kinds = {step["type"] for step in splits}
    if not all(map(_is_local, normalizers)) or not kinds <= _SPACE_SPLITTERS | {"Metaspace"}:
        return None
    rewrites_spaces = any(step.get("pattern") == {"String": " "} for step in normalizers)
    if kinds & _SPACE_SPLITTERS:
        return None if rewrites_spaces else _BEFORE_SPACE
    if any(step.get("split", True) for step in splits) or _never_merges_over_space(pipeline):
        return _BEFORE_SPACE
    return None


def _is_local(normalizer: Component) -> bool:
    """Whether it changes each word without regard to the words around it."""
    if normalizer["type"] == "Replace":
        spaces = normalizer["pattern"] in ({"String": " "}, {"Regex": " {2,}"})
        return spaces and normalizer["content"] in ("▁", " ")
    return normalizer["type"] in _LOCAL_NORMALIZERS


def _never_merges_over_space(pipeline: Pipeline) -> bool:
    """SentencePiece BPE takes a text as one word, but usually has no token that spans a space."""
    settings = pipeline.settings()
    if settings.type != "BPE" or settings.ignore_merges:
        return False
    if settings.continuing_subword_prefix or settings.end_of_word_suffix:
        return False
    vocab = pipeline.vocab()
    return "▁" in vocab and not re.search(r"\w[ ▁]", "\0".join(vocab))
