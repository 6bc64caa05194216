"""Byte-level BPE: its printable letter for each byte, and a pipeline from ranked byte strings.

Every vocabulary that tiktoken reads is such a ranked list.
"""

from collections.abc import Mapping

from tokenlane.model import components
from tokenlane.model.pieces import MAX_MERGE_WORK, corrupt
from tokenlane.model.pipeline import AddedToken, Pipeline

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
# The unprintable bytes get the letters from U+0100 on.
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_FROM_LATIN_1 = {byte: letter for letter, byte in _TO_LATIN_1.items()}
# Each byte's letter.
ALPHABET = "".join(chr(_FROM_LATIN_1.get(byte, byte)) for byte in range(256))


def bytes_of(spelling: str) -> bytes:
    """A spelling with other letters than the alphabet's stands for itself."""
    try:
        return spelling.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return spelling.encode()


def ranked_pipeline(
    origin: str, ids: Mapping[bytes, int], special: Mapping[str, int], pattern: str
) -> Pipeline:
    """`ids` has the ordinary tokens, whose ids are also their ranks. `origin` names the file."""
    if any(bytes([byte]) not in ids for byte in range(256)):
        raise corrupt(origin, "some byte has no token")
    if sum(len(token) ** 2 for token in ids) > MAX_MERGE_WORK:
        raise corrupt(origin, "its tokens are absurdly long")
    if len({*ids.values(), *special.values()}) < len(ids) + len(special):
        raise corrupt(origin, "two tokens share an id")
    in_order = sorted(ids, key=ids.__getitem__)
    vocab = {token.decode("latin-1").translate(ALPHABET): ids[token] for token in in_order}
    if twice := vocab.keys() & special.keys():
        raise corrupt(origin, f"{min(twice)!r:.60} is both an ordinary and a special token")
    merges = _merges(vocab)
    # Backends number added tokens from the end of the vocabulary, unless it lists them itself.
    last_id = ids[in_order[-1]]
    vocab |= {content: token_id for content, token_id in special.items() if token_id < last_id}
    splits = [components.split(pattern), components.byte_level(use_regex=False)]
    return Pipeline(
        model=components.model("BPE", vocab=vocab, merges=merges, ignore_merges=True),
        added_tokens=tuple(AddedToken(i, content, special=True) for content, i in special.items()),
        pre_tokenizer=components.sequence("pretokenizers", splits),
        decoder=components.byte_level(),
    )


def _merges(vocab: dict[str, int]) -> list[tuple[str, str]]:
    """Every way to join two tokens into a third, in the order of the results.

    tiktoken joins the pair whose result has the lowest rank. The order among the ways to make one
    token does not matter, since a token's bytes always reach it by the same way.
    """
    return [
        (spelling[:cut], spelling[cut:])
        for spelling in vocab
        for cut in range(1, len(spelling))
        if spelling[cut:] in vocab and spelling[:cut] in vocab
    ]
