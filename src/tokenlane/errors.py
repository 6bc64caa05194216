"""Every error that tokenlane raises. Each message says what was wrong and how to fix it."""


class TokenlaneError(Exception):
    """The base of all tokenlane errors."""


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
