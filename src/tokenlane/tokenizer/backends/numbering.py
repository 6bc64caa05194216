"""tokenizers numbers added tokens in order, closing gaps. The model's files keep their gaps."""

from collections.abc import Callable
from operator import attrgetter

import tokenizers

from tokenlane.model.pipeline import Pipeline

IdsReader = Callable[["tokenizers.Encoding"], list[int]]


def ids_reader(pipeline: Pipeline, library: tokenizers.Tokenizer) -> IdsReader:
    """A function from one of the library's encodings to the ids that the files mean."""
    moved = {
        given: token.id
        for token in pipeline.added_tokens
        if (given := library.token_to_id(token.content)) != token.id
    }
    if moved:
        vocab = pipeline.vocab()
        in_use = set(vocab.values())
        for token in pipeline.added_tokens:
            if token.content not in vocab and library.token_to_id(token.content) in in_use:
                raise ValueError(f"the vocabulary skips ids, and {token.content!r} gets one in use")
        return lambda encoding: [moved.get(i, i) for i in encoding.ids]
    return attrgetter("ids")
