"""`Matcher`: where one reply stands in a grammar."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

from tokenlane.errors import InvalidInput
from tokenlane.grammar.refusals import Subject
from tokenlane.grammar.sources import Kind
from tokenlane.tokenizer.checks import check_id
from tokenlane.tokenizer.core import Core

if TYPE_CHECKING:
    from llguidance import LLMatcher

MatcherKind = Kind | Literal["structural_tag"]
# llguidance's lexer has a budget of work, which is renewed only when a mask is computed.
_ACCEPTS_A_MASK = 64


class Matcher:
    """It belongs to one reply. Get one from `GrammarCompiler.compile`."""

    def __init__(
        self,
        build: Callable[[], "LLMatcher"],
        core: Core,
        kind: MatcherKind,
        source: Any,
        subject: Subject,
    ) -> None:
        self._build = build
        self._core = core
        self._subject = subject
        # llguidance's state, once there is one. It is a list so that threads can take it safely.
        self._built: list[LLMatcher] = []
        # The ids that end the reply, besides the model's own, which llguidance knows.
        self._further_end_ids: frozenset[int] = frozenset()
        self._has_moved = False
        self._accepts_left = _ACCEPTS_A_MASK
        # The grammar as it is enforced, for an engine that applies it by itself.
        self.kind = kind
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
        bits = self._mask()
        target[:] = bits[: len(target)].ljust(len(target), b"\0")
        if self._further_end_ids and self.is_complete:
            for token_id in self._further_end_ids:
                target[token_id // 8] |= 1 << token_id % 8

    def accept(self, token_id: int) -> bool:
        """Move past a sampled id. If the grammar forbids it, stay and give False."""
        token_id = check_id(token_id, 2**32, "token_id")
        if token_id in self._core.end_ids:
            return self.is_complete
        if token_id in self._further_end_ids and self.is_complete:
            return True
        self._has_moved = True
        self._accepts_left -= 1
        if self._accepts_left < 0:
            self._mask()
        accepted = (
            token_id < self._core.vocab_size and self._state.try_consume_tokens([token_id]) == 1
        )
        check_state(self._state, self._subject)
        return accepted

    def copy(self) -> "Matcher":
        """Another matcher at the same place."""
        other = copy.copy(self)
        other._built = []
        if self._has_moved:
            other._built.append(self._state.deep_copy())
        else:
            # llguidance's copies share one lexer, with its limits. So a copy for another reply
            # takes this state, if there is one, and this matcher builds another when it needs to.
            with suppress(IndexError):
                other._built.append(self._built.pop())
        return other

    @property
    def _state(self) -> "LLMatcher":
        if not self._built:
            self._built.append(self._build())
        return self._built[0]

    def _mask(self) -> bytes:
        self._accepts_left = _ACCEPTS_A_MASK
        bits = self._state.compute_bitmask()
        check_state(self._state, self._subject)
        return bits


def prepared(matcher: Matcher) -> Matcher:
    """For the rest of the package: do now the work that the matcher's first use would."""
    matcher._mask()
    return matcher


def copy_ending_at(matcher: Matcher, end_ids: frozenset[int]) -> Matcher:
    """For the rest of the package: a copy that allows these ids wherever the reply may end."""
    other = matcher.copy()
    other._further_end_ids = end_ids - matcher._core.end_ids
    return other


def check_state(state: "LLMatcher", subject: Subject) -> None:
    """llguidance never raises: a refusal is a state."""
    if state.is_error():
        raise subject.refusal(state.get_error())
