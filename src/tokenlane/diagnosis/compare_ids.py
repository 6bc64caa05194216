"""Where two tokenizers differ: in their vocabularies, and in the ids of a text."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial

from tokenlane.diagnosis.findings import Finding, quote, quote_tokens, shared_length
from tokenlane.errors import LoadError
from tokenlane.model.pipeline import steps
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of

# Texts that different pipelines for one vocabulary are known to encode differently.
TRICKY_TEXTS = (
    "",
    "Hello, world!",
    "a  1",
    " a",
    "in 20480 ways, 3.14, 1234567890, ٣٤٥٦ and ½²",
    "It's, I'LL, don't, We'Re",
    "one\ntwo\r\n\n\tthree  ",
    "def f(x):\n    return x_1 + CamelCase",
    '{"a": [1, -2.5e3]}; //\n/ https://example.com/a?b=c ...!!! $5 <b>',
    "é e\u0301 ﬁ Å\u212b\xa0ß İ Ａ\u3000\u200b\x00\x1c\ufeff\ufffd▁",
    "你好，世界。こんにちは、カタカナ 한글 ไทย Привет",
    "Γειά σου שלום مرحبا नमस्ते বাংলা தமிழ் ქართული አማርኛ Tiếng Việt",
    "🦉 👩‍👧 🇳🇴 ❤️",
    "".join(f"a{space * count}" for space in " \n\t" for count in (*range(1, 9), 16, 33)),
)
# What converters put at the ids between a vocabulary's end and the number of logits.
_PADDING = re.compile(r"\[(PAD|EMPTY_)\d+\]|<\|?(dummy|unused|pad)_?\d+\|?>|")
# llama.cpp's converter makes these control tokens, whatever the original says.
_LOOKS_SPECIAL = re.compile(r"<[|｜].*[|｜]>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
_WORD = re.compile(r"[^\W\d_]+")
_TOKENS_IN_A_TEXT = 64
_FIX = "Convert or copy the tokenizer again from the original."


def compare_vocabularies(
    ours: Tokenizer, theirs: Tokenizer, converted: Tokenizer | None
) -> Finding:
    """`converted` is the one that is a GGUF file, if just one is."""
    topic = "vocabulary"
    differing = []
    for token_id in range(max(ours.vocab_size, theirs.vocab_size)):
        if not _is_same_token(ours, theirs, token_id):
            differing.append(token_id)
    if differing:
        here, there = (quote(_spelling(each, differing[0])) for each in (ours, theirs))
        text = (
            f"It differs at {len(differing):,} of its ids. "
            f"The id {differing[0]} is {here} here, and {there} in the other."
        )
        return Finding("problem", topic, text, _FIX)
    our_specials = _special_ids(ours)
    for token_id in sorted(our_specials ^ _special_ids(theirs)):
        spelling = _spelling(ours, token_id)
        holder = ours if token_id in our_specials else theirs
        is_by_converter = holder is converted and _LOOKS_SPECIAL.fullmatch(spelling)
        if is_by_converter or _PADDING.fullmatch(spelling):
            continue
        where = "here" if holder is ours else "in the other"
        text = (
            f"{quote_tokens(ours, [token_id])} is a special token only {where}, "
            "so only there is it left out of a reply's text."
        )
        return Finding("problem", topic, text, _FIX)
    return Finding("ok", topic, "Both have the same tokens, padding aside.")


def _spelling(tokenizer: Tokenizer, token_id: int) -> str:
    return tokenizer.token(token_id) if token_id < tokenizer.vocab_size else ""


def _is_same_token(ours: Tokenizer, theirs: Tokenizer, token_id: int) -> bool:
    here = _spelling(ours, token_id)
    there = _spelling(theirs, token_id)
    if here == there or (_PADDING.fullmatch(here) and _PADDING.fullmatch(there)):
        return True
    # Two kinds of file may spell the same bytes in different ways.
    try:
        return bool(here and there) and ours.token_bytes(token_id) == theirs.token_bytes(token_id)
    except LoadError:
        return False


def _special_ids(tokenizer: Tokenizer) -> set[int]:
    return {token.id for token in core_of(tokenizer).added.values() if token.special}


def compare_ids(ours: Tokenizer, theirs: Tokenizer, is_converted: bool) -> Finding:
    texts = list(_texts(ours, theirs))
    # These two limits are llama.cpp's, and no conversion avoids them. So they are only noted.
    note = ""
    if is_converted and _composes(ours) != _composes(theirs):
        texts = [unicodedata.normalize("NFC", text) for text in texts]
        note += " Text that is not in NFC is left out: llama.cpp does not normalize it."
    if is_converted and _knows_all_capitals(ours) != _knows_all_capitals(theirs):
        texts = [_WORD.sub(_in_lower_case_unless_ascii, text) for text in texts]
        note += " Capitals in words beyond ASCII are left out: llama.cpp may split there otherwise."

    for adds, sample in ((False, texts), (True, texts[:2])):
        here = ours.encode_batch(sample, add_special_tokens=adds)
        there = theirs.encode_batch(sample, add_special_tokens=adds)
        for text, our_ids, their_ids in zip(sample, here, there, strict=True):
            if our_ids != their_ids:
                return _difference(ours, theirs, text, adds)
    return Finding("ok", "ids", f"Both give the same ids for {len(texts):,} texts.{note}")


def _composes(tokenizer: Tokenizer) -> bool:
    return any(step["type"] == "NFC" for step in steps(core_of(tokenizer).pipeline.normalizer))


def _knows_all_capitals(tokenizer: Tokenizer) -> bool:
    """Whether it splits words by Unicode's upper and lower case."""
    return r"\p{Lu}" in str(core_of(tokenizer).pipeline.pre_tokenizer)


