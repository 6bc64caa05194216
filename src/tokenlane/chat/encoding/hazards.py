"""Pipelines whose texts cannot be cut exactly at added tokens. These get no segment cache."""

import re

from tokenlane.model.pipeline import Pipeline, steps
from tokenlane.tokenizer.checks import WHITESPACE
from tokenlane.tokenizer.literals import any_of


def find_hazard(pipeline: Pipeline) -> str | None:
    """Why splitting at added tokens here could differ from the backend's own split, if it could."""
    tokens = pipeline.added_tokens
    if any(token.single_word for token in tokens):
        return "an added token matches only as a whole word"
    strips = any(token.lstrip or token.rstrip for token in tokens)
    if strips and any(token.content != token.content.strip(WHITESPACE) for token in tokens):
        return "an added token strips whitespace that another one needs"
    normalized = [token.content for token in tokens if token.normalized]
    if any(steps(pipeline.normalizer)):
        if any(content.strip(WHITESPACE) for content in normalized):
            return "an added token is matched only after normalization"
    elif _overlap(normalized, [token.content for token in tokens if not token.normalized]):
        return "added tokens overlap"
    return None


def _overlap(some: list[str], others: list[str]) -> bool:
    """Backends match raw tokens before normalized ones, which matters only where they overlap."""
    for first, second in ((some, others), (others, some)):
        starts = {token[:end] for token in second for end in range(1, len(token) + 1)}
        inside = re.compile(any_of(second))
        for token in first:
            if inside.search(token) or any(token[at:] in starts for at in range(len(token))):
                return True
    return False
