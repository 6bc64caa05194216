"""A route as a value: the dispatcher and the OpenAPI document both read the same table."""

import random
import re
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from tokenlane.server.errors import HttpError, error_body
from tokenlane.server.metrics import Metrics
from tokenlane.server.usage import Usage
from tokenlane.service.model import ServedModel

Headers = list[tuple[bytes, bytes]]
# A client's own value is taken only if it is safe in a header and in a log.
_is_plain = re.compile(rb"[!-~]{1,256}").fullmatch
_TRACE_HEADERS = (b"traceparent", b"tracestate")


class Call:
    """One request, as a handler is given it beside its decoded body."""

    __slots__ = (
        "body_bytes",
        "failed_with",
        "headers",
        "metrics",
        "model",
        "path_tail",
        "reply_headers",
        "request_id",
        "started",
        "usage",
    )

    def __init__(self, model: ServedModel, metrics: Metrics, headers: Headers) -> None:
        self.started = perf_counter()
        self.model = model
        self.metrics = metrics
        self.headers = dict(headers)
        self.body_bytes = 0
        # What stands for the `{name}` at the end of a route's path.
        self.path_tail = ""
        self.usage = Usage()
        # The status of an error that came after a stream had begun with 200.
        self.failed_with: int | None = None
        request_id = self.headers.get(b"x-request-id")
        if not (request_id and _is_plain(request_id)):
            request_id = b"%016x" % random.getrandbits(64)
        self.request_id = request_id.decode()
        self.reply_headers: Headers = [(b"x-request-id", request_id)]

    def count_prompt(self, tokens: int) -> None:
        self.usage.prompt_tokens = tokens
        self.model.counts.prompt_tokens.observe(tokens)

    def trace_headers(self) -> dict[str, str]:
        """The headers by which an engine's logs and traces can be tied to this request."""
        headers = {"x-request-id": self.request_id}
        for name in _TRACE_HEADERS:
            if _is_plain(value := self.headers.get(name, b"")):
                headers[name.decode()] = value.decode()
        return headers


@dataclass(frozen=True)
class Route:
    """The handler returns a value to send as JSON, an `Answer`, or a Starlette response."""

    method: str
    path: str
    handler: Callable[[Call, Any], Coroutine[Any, Any, Any]]
    request: Any = None
    response: Any = None
    # Whether it answers without the API key.
    public: bool = False
    # Whether the handler may be tried outside a task: it gives JSON, and calls `before_waiting`.
    quick: bool = False
    media_types: tuple[str, ...] = ("application/json",)
    # An error in its protocol's shape. That may have another status for it, which is set here.
    error_body: Callable[[HttpError], object] = error_body
