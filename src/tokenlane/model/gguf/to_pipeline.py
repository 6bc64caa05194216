"""A GGUF file's vocabulary to a pipeline, by its `tokenizer.ggml.model`."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from tokenlane.errors import LoadError
from tokenlane.model import components
from tokenlane.model.components import SPACE
from tokenlane.model.gguf.header import Metadata
from tokenlane.model.gguf.splits import GPT2, SPACED_WORD, SPLITS
from tokenlane.model.pieces import (
    MARKER,
    NORMAL,
    Normalization,
    Pieces,
    bpe_pipeline,
    unigram_pipeline,
)
from tokenlane.model.pipeline import Component, Pipeline

KEY = "tokenizer.ggml."
# llama.cpp has no limit, but the time that tokenizers takes grows with the cube of the length.
_LONGEST_WORD = 512

_ESCAPE = components.replace(" ", SPACE)
# These splits spell their tokens in characters, not bytes, and write a space as U+2581.
_WITH_SPACE_SIGN = ("gemma4", "granite-embed-multi-311m", "sarvam-moe", "domyn-small", "mmbert")
# A space goes before each line that does not start with one and is not empty.
_PREFIX_LINES: list[Component] = [
    {"type": "Prepend", "prepend": SPACE},
    components.replace("\n", "\n" + SPACE),
    components.replace(r"(?<![^\n])▁(?=[▁\n]|\z)", "", regex=True),
]
_DROP_JOINERS = components.replace("(?<=[\\[<])\u200c", "", regex=True)


class _Stages(NamedTuple):
    """What happens to a text before and after the merges."""

    normalizers: list[Component]
    pre_tokenizers: list[Component]
    decoder: Component


def split_name(metadata: Metadata) -> str | None:
    """The file's key in `SPLITS`. None if its kind of tokenizer does not use one."""
    kind = metadata.get(KEY + "model", str)
    if kind not in ("gpt2", "whitespace"):
        return "gemma4" if kind == "gemma4" else None
    name = metadata.get(KEY + "pre", str) or "default"
    if name not in SPLITS:
        raise LoadError(
            f"{metadata.origin} has the unknown tokenizer.ggml.pre {name!r:.80}, and a guessed "
            "split would give wrong ids. Upgrade tokenlane, or load the model's tokenizer.json."
        )
    return name


def _merged(metadata: Metadata, pieces: Pieces, unknown_id: int | None) -> Pipeline:
    name = split_name(metadata) or "default"
    stages = _stages(metadata, name)
    in_bytes = stages.decoder["type"] == "ByteLevel"
    unknown = None
    if name == "soprano" and unknown_id is not None:
        unknown = pieces.spellings[unknown_id]
    return Pipeline(
        model=components.model(
            "BPE",
            vocab=pieces.ids,
            merges=_listed_merges(metadata, pieces, name),
            ignore_merges=SPLITS[name].ignore_merges,
            byte_fallback=not in_bytes and "<0x0A>" in pieces.ids,
            unk_token=unknown,
        ),
        added_tokens=pieces.added_tokens(),
        normalizer=components.sequence("normalizers", stages.normalizers),
        pre_tokenizer=components.sequence("pretokenizers", stages.pre_tokenizers),
        decoder=stages.decoder,
    )


def _stages(metadata: Metadata, name: str) -> _Stages:
    patterns = SPLITS[name].patterns
    splits = list(map(components.split, patterns))
    lowercase: Component = {"type": "Lowercase"}
    in_characters = components.spaces_decoder(strip_first=False)
    if name in _WITH_SPACE_SIGN:
        return _stages_with_space_sign(metadata, name, splits)
    if name == "soprano":
        one_space = components.replace(r"\s+", " ", regex=True)
        return _Stages([lowercase, one_space], splits, in_characters)
    if name == "whitespace":
        normalizers = [lowercase] if metadata.flag(KEY + "normalizer.lowercase", False) else []
        return _Stages(normalizers, [{"type": "WhitespaceSplit"}], in_characters)
    # The byte-level step has GPT-2's pattern built in.
    ends_as_gpt2 = patterns[-1] == GPT2
    if ends_as_gpt2:
        splits.pop()
    splits.append(components.byte_level(use_regex=ends_as_gpt2))
    normalizers = [_DROP_JOINERS] if name == "nemotron-3.5-embed" else []
    return _Stages(normalizers, splits, components.byte_level())


