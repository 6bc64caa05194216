"""How long a prompt may be, and the refusal of a longer one."""

from msgspec import Struct

from tokenlane.errors import InvalidInput
from tokenlane.service.request import Fit


class ContextExceeded(InvalidInput):
    """A prompt is too long. A client that recognises this trims its history and tries again."""


class PromptLimits(Struct, frozen=True):
    fit: Fit = Fit()
    context: int | None = None
    # The ids that the reply will need.
    reserved: int = 0

    @property
    def limit(self) -> int | None:
        """The most ids that a prompt may have."""
        asked = self.fit.max_prompt_tokens
        if self.context is None:
            return asked
        free = self.context - self.reserved
        if free < 1:
            raise InvalidInput(
                f"max_tokens is {self.reserved}, which leaves no room for a prompt: the maximum "
                f"context length is {self.context} tokens. Lower it.",
                param="max_tokens",
            )
        return min(free, asked or free)

    @property
    def kept(self) -> int | None:
        """How many ids are left after truncation, if that was asked for."""
        count = self.fit.truncate
        if count is None:
            return None
        if count == -1:
            return self.limit
        if not 0 < count <= (self.context or count):
            raise InvalidInput(
                f"truncate_prompt_tokens is {count}, but must be -1, or from 1 to the "
                f"context length ({self.context}).",
                param="truncate_prompt_tokens",
            )
        return count

    def truncated(self, ids: list[int]) -> list[int]:
        kept = self.kept
        if kept is None:
            return ids
        return ids[-kept:] if self.fit.side == "left" else ids[:kept]

    def check(self, count: int, param: str, *, is_exact: bool = True) -> None:
        limit = self.limit
        if limit is None or count <= limit:
            return
        size = count if is_exact else f"at least {count}"
        fix = "Shorten it, or set truncate_prompt_tokens." if self.context else "Shorten it."
        message = f"The prompt has {size} tokens but the limit is {limit}. {fix}"
        raise self.refusal(message, count, param)

    def refusal(self, message: str, count: int, param: str | None) -> ContextExceeded:
        """Clients know this error by Anthropic's wording or by OpenAI's, so it has both."""
        details = f"The prompt is too long: {count} tokens > {self.limit} maximum."
        if self.context:
            for_reply = f", less {self.reserved} for the reply" if self.reserved else ""
            details += f" The maximum context length is {self.context} tokens{for_reply}."
        return ContextExceeded(f"{message} ({details})", param=param)
