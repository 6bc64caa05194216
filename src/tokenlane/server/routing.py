"""A route as a value: the dispatcher and the OpenAPI document both read the same table."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenlane.server.metrics import Metrics
from tokenlane.service.service import Service


class Call(NamedTuple):
    """What a handler is given, beside its decoded body."""

    service: Service
    metrics: Metrics
    body_bytes: int


@dataclass(frozen=True)
class Route:
    """The handler returns a value to send as JSON, or a Starlette response."""

    method: str
    path: str
    handler: Callable[[Call, Any], Awaitable[Any]]
    request: Any = None
    response: Any = None
    # Whether it answers without the API key.
    public: bool = False
    media_types: tuple[str, ...] = ("application/json",)
