"""The steps of a `tokenizer.json`, for the formats from which a pipeline must be built."""

import msgspec

from tokenlane.model.pipeline import Component, Pipeline

SPACE = "▁"


def replace(pattern: str, content: str, *, regex: bool = False) -> Component:
    kind = "Regex" if regex else "String"
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def split(pattern: str) -> Component:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def byte_level(*, use_regex: bool = True, add_prefix_space: bool = False) -> Component:
    """With `use_regex`, it also splits as GPT-2 does."""
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": False,
        "use_regex": use_regex,
    }


def metaspace(prepend_scheme: str, *, split: bool) -> Component:
    return {
        "type": "Metaspace",
        "replacement": SPACE,
        "prepend_scheme": prepend_scheme,
        "split": split,
    }


def roberta_ends(first_id: int, last_id: int) -> Component:
    """RoBERTa's post-processor, which puts two separators between the texts of a pair."""
    return {
        "type": "RobertaProcessing",
        "cls": ["<s>", first_id],
        "sep": ["</s>", last_id],
        "trim_offsets": True,
        "add_prefix_space": False,
    }


def sequence(key: str, parts: list[Component]) -> Component | None:
    """`key` is "normalizers", "pretokenizers" or "decoders"."""
    if len(parts) < 2:
        return parts[0] if parts else None
    return {"type": "Sequence", key: parts}


def spaces_decoder(*, strip_first: bool) -> Component:
    """For tokens that spell a space as U+2581, and a lone byte as `<0xAB>`."""
    parts = [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if strip_first:
        parts.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": parts}


def model(kind: str, **fields: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode({"type": kind, **fields}))


def wordpiece(
    vocab: dict[str, int],
    unknown: str,
    *,
    lowercase: bool,
    strip_accents: bool | None,
    split_han: bool = True,
    longest_word: int = 100,
) -> Pipeline:
    """BERT's pipeline, without any added tokens."""
    return Pipeline(
        model=model(
            "WordPiece",
            vocab=vocab,
            unk_token=unknown,
            continuing_subword_prefix="##",
            max_input_chars_per_word=longest_word,
        ),
        normalizer={
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": split_han,
            "strip_accents": strip_accents,
            "lowercase": lowercase,
        },
        pre_tokenizer={"type": "BertPreTokenizer"},
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
    )
