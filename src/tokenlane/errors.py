"""Every error that tokenlane raises. Each message says what was wrong and how to fix it."""

from typing import Any

from tokenlane import stored


class TokenlaneError(Exception):
    """The base of all tokenlane errors."""

    def __reduce__(self) -> str | tuple[Any, ...]:
        is_ours = type(self).__module__.startswith("tokenlane.")
        return stored.reduce(self) if is_ours else super().__reduce__()


class InvalidInput(TokenlaneError, ValueError):
    """The caller's fault. `param` names the parameter; over HTTP this is a 400."""

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class LoadError(TokenlaneError):
    """A model's files cannot be found, read or used."""


class PoolError(TokenlaneError):
    """A pool cannot start, is full or is closed. Over HTTP this is a 503."""


class EngineError(TokenlaneError):
    """An inference engine failed or cannot be reached."""


# The rest are not public. They tell the server how to answer, even from another process.


class Avoidable(InvalidInput):
    """A refusal whose advice names an `option`. A protocol that lacks it gives its own advice."""

    def __init__(self, problem: str, advice: str, *, option: str | None, param: str | None) -> None:
        super().__init__(f"{problem} {advice}", param=param)
        self.problem = problem
        self.advice = advice
        self.option = option


class ContextExceeded(Avoidable):
    """A prompt is too long. A client that recognises this trims its history and tries again."""

    # How many tokens the prompt has at least.
    count = 0


class TooMuchHistory(Avoidable):
    """A limit other than that on tokens is passed, and dropping turns may help."""


class UnknownModel(InvalidInput):
    """A request names a model that is not the one served."""


class UnknownEpisode(InvalidInput):
    """A request names an episode that its key does not have."""


class Conflict(InvalidInput):
    """An episode is opened again with other options."""


class Unavailable(TokenlaneError):
    """The server or its engine has no room for a request now. The client is told to try again."""

    def __init__(self, message: str, status: int = 503, retry_after: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class DeadlinePassed(EngineError):
    """A reply took longer than the operator allows."""
