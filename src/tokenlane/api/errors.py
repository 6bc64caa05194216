"""Errors with their HTTP status, and vLLM's shape for them."""

import logging
import re
from collections.abc import Mapping

import msgspec

from tokenlane.errors import (
    Avoidable,
    Conflict,
    DeadlinePassed,
    EngineError,
    InvalidInput,
    PoolError,
    TokenlaneError,
    Unavailable,
    UnknownEpisode,
    UnknownModel,
)

_TYPES = {
    400: "BadRequestError",
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    405: "MethodNotAllowedError",
    408: "RequestTimeoutError",
    409: "ConflictError",
    413: "RequestTooLargeError",
    415: "UnsupportedMediaTypeError",
    429: "RateLimitError",
    431: "RequestHeaderTooLargeError",
    500: "InternalServerError",
    502: "BadGatewayError",
    503: "ServiceUnavailableError",
    504: "GatewayTimeoutError",
}
_STATUSES = {
    UnknownModel: 404,
    UnknownEpisode: 404,
    Conflict: 409,
    PoolError: 503,
    DeadlinePassed: 504,
    EngineError: 502,
}
_FIELD = re.compile(r"(?:at `\$\.|required field `)([^`]+)`$")
_log = logging.getLogger("tokenlane")


class Disconnected(Exception):
    """The client went away, or no longer reads."""


class HttpError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, kind: str | None = None
    ) -> None:
        self.status = status
        # A message can quote a caller's broken text, which JSON could not carry.
        self.message = message.encode(errors="backslashreplace").decode()
        self.param = param
        self.kind = kind or _TYPES[status]
        self.cause: TokenlaneError | None = None
        self.headers: dict[bytes, bytes] = {}
        if status in (429, 503):
            self.headers[b"retry-after"] = b"1"

    def with_advice(self, by_option: Mapping[str, str]) -> str:
        """The message, with a protocol's own advice in place of an option that it lacks."""
        cause = self.cause
        if isinstance(cause, Avoidable) and cause.option and cause.option in by_option:
            return f"{cause.problem} {by_option[cause.option]}"
        return self.message


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: int


class ErrorResponse(msgspec.Struct):
    error: ErrorDetail


def error_body(error: HttpError) -> ErrorResponse:
    return ErrorResponse(ErrorDetail(error.message, error.kind, error.param, error.status))


def http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if not isinstance(error, TokenlaneError):
        _log.error("A request failed unexpectedly.", exc_info=error)
        return HttpError(500, "This is a fault in tokenlane. The server's log has the details.")
    if isinstance(error, Unavailable):
        busy = HttpError(error.status, str(error))
        if error.retry_after:
            busy.headers[b"retry-after"] = error.retry_after.encode()
        return busy
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 400)
    param = error.param if isinstance(error, InvalidInput) else None
    failure = HttpError(status, str(error), param)
    failure.cause = error
    return failure


def schema_error(error: Exception) -> HttpError:
    """For a body that does not decode. vLLM gives these the type "Bad Request"."""
    if isinstance(error, InvalidInput):
        return http_error(error)
    reason = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    field = _FIELD.search(reason)
    param = f"body.{field[1]}" if field else "body"
    message = f"The request body is not valid: {reason:.300}."
    if not isinstance(error, msgspec.ValidationError):
        message += " Send JSON in UTF-8."
    return HttpError(400, message, param, "Bad Request")
