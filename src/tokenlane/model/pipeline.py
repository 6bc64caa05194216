"""One tokenizer pipeline, in the terms of `tokenizer.json`, whatever file it came from."""

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from tokenlane.errors import LoadError

# One step of a `tokenizer.json`. Its "type" decides which other keys it has.
Component = dict[str, Any]
MAX_TOKEN_ID = 2**24
TokenId = Annotated[int, msgspec.Meta(ge=0, lt=MAX_TOKEN_ID)]


class AddedToken(msgspec.Struct, frozen=True):
    """A token that is matched in the text before the model runs."""

    id: int
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


class ModelSettings(msgspec.Struct, frozen=True):
    """The model's fields, without its vocabulary and merges."""

    type: str | None = None
    dropout: float | None = None
    unk_token: str | None = None
    unk_id: int | None = None
    fuse_unk: bool = False
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    # Only WordPiece has this. It tells the kind of the oldest files, which state no type.
    max_input_chars_per_word: int | None = None


class _Vocab(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class Pipeline(msgspec.Struct, frozen=True, kw_only=True):
    """Truncation and padding have no field here, so a file's own are dropped."""

    # This stays JSON, since a parsed vocabulary and its merges take ten times the memory.
    model: msgspec.Raw
    added_tokens: tuple[AddedToken, ...] = ()
    normalizer: Component | None = None
    pre_tokenizer: Component | None = None
    decoder: Component | None = None
    # Read for how it joins a pair and trims offsets. The ids that it adds to one text are the next
    # two fields.
    post_processor: Component | None = None
    prefix_ids: tuple[int, ...] = ()
    suffix_ids: tuple[int, ...] = ()

    def vocab(self) -> dict[str, int]:
        """Spelling to id, without added tokens. Parsed anew by each call."""
        try:
            vocab = msgspec.json.decode(self.model, type=_Vocab).vocab
        except ValueError as error:
            raise LoadError(
                f"The tokenizer's vocabulary is malformed ({error}). Download its files again."
            ) from error
        if isinstance(vocab, dict):
            return vocab
        return {spelling: token_id for token_id, (spelling, _) in enumerate(vocab)}

    def settings(self) -> ModelSettings:
        return msgspec.json.decode(self.model, type=ModelSettings)

    def to_json(self) -> str:
        """A `tokenizer.json` for a backend. Special tokens are added by us, not by it."""
        fields = msgspec.structs.asdict(self)
        del fields["prefix_ids"], fields["suffix_ids"]
        return msgspec.json.encode({"version": "1.0", **fields}).decode()


def steps(component: Component | None) -> Iterator[Component]:
    """The steps of a normalizer, pre-tokenizer, post-processor or decoder, unnested."""
    if component is None:
        return
    if component.get("type") != "Sequence":
        yield component
        return
    for key in ("normalizers", "pretokenizers", "processors", "decoders"):
        for part in component.get(key, ()):
            yield from steps(part)


def parse_pipeline(data: str, origin: str) -> Pipeline:
    """Read the text of a `tokenizer.json`. `origin` names it in errors."""
    try:
        if msgspec.json.decode(data, type=_Version).version != "1.0":
            raise LoadError(
                f"{origin} is in a format that only tokenizers 1.x reads. "
                'Use the model\'s original file, whose "version" is "1.0".'
            )
        pipeline = msgspec.json.decode(data, type=Pipeline)
        prefix, suffix = _added_around(pipeline.post_processor)
        dropout = pipeline.settings().dropout
        for stage in (pipeline.normalizer, pipeline.pre_tokenizer, pipeline.decoder):
            if not all(isinstance(step.get("type"), str) for step in steps(stage)):
                raise ValueError("one of its steps has no type")
        _check_unknown_token(pipeline)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise LoadError(
            f"{origin} is not a valid tokenizer.json ({error}). Download it again."
        ) from error
    if dropout:
        raise LoadError(f'{origin} has BPE dropout, so its ids are random. Set "dropout" to null.')
    return msgspec.structs.replace(
        pipeline, model=pipeline.model.copy(), prefix_ids=prefix, suffix_ids=suffix
    )


def _check_unknown_token(pipeline: Pipeline) -> None:
    """tokenizers would load the file, and fail at the first character that needs the token."""
    settings = pipeline.settings()
    byte_level = any(step["type"] == "ByteLevel" for step in steps(pipeline.pre_tokenizer))
    if settings.type == "Unigram" and settings.unk_id is None and not byte_level:
        raise ValueError("it has no unk_id")
    needed = settings.unk_token is not None and not (byte_level or settings.byte_fallback)
    if needed and settings.unk_token not in pipeline.vocab():
        raise ValueError(f"its unk_token {settings.unk_token!r:.40} is not in its vocabulary")


class _Version(msgspec.Struct):
    version: str = "1.0"


def _added_around(post_processor: Component | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids that a post-processor puts before and after a single text."""
    # None stands for the text.
    ids: list[int | None] = [None]
    for step in steps(post_processor):
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            ids = [step["cls"][1], *ids, step["sep"][1]]
        elif step["type"] == "TemplateProcessing":
            inner = ids
            ids = []
            for item in step["single"]:
                name = item.get("SpecialToken", {}).get("id")
                ids += inner if name is None else step["special_tokens"][name]["ids"]
        elif step["type"] != "ByteLevel":
            raise ValueError(f"unknown post-processor {step['type']!r}")
    text_at = ids.index(None)
    return msgspec.convert(
        (ids[:text_at], ids[text_at + 1 :]), tuple[tuple[TokenId, ...], tuple[TokenId, ...]]
    )
