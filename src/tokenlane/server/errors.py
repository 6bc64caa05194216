"""Errors in vLLM's shape."""

import re

import msgspec

from tokenlane.errors import EngineError, InvalidInput, PoolError, TokenlaneError
from tokenlane.service.completion import DeadlinePassed
from tokenlane.service.service import UnknownModel

_TYPES = {
    400: "BadRequestError",
    401: "AuthenticationError",
    404: "NotFoundError",
    405: "MethodNotAllowedError",
    408: "RequestTimeoutError",
    413: "RequestTooLargeError",
    500: "InternalServerError",
    502: "BadGatewayError",
    503: "ServiceUnavailableError",
    504: "GatewayTimeoutError",
}
_STATUSES = {UnknownModel: 404, PoolError: 503, DeadlinePassed: 504, EngineError: 502}
_FIELD = re.compile(r"(?:at `\$\.|required field `)([^`]+)`$")


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: int


class ErrorResponse(msgspec.Struct):
    error: ErrorDetail


class HttpError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, kind: str | None = None
    ) -> None:
        # A message can quote a caller's broken text, which JSON could not carry.
        message = message.encode(errors="backslashreplace").decode()
        self.status = status
        self.body = ErrorResponse(ErrorDetail(message, kind or _TYPES[status], param, status))


def http_error(error: TokenlaneError) -> HttpError:
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 400)
    return HttpError(status, str(error), error.param if isinstance(error, InvalidInput) else None)


def schema_error(error: Exception) -> HttpError:
    """For a body that does not decode. vLLM gives these the type "Bad Request"."""
    reason = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    field = _FIELD.search(reason)
    param = f"body.{field[1]}" if field else "body"
    return HttpError(400, f"The request body is not valid: {reason:.300}.", param, "Bad Request")
