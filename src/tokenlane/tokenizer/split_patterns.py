"""The pre-tokenizer steps whose behaviour is known, so that shortcuts can rely on it.

No branch listed here looks behind, and none matches a letter together with a space, a line break
or punctuation after it, an apostrophe aside.
"""

import re

from tokenlane.model.pipeline import Component

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
# The same patterns as llama.cpp runs them. It tells upper from lower case only in ASCII.
_ASCII_UPPER = r"[\p{L}\p{M}&&[^a-z]]"
_ASCII_LOWER = r"[\p{L}\p{M}&&[^A-Z]]"
_ASCII_CONTRACTION = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_ASCII_CASED_WORDS = (
    f"{_LEAD}{_ASCII_UPPER}*{_ASCII_LOWER}+",
    f"{_LEAD}{_ASCII_UPPER}+{_ASCII_LOWER}*",
)
# Kimi's, in which a run of Han characters is a word of its own.
_HAN = r"[\p{Han}]+"
_WORDS_WITHOUT_HAN = tuple(word.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]") for word in _CASED_WORDS)

# A pattern with one of these ends a piece wherever a word ends.
_WORDS = {
    r" ?\p{L}+",
    _LEAD + r"\p{L}+",
    _LEAD + r"[\p{L}\p{M}]+",
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    *_CASED_WORDS,
    *(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS),
    *(f"{word}{_CONTRACTION}?" for word in _WORDS_WITHOUT_HAN),
    *_ASCII_CASED_WORDS,
    *(f"{word}{_ASCII_CONTRACTION}?" for word in _ASCII_CASED_WORDS),
}
_OTHERS = {
    _CONTRACTION,
    _ASCII_CONTRACTION,
    *("'s", "'t", "'re", "'ve", "'m", "'ll", "'d"),
    *(r"\p{N}", r"\p{N}+", r"\p{N}{1,3}", r" ?\p{N}+"),
    r" ?[^\s\p{L}\p{N}]+",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    r" ?[\p{P}\p{S}]+[\r\n]*",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
    _HAN,
    "[一-龥぀-ゟ゠-ヿ]+",
    *(r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
}
# One top-level alternative of a pattern. A bar that is escaped or in brackets does not end it.
_BRANCH = re.compile(r"(?:\\.|\[(?:\\.|[^\\\]])*\]|\([^()]*\)|[^|\\\[])+")


def is_known_step(step: Component) -> bool:
    if step["type"] in ("ByteLevel", "Digits"):
        return True
    branches = _branches(step)
    return bool(branches) and branches <= _WORDS | _OTHERS


def ends_words(step: Component) -> bool:
    """Whether a known step puts a boundary after every word."""
    if step["type"] == "ByteLevel":
        return bool(step.get("use_regex", True))
    return not _branches(step).isdisjoint(_WORDS)


def _branches(step: Component) -> set[str]:
    if step["type"] != "Split" or step["behavior"] != "Isolated" or step["invert"]:
        return set()
    pattern = step["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n")
    return set(_BRANCH.findall(pattern))
