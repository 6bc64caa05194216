"""What `doctor` reports, and how it quotes its evidence."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from tokenlane.tokenizer.tokenizer import Tokenizer

_LONGEST_QUOTE = 120
_MOST_TOKENS = 8
# How many characters before a difference, and from it on, are quoted.
_BEFORE = 24
_AFTER = 48


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    topic: str
    text: str
    fix: str | None = None

    def to_dict(self) -> dict[str, str | None]:
        """The keys of `doctor --json`, which programs rely on."""
        return {"level": self.level, "topic": self.topic, "text": self.text, "mend": self.fix}


def quote(text: str) -> str:
    if len(text) > _LONGEST_QUOTE:
        return f"{text[:_LONGEST_QUOTE]!r}..."
    return repr(text)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The index of the first difference."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def quote_difference(first: str, second: str) -> tuple[str, str]:
    """Each text around the place where they part."""
    at = shared_length(first, second)
    around = slice(max(at - _BEFORE, 0), at + _AFTER)
    return quote(first[around]), quote(second[around])


def quote_tokens(tokenizer: Tokenizer, ids: Iterable[int]) -> str:
    """The first few ids, each with its spelling."""
    ids = list(ids)
    quoted = []
    for token_id in ids[:_MOST_TOKENS]:
        spelling = tokenizer.token(token_id) if token_id < tokenizer.vocab_size else ""
        quoted.append(f"{quote(spelling)} ({token_id})")
    if len(ids) > _MOST_TOKENS:
        quoted.append("...")
    return ", ".join(quoted) or "nothing"
