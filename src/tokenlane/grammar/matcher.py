"""`Matcher`: where one reply stands in a grammar."""

import copy
from typing import TYPE_CHECKING, Any, Literal

from tokenlane.errors import InvalidInput
from tokenlane.grammar.refusals import refusal
from tokenlane.grammar.sources import Kind
from tokenlane.tokenizer.checks import check_id
from tokenlane.tokenizer.core import Core

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Matcher:
    """It belongs to one reply. Get one from `GrammarCompiler.compile`."""

    def __init__(self, state: "LLMatcher", core: Core, kind: Kind, source: Any) -> None:
        self._state = state
        self._core = core
        # The grammar as it is enforced, for an engine that applies it by itself.
        self.kind: Kind | Literal["structural_tag"] = kind
        self.source = source

    @property
    def is_complete(self) -> bool:
        """Whether the reply may end here."""
        return self._state.is_accepting()

    def fill_bitmask(self, bitmask: Any) -> None:
        """Set bit `i % 32` of word `i // 32` if id `i` may come next, and clear all others.

        `bitmask` is a writable buffer with a bit for each logit, such as an int32 array.
        """
        try:
            target = memoryview(bitmask).cast("B")
        except TypeError:
            target = memoryview(b"")
        if target.readonly or 8 * len(target) < self._core.vocab_size:
            raise InvalidInput(
                f"bitmask must be a writable, contiguous buffer of {self._core.vocab_size} bits "
                "or more, such as a bytearray or a NumPy array.",
                param="bitmask",
            )
        bits = self._state.compute_bitmask()
        check_state(self._state, self.kind)
        target[:] = bits[: len(target)].ljust(len(target), b"\0")

    def accept(self, token_id: int) -> bool:
        """Move past a sampled id. If the grammar forbids it, stay and give False."""
        token_id = check_id(token_id, 2**32, "token_id")
        if token_id in self._core.end_ids:
            return self.is_complete
        accepted = (
            token_id < self._core.vocab_size and self._state.try_consume_tokens([token_id]) == 1
        )
        check_state(self._state, self.kind)
        return accepted

    def copy(self) -> "Matcher":
        """Another matcher at the same place."""
        other = copy.copy(self)
        other._state = self._state.deep_copy()
        return other


def check_state(state: "LLMatcher", kind: str) -> None:
    """llguidance never raises: a refusal is a state."""
    if state.is_error():
        raise refusal(kind, state.get_error())
