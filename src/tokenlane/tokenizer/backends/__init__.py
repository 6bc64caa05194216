"""The libraries that encode, behind one interface."""

import importlib.util
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, Literal, Protocol

from tokenlane import forks
from tokenlane.errors import InvalidInput, LoadError
from tokenlane.model.pipeline import Pipeline

# Which added tokens are matched in a text. The rest are encoded as the characters they spell.
Match = Literal["all", "non-special", "none"]
Span = tuple[int, int]
CHOICES = ("auto", "tokenizers", "fastokens")


class Backend(Protocol):
    """Adds no special tokens and never truncates. Any number of threads may call it."""

    name: str

    def encode(self, text: str, match: Match) -> list[int]: ...

    def encode_batch(self, texts: Sequence[str], match: Match) -> list[list[int]]: ...

    def encode_with_offsets(self, text: str, match: Match) -> tuple[list[int], list[Span]] | None:
        """None if the library has no offsets."""

    def spelling(self, token_id: int) -> str | None:
        """A token as the model's vocabulary writes it."""

    def id_of(self, spelling: str) -> int | None: ...


def check_choice(choice: str) -> None:
    if choice not in CHOICES:
        raise InvalidInput(
            f"There is no backend {choice!r}. Use one of {', '.join(CHOICES)}.", param="backend"
        )


def has_tokenizers_1() -> bool:
    import tokenizers

    return hasattr(tokenizers, "CompiledTokenizer")


def choose_backend(pipeline: Pipeline) -> tuple[str, str]:
    """What "auto" means for a pipeline in this environment, and why."""
    from tokenlane.tokenizer.backends.fastokens import why_not_fastokens

    if has_tokenizers_1():
        return "tokenizers", "tokenizers 1.x is installed"
    if importlib.util.find_spec("fastokens") is None:
        return "tokenizers", "fastokens is not installed"
    if reason := why_not_fastokens(pipeline):
        return "tokenizers", reason
    return "fastokens", "it is exact on this pipeline, and faster than tokenizers 0.2x"


@forks.held_off()
def open_backend(pipeline: Pipeline, choice: str) -> Backend:
    import tokenizers

    from tokenlane.tokenizer.backends.fastokens import Fastokens
    from tokenlane.tokenizer.backends.tokenizers_0 import Tokenizers0
    from tokenlane.tokenizer.backends.tokenizers_1 import Tokenizers1

    try:
        base = Tokenizers1(pipeline) if has_tokenizers_1() else Tokenizers0(pipeline)
        # The libraries build their tables on first use, under a lock that a fork must not inherit.
        with suppress(Exception):
            base.encode("A é1.", "all")
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # tokenizers raises bare Exceptions, and Rust panics.
        raise LoadError(
            f"tokenizers {tokenizers.__version__} cannot load this tokenizer ({error}). "
            "Download the model's files again, or install the other line of tokenizers (0.x, 1.x)."
        ) from error
    if choice == "auto":
        choice, _ = choose_backend(pipeline)
    return Fastokens(pipeline, base) if choice == "fastokens" else base


def ids_reader(pipeline: Pipeline, library: Any) -> Callable[[Any], list[int]]:
    """A function from one of the library's encodings to the ids that the files mean.

    tokenizers numbers added tokens in order, closing gaps. The model's files keep their gaps.
    """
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