def _in_lower_case_unless_ascii(word: re.Match[str]) -> str:
    if word[0].isascii():
        return word[0]
    return "".join(letter for letter in word[0].lower() if not letter.isupper())


def _texts(ours: Tokenizer, theirs: Tokenizer) -> Iterator[str]:
    yield from TRICKY_TEXTS
    for token in dict.fromkeys([*core_of(ours).added_ids, *core_of(theirs).added_ids]):
        if not _PADDING.fullmatch(token):
            yield f"{token}a {token} b{token}\n{token}{token}"
    # The text of each token tries the merges that lead to it, and neighbours try their order.
    try:
        words = [
            ours.token_bytes(token_id).decode(errors="ignore")
            for token_id in range(ours.vocab_size)
            if token_id not in core_of(ours).added
        ]
    except LoadError:
        return
    for start in range(0, len(words), _TOKENS_IN_A_TEXT):
        some = words[start : start + _TOKENS_IN_A_TEXT]
        yield "\n".join(some)
        yield "".join(some)


def _difference(ours: Tokenizer, theirs: Tokenizer, text: str, adds: bool) -> Finding:
    here = partial(ours.encode, add_special_tokens=adds)
    there = partial(theirs.encode, add_special_tokens=adds)
    text = _shrunk(text, lambda shorter: here(shorter) != there(shorter))
    ids = quote_ids_apart(ours, here(text), theirs, there(text))
    if adds:
        fix = "Give both the same add_bos_token and add_eos_token, and the same BOS and EOS."
        return Finding("problem", "ids", f"With add_special_tokens, {quote(text)} has {ids}.", fix)
    fix = f"{_FIX} In a GGUF file, check tokenizer.ggml.pre and the types of the tokens."
    return Finding("problem", "ids", f"The text {quote(text)} has {ids}.", fix)


def quote_ids_apart(ours: Tokenizer, here: list[int], theirs: Tokenizer, there: list[int]) -> str:
    """Each list from just before the first difference."""
    start = max(shared_length(here, there) - 1, 0)
    our_tokens = quote_tokens(ours, here[start:])
    return f"{our_tokens} here, and {quote_tokens(theirs, there[start:])} in the other"


def _shrunk(text: str, differs: Callable[[str], bool]) -> str:
    """Cuts out ever smaller pieces, for as long as the difference stays."""
    size = len(text)
    while size:
        before = text
        start = 0
        while start < len(text):
            shorter = text[:start] + text[start + size :]
            if differs(shorter):
                text = shorter
            else:
                start += size
        if text == before:
            size //= 2
    return text
