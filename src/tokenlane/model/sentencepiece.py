"""SentencePiece's `tokenizer.model`, a protocol buffer of which only a few fields matter."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tokenlane.errors import LoadError
from tokenlane.model import pieces
from tokenlane.model.files import Config, read_bytes
from tokenlane.model.pieces import Normalization, Pieces
from tokenlane.model.pipeline import Pipeline

# Field numbers from sentencepiece_model.proto. These are the fields of the whole model.
_PIECE = 1
_TRAINER = 2
_NORMALIZER = 3
# The fields of a piece.
_SPELLING = 1
_SCORE = 2
_KIND = 3
# The fields of the trainer's settings.
_ALGORITHM = 3
_SPACE_AS_SUFFIX = 24
_BOS_PIECE = 46
_EOS_PIECE = 47
# The fields of the normalizer's settings.
_CHARSMAP = 2
_ADD_PREFIX = 3
_COLLAPSE_SPACES = 4
_ESCAPE_SPACES = 5
# The values of `_ALGORITHM`.
_UNIGRAM = 1
_BPE = 2
# How protocol buffers store a value, which the low three bits of its key tell.
_VARINT = 0
_WITH_LENGTH = 2
_FIXED_SIZES = {1: 8, 5: 4}
_MAX_FIELDS = 2**21


def read_sentencepiece(path: Path) -> tuple[Pipeline, Config]:
    """The pipeline, and what the file says that a `tokenizer_config.json` would."""
    data = read_bytes(path)
    try:
        listed, trainer, normalizer = _parse(data, str(path))
        names = {
            "bos_token": trainer.get(_BOS_PIECE, b"<s>").decode(),
            "eos_token": trainer.get(_EOS_PIECE, b"</s>").decode(),
            "unk_token": listed.spellings[listed.kinds.index(pieces.UNKNOWN)],
        }
        rules = Normalization(
            add_prefix=bool(normalizer.get(_ADD_PREFIX, True)),
            collapse_spaces=bool(normalizer.get(_COLLAPSE_SPACES, True)),
            charsmap=b"" + normalizer.get(_CHARSMAP, b""),
        )
    except (ValueError, LookupError, TypeError, AttributeError, struct.error) as error:
        raise LoadError(
            f"{path} is not a valid SentencePiece model ({error}). Download it again."
        ) from error
    algorithm = trainer.get(_ALGORITHM, _UNIGRAM)
    plain_spaces = normalizer.get(_ESCAPE_SPACES, True) and not trainer.get(_SPACE_AS_SUFFIX)
    if algorithm not in (_UNIGRAM, _BPE) or not plain_spaces:
        raise LoadError(
            f"{path} is not a BPE or Unigram model that writes the space before a word. "
            "Use a copy of the model that has a tokenizer.json."
        )
    build = pieces.bpe_pipeline if algorithm == _BPE else pieces.unigram_pipeline
    pipeline = build(listed, rules, listed.ids[names["unk_token"]])
    # Llama and its kin, which use BPE, open with BOS. T5 and its kin close with EOS.
    settings: Config = {name: text for name, text in names.items() if text in listed.ids}
    settings |= {"add_bos_token": algorithm == _BPE, "add_eos_token": algorithm == _UNIGRAM}
    if rules.add_prefix or rules.collapse_spaces:
        pipeline = _without_text_symbols(pipeline)
    return pipeline, settings


def _without_text_symbols(pipeline: Pipeline) -> Pipeline:
    """Keeps as added tokens only those that look like markers.

    Some models list digits as user-defined pieces. The text after an added token is trimmed and
    gains a space, which must not happen after a digit.
    """
    kept = [t for t in pipeline.added_tokens if t.special or pieces.MARKER.fullmatch(t.content)]
    return replace(pipeline, added_tokens=tuple(kept))


def _parse(data: bytes, origin: str) -> tuple[Pieces, dict[int, Any], dict[int, Any]]:
    listed = Pieces(origin, [], [], [])
    others = {}
    for count, (number, value) in enumerate(_fields(data)):
        if count > _MAX_FIELDS:
            raise ValueError("too many pieces")
        if number == _PIECE:
            piece = dict(_fields(value))
            listed.spellings.append(piece[_SPELLING].decode())
            listed.scores.append(struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0])
            listed.kinds.append(piece.get(_KIND, pieces.NORMAL))
        else:
            others[number] = value
    if not others.keys() >= {_TRAINER, _NORMALIZER}:
        raise ValueError("it is cut off")
    return listed, dict(_fields(others[_TRAINER])), dict(_fields(others[_NORMALIZER]))


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its value as an int or as bytes."""
    position = 0
    while position < len(data):
        key, position = _varint(data, position)
        number, wire_type = divmod(key, 8)
        if wire_type == _VARINT:
            value, position = _varint(data, position)
            yield number, value
            continue
        if wire_type == _WITH_LENGTH:
            size, position = _varint(data, position)
        elif wire_type in _FIXED_SIZES:
            size = _FIXED_SIZES[wire_type]
        else:
            raise ValueError("it is no protocol buffer")
        position += size
        if position > len(data):
            raise ValueError("it is cut off")
        yield number, data[position - size : position]


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("a number is cut off")
