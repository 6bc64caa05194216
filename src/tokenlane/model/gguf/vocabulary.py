"""A GGUF file's vocabulary to a pipeline, by its `tokenizer.ggml.model`."""

from array import array
from collections.abc import Callable

from tokenlane.errors import LoadError
from tokenlane.model import components
from tokenlane.model.components import SPACE
from tokenlane.model.gguf.header import Metadata
from tokenlane.model.gguf.splits import GPT2, SPLITS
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
# The splits whose tokens are spelled in characters, not bytes, and their normalizers.
_IN_CHARACTERS: dict[str, list[Component]] = {
    "gemma4": [_ESCAPE],
    "granite-embed-multi-311m": [_ESCAPE],
    "sarvam-moe": [_ESCAPE],
    "domyn-small": [_ESCAPE],
    "mmbert": [
        _ESCAPE,
        {"type": "Prepend", "prepend": SPACE},
        components.replace("\n", "\n" + SPACE),
        components.replace(r"(?<![^\n])▁(?=[▁\n]|\z)", "", regex=True),
    ],
    "soprano": [{"type": "Lowercase"}, components.replace(r"\s+", " ", regex=True)],
    "whitespace": [],
}
_DROP_JOINERS = components.replace("(?<=[\\[<])\u200c", "", regex=True)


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
    split, in_bytes = SPLITS[name], name not in _IN_CHARACTERS
    normalizers = _IN_CHARACTERS.get(name, [_DROP_JOINERS] if name == "nemotron-3.5-embed" else [])
    steps = [components.split(pattern) for pattern in split.patterns]
    if in_bytes:
        ends_as_gpt2 = split.patterns[-1] == GPT2
        steps[len(steps) - ends_as_gpt2 :] = [components.byte_level(use_regex=ends_as_gpt2)]
    elif name == "whitespace":
        steps = [{"type": "WhitespaceSplit"}]
        normalizers = [{"type": "Lowercase"}] * metadata.flag(KEY + "normalizer.lowercase", False)
    if prefixed := metadata.get(KEY + "metaspace.prepend_scheme", str) == "first":
        steps.insert(0, components.metaspace("first", split=False))
    uses_unknown = name == "soprano" and unknown_id is not None
    return Pipeline(
        model=components.model(
            "BPE",
            vocab=pieces.ids,
            merges=_listed_merges(metadata, pieces),
            ignore_merges=split.ignore_merges,
            byte_fallback=not in_bytes and "<0x0A>" in pieces.ids,
            unk_token=pieces.spellings[unknown_id or 0] if uses_unknown else None,
        ),
        added_tokens=pieces.added_tokens(),
        normalizer=components.sequence("normalizers", normalizers),
        pre_tokenizer=components.sequence("pretokenizers", steps),
        decoder=components.byte_level()
        if in_bytes
        else components.spaces_decoder(strip_first=prefixed or name == "mmbert"),
    )


def _listed_merges(metadata: Metadata, pieces: Pieces) -> list[tuple[str, str]]:
    lines = metadata.get(KEY + "merges", list)
    if lines is None:
        raise pieces.corrupt("it has no merges")
    ids, merges = pieces.ids, []
    for line in lines:
        cut = line.find(" ", 1)
        left, right = line[:cut], line[cut + 1 :]
        if cut < 0 or left not in ids or right not in ids or left + right not in ids:
            raise pieces.corrupt(f"the merge {line!r:.60} does not join two tokens into a third")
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
    # GGUF marks the start of a word, where BERT marks the rest of one.
    spellings = [
        text if kind != NORMAL or MARKER.fullmatch(text) else _as_bert_spells(text)
        for text, kind in zip(pieces.spellings, pieces.kinds, strict=True)
    ]
    lowercase = metadata.flag(KEY + "normalizer.lowercase", True)
    stages = components.wordpiece(
        {spelling: token_id for token_id, spelling in enumerate(spellings)},
        spellings[unknown_id],
        lowercase=lowercase,
        strip_accents=metadata.flag(KEY + "normalizer.strip_accents", lowercase),
        longest_word=_LONGEST_WORD,
    )
    return Pipeline(**stages, added_tokens=pieces.added_tokens())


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
