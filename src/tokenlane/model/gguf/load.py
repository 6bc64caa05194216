"""A GGUF file's metadata to a `ModelInfo` and a pipeline: which tokens play which part."""

import dataclasses
import math

from msgspec.structs import replace

from tokenlane.errors import LoadError
from tokenlane.model.gguf.header import Metadata
from tokenlane.model.gguf.splits import SPLITS
from tokenlane.model.gguf.to_pipeline import BUILDERS, KEY, split_name
from tokenlane.model.info import ModelInfo, positive_size, templates_by_name
from tokenlane.model.pieces import CONTROL, MARKER, NORMAL, Pieces
from tokenlane.model.pipeline import AddedToken, Pipeline

_ID_KEYS = {
    **{role: f"{KEY}{role}_token_id" for role in ("bos", "eos", "eot", "eom", "cls", "mask")},
    "unk": KEY + "unknown_token_id",
    "pad": KEY + "padding_token_id",
    "sep": KEY + "seperator_token_id",  # The format's own spelling.
}
_DEFAULT_IDS = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102, "mask": 103},
}
# Most files declare only one end token, so the others are known by their spelling.
_END_TOKENS = (
    *("<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<end_of_turn>"),
    *("<end_of_utterance>", "<turn|>", "<|tool_response>", "<EOT>", "[EOT]", "[e~["),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
)
# These are ordinary text in some vocabularies, so they count only as control tokens.
_END_TOKENS_IF_CONTROL = ("</s>", "<eos>", "[EOS]")
# These models end a reply by opening the next turn.
_END_TOKENS_BY_SPLIT: dict[str | None, tuple[str, ...]] = {"flint": ("<|user|>", "<|observation|>")}
# The first conversions with these splits said to add no BOS, and llama.cpp overrules them.
_ALWAYS_BOS = ("gemma4", "granite-embed-multi-311m")
# The keys under `general.sampling.`, and what generation_config.json calls them.
_SAMPLING_NAMES = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_MASK_TAKES_SPACE = ("jina-v2-", "mmbert", "nomic-bert-moe", "jina-bert-v3", "modern-bert")
_TEMPLATE = "tokenizer.chat_template"


def load_gguf(name: str, metadata: Metadata) -> tuple[ModelInfo, Pipeline]:
    kind = _kind(metadata)
    pieces = _pieces(metadata)
    split = split_name(metadata)
    roles = _roles(metadata, pieces, kind)
    end_ids = _end_ids(pieces, roles, split)
    # Old converters typed these as ordinary tokens, and a template could not write them.
    for token_id in {*end_ids, *roles.values()}:
        if MARKER.fullmatch(pieces.spellings[token_id]):
            pieces.kinds[token_id] = CONTROL
    pipeline = BUILDERS[kind](metadata, pieces, roles.get("unk"))

    adds_bos = kind == "llama" or (split is not None and SPLITS[split].adds_bos)
    always_bos = kind == "bert" or split in _ALWAYS_BOS
    adds_bos = always_bos or metadata.flag(KEY + "add_bos_token", adds_bos)
    adds_last = kind == "bert" or metadata.flag(KEY + "add_eos_token", kind == "t5")
    last = "sep" if kind == "bert" else "eos"
    pipeline = replace(
        pipeline,
        added_tokens=_with_strips(pipeline.added_tokens, metadata),
        prefix_ids=(roles["bos"],) if adds_bos and "bos" in roles else (),
        suffix_ids=(roles[last],) if adds_last and last in roles else (),
    )
    info = dataclasses.replace(
        gguf_info(name, metadata),
        end_ids=sorted(end_ids),
        named_tokens={f"{role}_token": pieces.spellings[i] for role, i in roles.items()},
    )
    return info, pipeline


