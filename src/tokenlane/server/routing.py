"""A route as a value: the dispatcher and the OpenAPI document both read the same table."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from tokenlane.server.metrics import Metrics
from tokenlane.service.service import Service


class Call(Struct, frozen=True):
    """What a handler is given, beside its decoded body."""

    service: Service
    metrics: Metrics
    body_bytes: int


@dataclass(frozen=True)
class Route:
    """The handler returns a value to send as JSON, or a Starlette response."""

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
