"""tokenizers 1.x, whose compiled tokenizer is immutable."""

from collections.abc import Sequence

import tokenizers
from msgspec.structs import replace

from tokenlane.model.pipeline import Pipeline
from tokenlane.once import Once
from tokenlane.tokenizer.backends import Match, ids_reader


class Tokenizers1:
    name = "tokenizers-1"

    def __init__(self, pipeline: Pipeline) -> None:
        # The library can only switch off special tokens. With every added token made special,
        # one compiled tokenizer matches either every added token or none.
        all_special = tuple(replace(token, special=True) for token in pipeline.added_tokens)
        self._main = main = _compile(replace(pipeline, added_tokens=all_special))
        # Matching only the non-special tokens needs a second one, with the model's own flags.
        self._true_flags = Once(
            lambda: main if all_special == pipeline.added_tokens else _compile(pipeline)
        )
        self._ids = ids_reader(pipeline, main)

    def encode(self, text: str, match: Match) -> list[int]:
        compiled = self._true_flags() if match == "non-special" else self._main
        return self._ids(compiled.encode(text, encode_special_tokens=match != "all"))

    def encode_batch(self, texts: Sequence[str], match: Match) -> list[list[int]]:
        compiled = self._true_flags() if match == "non-special" else self._main
        encodings = compiled.encode_batch(texts, encode_special_tokens=match != "all")
        return [self._ids(encoding) for encoding in encodings]

    def encode_with_offsets(self, text: str, match: Match) -> None:
        return None

    def spelling(self, token_id: int) -> str | None:
        spelling: str | None = self._main.id_to_token(token_id)
        return spelling

    def id_of(self, spelling: str) -> int | None:
        token_id: int | None = self._main.token_to_id(spelling)
        return token_id


def _compile(pipeline: Pipeline) -> "tokenizers.CompiledTokenizer":
    return tokenizers.Tokenizer.from_str(replace(pipeline, post_processor=None).to_json()).compile()
