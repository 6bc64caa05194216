"""What `tokenizer_config.json` adds to a pipeline: tokens, and the BOS and EOS settings."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from tokenlane.errors import LoadError
from tokenlane.model.files import Config
from tokenlane.model.pipeline import MAX_TOKEN_ID, AddedToken, Pipeline


def named_tokens(config: Config) -> dict[str, str]:
    """`bos_token`, `eos_token` and their like, as a chat template sees them."""
    extra = config.get("extra_special_tokens")
    entries = {**config, **extra} if isinstance(extra, dict) else config
    return {
        name: content
        for name, entry in entries.items()
        if name.endswith("_token") and (content := _content(entry))
    }


def apply_config(pipeline: Pipeline, config: Config) -> Pipeline:
    named = named_tokens(config)
    specials = list(named.values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(config.get(key), list):
            specials += filter(None, map(_content, config[key]))
    pipeline = add_tokens(_with_listed_tokens(pipeline, config), specials, special=True)

    ids = {token.content: token.id for token in pipeline.added_tokens}
    bos = ids.get(named.get("bos_token", ""))
    eos = ids.get(named.get("eos_token", ""))
    prefix = pipeline.prefix_ids
    suffix = pipeline.suffix_ids
    if bos is not None and isinstance(wanted := config.get("add_bos_token"), bool):
        others = tuple(i for i in prefix if i != bos)
        prefix = (bos, *others) if wanted else others
    if eos is not None and isinstance(wanted := config.get("add_eos_token"), bool):
        others = tuple(i for i in suffix if i != eos)
        suffix = (*others, eos) if wanted else others
    return replace(pipeline, prefix_ids=prefix, suffix_ids=suffix)


def add_tokens(pipeline: Pipeline, contents: Iterable[str], *, special: bool) -> Pipeline:
    """A known token keeps its id, and a special one stays special. New ones get the next ids."""
    tokens = {token.content: token for token in pipeline.added_tokens}
    contents = dict.fromkeys(contents)
    if new := [content for content in contents if content not in tokens]:
        vocab = pipeline.vocab()
        last_id = max([-1, *vocab.values(), *(token.id for token in tokens.values())])
        for content in new:
            if (token_id := vocab.get(content)) is None:
                last_id += 1
                token_id = last_id
            tokens[content] = AddedToken(token_id, content, normalized=not special)
    if special:
        tokens |= {content: replace(tokens[content], special=True) for content in contents}
    return _with_tokens(pipeline, tokens.values())


def listed_tokens(config: Config) -> list[AddedToken]:
    try:
        entries = (config.get("added_tokens_decoder") or {}).items()
        return [msgspec.convert({**entry, "id": int(key)}, AddedToken) for key, entry in entries]
    except (ValueError, TypeError, AttributeError) as error:
        raise LoadError(
            "added_tokens_decoder in tokenizer_config.json, or added_tokens.json, is malformed "
            f"({error}). Download the file again."
        ) from error


def _with_listed_tokens(pipeline: Pipeline, config: Config) -> Pipeline:
    """Fine-tunes often add or rename tokens in `added_tokens_decoder` alone."""
    tokens = {token.id: token for token in pipeline.added_tokens}
    ids = {token.content: token.id for token in pipeline.added_tokens}
    for token in listed_tokens(config):
        if ids.setdefault(token.content, token.id) == token.id:
            tokens[token.id] = token
    return _with_tokens(pipeline, tokens.values())


def _with_tokens(pipeline: Pipeline, tokens: Iterable[AddedToken]) -> Pipeline:
    ordered = sorted((token for token in tokens if token.content), key=lambda token: token.id)
    for token in ordered[:1] + ordered[-1:]:
        if not 0 <= token.id < MAX_TOKEN_ID:
            raise LoadError(
                f"The added token {token.content!r} has the id {token.id}, outside 0 to "
                f"{MAX_TOKEN_ID - 1}. Download the model's files again."
            )
    return replace(pipeline, added_tokens=tuple(ordered))


def _content(entry: object) -> str | None:
    content = entry.get("content") if isinstance(entry, dict) else entry
    return content if isinstance(content, str) else None
