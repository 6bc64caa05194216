"""tokenizers numbers added tokens in order, closing gaps. The model's files keep their gaps."""

from collections.abc import Callable
from typing import Any

from tokenlane.model.pipeline import Pipeline


def ids_reader(pipeline: Pipeline, library: Any) -> Callable[[Any], list[int]]:
    """A function from one of the library's encodings to the ids that the files mean."""
    moved = {
        given: token.id
        for token in pipeline.added_tokens
        if (given := library.token_to_id(token.content)) != token.id
    }
    if moved:
        return lambda encoding: [moved.get(i, i) for i in encoding.ids]
    return lambda encoding: encoding.ids
