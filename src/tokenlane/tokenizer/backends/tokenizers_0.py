"""tokenizers 0.2x, which takes its options through setters.

Threads would race on those, so there is one tokenizer object for each way to match added tokens.
"""

from collections.abc import Sequence

import tokenizers

from tokenlane import forks
from tokenlane.model.pipeline import Pipeline
from tokenlane.tokenizer.backends import Match, Span, ids_reader


class Tokenizers0:
    name = "tokenizers-0"

    def __init__(self, pipeline: Pipeline) -> None:
        self._main = main = tokenizers.Tokenizer.from_str(pipeline.to_json())
        non_special = _over_same_model(main)
        added = main.get_added_tokens_decoder()
        non_special.add_tokens([added[token_id] for token_id in sorted(added)])
        non_special.encode_special_tokens = True
        self._by_match = {"all": main, "non-special": non_special, "none": _over_same_model(main)}
        self._ids = ids_reader(pipeline, main)

    def encode(self, text: str, match: Match) -> list[int]:
        # Only batch calls release the GIL. A batch of one stays on this thread, even in a fork.
        [encoding] = self._by_match[match].encode_batch_fast([text], add_special_tokens=False)
        return self._ids(encoding)

    def encode_batch(self, texts: Sequence[str], match: Match) -> list[list[int]]:
        if "tokenizers" in forks.inherited:
            return [self.encode(text, match) for text in texts]
        encodings = self._by_match[match].encode_batch_fast(texts, add_special_tokens=False)
        return [self._ids(encoding) for encoding in encodings]

    def encode_with_offsets(self, text: str, match: Match) -> tuple[list[int], list[Span]]:
        [encoding] = self._by_match[match].encode_batch([text], add_special_tokens=False)
        return self._ids(encoding), encoding.offsets

    def spelling(self, token_id: int) -> str | None:
        spelling: str | None = self._by_match["none"].id_to_token(token_id)
        return spelling

    def id_of(self, spelling: str) -> int | None:
        token_id: int | None = self._by_match["none"].token_to_id(spelling)
        return token_id


def _over_same_model(main: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """The same pipeline with no added tokens. It shares the vocabulary, so it costs nothing."""
    twin = tokenizers.Tokenizer(main.model)
    for stage in ("normalizer", "pre_tokenizer", "post_processor"):
        if (component := getattr(main, stage)) is not None:
            setattr(twin, stage, component)
    return twin
