"""fastokens, in front of a tokenizers backend that takes whatever it cannot do exactly."""

import importlib.util
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from tokenlane import forks
from tokenlane.errors import LoadError
from tokenlane.model.pipeline import Pipeline, steps
from tokenlane.once import Once
from tokenlane.tokenizer.backends import Backend, Match, Span
from tokenlane.tokenizer.split_patterns import is_known_step

# Loading takes a second or two and 100 MB, which a program with only short texts never earns back.
FIRST_NEED_CHARS = 1024
# tokenizers takes this letter for an "s" in a contraction, and fastokens does not.
_LONG_S = "ſ"


def why_not_fastokens(pipeline: Pipeline) -> str | None:
    """None for the pipelines on which it is known to be exact."""
    splits = list(steps(pipeline.pre_tokenizer))
    settings = pipeline.settings()
    if not any(step["type"] == "ByteLevel" for step in splits) or settings.end_of_word_suffix:
        return "fastokens is used only for byte-level BPE"
    if any(step["type"] != "NFC" for step in steps(pipeline.normalizer)):
        return "fastokens is not known to be exact with this normalizer"
    if not all(is_known_step(step) and not step.get("add_prefix_space") for step in splits):
        return "fastokens is not known to be exact with this pre-tokenizer"
    if any(token.single_word or token.lstrip or token.rstrip for token in pipeline.added_tokens):
        return "fastokens is not known to be exact with added tokens that look at their neighbours"
    return None


class Fastokens:
    name = "fastokens"

    def __init__(self, pipeline: Pipeline, base: Backend) -> None:
        if importlib.util.find_spec("fastokens") is None:
            raise LoadError('fastokens is not installed. Install it, or use backend="auto".')
        if reason := why_not_fastokens(pipeline):
            raise LoadError(f'{reason}. Use backend="auto" for this model.')
        self._base = base
        self._fast = Once(lambda: _load(pipeline))

    def encode(self, text: str, match: Match) -> list[int]:
        if "fastokens" in forks.inherited or _LONG_S in text:
            return self._base.encode(text, match)
        # A short text uses fastokens only if a long one has loaded it already.
        fast = self._fast.value if len(text) < FIRST_NEED_CHARS else self._fast()
        if not fast:
            return self._base.encode(text, match)
        try:
            if match == "none":
                encoding = fast.encode_ordinary(text)
            else:
                encoding = fast.encode(text, split_special_tokens=match != "all")
        except ValueError:
            # The vocabulary lacks one of the bytes, or the regex engine has reached a limit.
            return self._base.encode(text, match)
        ids: list[int] = encoding.ids
        return ids

    def encode_batch(self, texts: Sequence[str], match: Match) -> list[list[int]]:
        if "fastokens" not in forks.inherited and sum(map(len, texts)) >= FIRST_NEED_CHARS:
            self._fast()
        return [self.encode(text, match) for text in texts]

    def encode_with_offsets(self, text: str, match: Match) -> tuple[list[int], list[Span]] | None:
        return self._base.encode_with_offsets(text, match)

    def spelling(self, token_id: int) -> str | None:
        return self._base.spelling(token_id)

    def id_of(self, spelling: str) -> int | None:
        return self._base.id_of(spelling)


@forks.held_off()
def _load(pipeline: Pipeline) -> Any:
    """False if fastokens refuses the pipeline; the base backend then does all the work."""
    import fastokens

    try:
        fast = fastokens.Tokenizer.from_json_str(replace(pipeline, post_processor=None).to_json())
    except ValueError:
        return False
    fast.enable_segment_cache(0)
    if any(fast.token_to_id(token.content) != token.id for token in pipeline.added_tokens):
        return False
    return fast
