"""Character spans worked out from token bytes, as tokenizers 0.23 would give them."""

import re
from collections.abc import Sequence

from tokenlane.errors import InvalidInput
from tokenlane.model.pipeline import Component, Pipeline, steps
from tokenlane.tokenizer.backends import Span
from tokenlane.tokenizer.checks import WHITESPACE
from tokenlane.tokenizer.vocabulary import prepend_scheme

_SPACES = re.compile(b"(?:%b)*" % b"|".join(re.escape(space.encode()) for space in WHITESPACE))
_DROP_SPACES = {"WhitespaceSplit", "Whitespace", "BertPreTokenizer"}


def derive_offsets(
    pipeline: Pipeline, token_bytes: Sequence[bytes], text: str, ids: list[int]
) -> list[Span]:
    """Lay the tokens along the text. Raises if they spell anything else."""
    data = text.encode()
    char_at = _char_indices(text, data)
    added = {token.id: token for token in pipeline.added_tokens}
    drops_spaces = any(step["type"] in _DROP_SPACES for step in steps(pipeline.pre_tokenizer))
    spans: list[Span] = []
    # The byte at which the next token starts.
    at = 0
    # Whether that token is the first of the text, or the first after an added token.
    opens_gap = True
    for token_id in ids:
        token = added.get(token_id)
        piece = token.content.encode() if token else token_bytes[token_id]
        if not token and (drops_spaces or (opens_gap and _gains_space(pipeline, data, at))):
            piece = piece.removeprefix(b" ")
        start = at
        if token and token.lstrip:
            # The spaces before such a token belong to its span.
            at = _after_spaces(data, at)
        elif drops_spaces:
            start = at = _after_spaces(data, at)
        if at == len(data) or not data.startswith(piece, at):
            raise _not_derivable(char_at[at])
        at += len(piece)
        if token and token.rstrip:
            at = _after_spaces(data, at)
        # A space that the pipeline added, alone in its token, takes the span of what follows.
        spans.append((char_at[start], char_at[max(at - 1, start)] + 1))
        opens_gap = token is not None
    end = _after_spaces(data, at) if drops_spaces else at
    if end != len(data):
        raise _not_derivable(char_at[at])
    for step in steps(pipeline.post_processor):
        if not step.get("trim_offsets"):
            continue
        for index, token_id in enumerate(ids):
            span = spans[index]
            if token_id in added:
                spans[index] = _trim(step, span, text[span[0] : span[1]], WHITESPACE)
            else:
                spans[index] = _trim(step, span, token_bytes[token_id].decode("latin-1"), " ")
    return spans


def _char_indices(text: str, data: bytes) -> Sequence[int]:
    """For each byte, and for the end, the index of its character."""
    if text.isascii():
        return range(len(data) + 1)
    return [*(index for index, char in enumerate(text) for _ in char.encode()), len(text)]


def _after_spaces(data: bytes, at: int) -> int:
    match = _SPACES.match(data, at)
    return match.end() if match else at


def _gains_space(pipeline: Pipeline, data: bytes, at: int) -> bool:
    """Whether the pipeline puts a space before the text that starts at a byte."""
    if any(step["type"] == "Prepend" for step in steps(pipeline.normalizer)):
        return True
    for step in steps(pipeline.pre_tokenizer):
        scheme = prepend_scheme(step) if step["type"] in ("Metaspace", "ByteLevel") else "never"
        if scheme == "always" or (scheme == "first" and at == 0):
            return not data.startswith(b" ", at)
    return False


def _trim(post_processor: Component, span: Span, piece: str, blanks: str) -> Span:
    """The span without the blanks at either end of its token."""
    start, end = span
    leading = len(piece) - len(piece.lstrip(blanks))
    trailing = len(piece) - len(piece.rstrip(blanks))
    if not (start == 0 and leading == 1 and post_processor.get("add_prefix_space")):
        start = min(start + leading, end)
    if end >= trailing:
        end = max(end - trailing, start)
    return start, end


def _not_derivable(position: int) -> InvalidInput:
    return InvalidInput(
        f"This tokenizer rewrites the text at character {position}, and tokenizers 1.x keeps no "
        "offsets. For offsets on such text, install the older line: pip install 'tokenizers<1'.",
        param="text",
    )