def gguf_info(name: str, metadata: Metadata) -> ModelInfo:
    """What is known without the vocabulary."""
    architecture = metadata.get("general.architecture", str)
    templates = {
        key.removeprefix(_TEMPLATE).removeprefix(".") or "default": source
        for key in metadata.values
        if f"{key}.".startswith(f"{_TEMPLATE}.") and (source := metadata.get(key, str))
    }
    ends = (metadata.get(_ID_KEYS[role], int) for role in ("eos", "eot", "eom"))
    return ModelInfo(
        name=name,
        context_length=positive_size(metadata.values.get(f"{architecture}.context_length")),
        end_ids=sorted({token_id for token_id in ends if token_id is not None}),
        chat_templates=templates_by_name(templates),
        generation_config=_sampling_defaults(metadata),
    )


def _sampling_defaults(metadata: Metadata) -> dict[str, float]:
    defaults: dict[str, float] = {}
    for key, name in _SAMPLING_NAMES.items():
        value = metadata.values.get(f"general.sampling.{key}")
        if type(value) is int:
            defaults[name] = value
        elif type(value) is float and math.isfinite(value):
            # The file holds 32-bit floats, in which 0.6 reads as 0.6000000238.
            defaults[name] = float(f"{value:.6g}")
    return defaults


def _kind(metadata: Metadata) -> str:
    kind = metadata.get(KEY + "model", str)
    if kind is None or not metadata.get(KEY + "tokens", list):
        raise LoadError(
            f"{metadata.origin} holds no tokenizer. Pass the language model's file, not a "
            "projector or an adapter; of a split file, pass the part numbered 00001."
        )
    if kind not in BUILDERS:
        raise LoadError(
            f"{metadata.origin} has the tokenizer.ggml.model {kind!r:.80}, and tokenlane reads "
            f"only {', '.join(BUILDERS)}. Load the model's tokenizer.json."
        )
    return kind


def _pieces(metadata: Metadata) -> Pieces:
    tokens = metadata.get(KEY + "tokens", list) or []
    return Pieces(
        metadata.origin,
        spellings=[token or f"[EMPTY_{token_id}]" for token_id, token in enumerate(tokens)],
        kinds=metadata.numbers(KEY + "token_type", len(tokens), NORMAL),
        scores=metadata.numbers(KEY + "scores", len(tokens), 0),
    )


def _roles(metadata: Metadata, pieces: Pieces, kind: str) -> dict[str, int]:
    """The id of each role, such as "bos". Converters write an impossible id to mean none."""
    stated = [(role, metadata.get(key, int)) for role, key in _ID_KEYS.items()]
    return {
        role: token_id
        for role, token_id in [*_DEFAULT_IDS.get(kind, {}).items(), *stated]
        if token_id is not None and 0 <= token_id < len(pieces.spellings)
    }


def _end_ids(pieces: Pieces, roles: dict[str, int], split: str | None) -> set[int]:
    ids = pieces.ids
    known = (*_END_TOKENS, *_END_TOKENS_BY_SPLIT.get(split, ()))
    ends = {text for text in known if text in ids}
    ends |= {t for t in _END_TOKENS_IF_CONTROL if t in ids and pieces.kinds[ids[t]] == CONTROL}
    ends |= {pieces.spellings[roles[role]] for role in ("eos", "eot", "eom") if role in roles}
    if ends & {"<|return|>", "<|flush|>"}:
        # In such a model, <|end|> only ends one of the several messages in a reply.
        ends.discard("<|end|>")
    return {ids[text] for text in ends}


def _with_strips(tokens: tuple[AddedToken, ...], metadata: Metadata) -> tuple[AddedToken, ...]:
    """The format cannot say that a token takes the space beside it. llama.cpp goes by names."""
    name = (metadata.get("general.name", str) or "").lower()
    family = f"{metadata.values.get(KEY + 'pre')} {metadata.get('general.architecture', str)}"
    if any(part in family for part in _MASK_TAKES_SPACE):
        return tuple(replace(t, lstrip=t.content in ("<mask>", "[MASK]")) for t in tokens)
    if "phi-3" in name or "phi3" in name:
        plain = ("<unk>", "<s>", "<|endoftext|>")
        return tuple(replace(t, rstrip=t.content not in plain) for t in tokens)
    return tokens
