"""The tokens that a request has used."""

from msgspec import Struct

from tokenlane.service.choice import Update


class Usage(Struct):
    prompt_tokens: int = 0
    # Each prompt has so many replies, and counts once.
    n: int = 1
    completion_tokens: int = 0
    # Those of the completion tokens that were reasoning.
    reasoning_tokens: int = 0
    # Those of the prompt tokens that the engine had in its cache, if it says.
    cached_tokens: int | None = None

    def add(self, update: Update) -> None:
        self.completion_tokens += len(update.ids)
        if update.finish:
            self.reasoning_tokens += update.finish.reasoning_tokens
        if update.cached_tokens is not None and update.choice % self.n == 0:
            self.cached_tokens = (self.cached_tokens or 0) + update.cached_tokens