def _stages_with_space_sign(metadata: Metadata, name: str, splits: list[Component]) -> _Stages:
    """The scheme says where a space is added: nowhere, before the text, or before each line."""
    key = KEY + "metaspace.prepend_scheme"
    scheme = metadata.get(key, str) or ("always" if name == "mmbert" else "never")
    normalizers = [_ESCAPE]
    if scheme == "always":
        normalizers += _PREFIX_LINES
        if SPACED_WORD not in SPLITS[name].patterns:
            splits.append(components.split(SPACED_WORD))
    elif scheme == "first":
        splits.insert(0, components.metaspace("first", split=False))
    elif scheme != "never":
        raise LoadError(
            f"{metadata.origin} has the unknown {key} {scheme!r:.80}. Upgrade tokenlane, or load "
            "the model's tokenizer.json."
        )
    return _Stages(normalizers, splits, components.spaces_decoder(strip_first=scheme != "never"))


def _listed_merges(metadata: Metadata, pieces: Pieces, split: str) -> list[tuple[str, str]]:
    lines = metadata.get(KEY + "merges", list)
    # llama.cpp loads a file without merges only for this split.
    if lines is None and split != "kimi-k2":
        raise pieces.corrupt("it has no merges")
    ids = pieces.ids
    merges = []
    for line in lines or ():
        cut = line.find(" ", 1)
        left = line[:cut]
        right = line[cut + 1 :]
        # Pruned vocabularies keep merges whose tokens are gone, and tokenizers would refuse those.
        if cut > 0 and left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    # llama.cpp keeps the first rank of a repeated merge, and tokenizers the last.
    return list(dict.fromkeys(merges))


def _scored(metadata: Metadata, pieces: Pieces, unknown_id: int | None) -> Pipeline:
    rules = Normalization(add_prefix=metadata.flag(KEY + "add_space_prefix", True))
    return bpe_pipeline(pieces, rules, unknown_id)


def _unigram(metadata: Metadata, pieces: Pieces, unknown_id: int | None) -> Pipeline:
    collapse = metadata.flag(KEY + "remove_extra_whitespaces", False)
    rules = Normalization(
        add_prefix=collapse or metadata.flag(KEY + "add_space_prefix", False),
        collapse_spaces=collapse,
        charsmap=bytes(metadata.get(KEY + "precompiled_charsmap", array) or b""),
        compose=metadata.flag(KEY + "normalizer.nfc", False),
    )
    return unigram_pipeline(pieces, rules, unknown_id)


def _wordpiece(metadata: Metadata, pieces: Pieces, unknown_id: int | None) -> Pipeline:
    if unknown_id is None:
        raise pieces.corrupt("it has no unknown token")
    # GGUF puts a sign before a piece that starts a word, and BERT before a piece that does not.
    spellings = [
        text if kind != NORMAL or MARKER.fullmatch(text) else _as_bert_spells(text)
        for text, kind in zip(pieces.spellings, pieces.kinds, strict=True)
    ]
    lowercase = metadata.flag(KEY + "normalizer.lowercase", True)
    pipeline = components.wordpiece(
        {spelling: token_id for token_id, spelling in enumerate(spellings)},
        spellings[unknown_id],
        lowercase=lowercase,
        strip_accents=metadata.flag(KEY + "normalizer.strip_accents", lowercase),
        longest_word=_LONGEST_WORD,
    )
    return replace(pipeline, added_tokens=pieces.added_tokens())


def _as_bert_spells(spelling: str) -> str:
    return spelling[1:] if spelling.startswith(SPACE) and spelling != SPACE else f"##{spelling}"


BUILDERS: dict[str, Callable[[Metadata, Pieces, int | None], Pipeline]] = {
    "gpt2": _merged,
    "gemma4": _merged,
    "whitespace": _merged,
    "llama": _scored,
    "t5": _unigram,
    "bert": _wordpiece,
}
