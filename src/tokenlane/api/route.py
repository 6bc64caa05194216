"""A route as a value, what its handler is given, and how it asks for a generation."""

import random
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from msgspec import Struct

from tokenlane.api.errors import HttpError, error_body
from tokenlane.api.ignored import name_ignored_in
from tokenlane.generation.episodes.episode import Episode
from tokenlane.generation.model import ServedModel
from tokenlane.generation.plan import Plan
from tokenlane.generation.request import GenerationRequest
from tokenlane.generation.updates import Update
from tokenlane.prompt import count_ids
from tokenlane.reply.events import Block

JSON_OR_EVENTS = ("application/json", "text/event-stream")
Headers = list[tuple[bytes, bytes]]
# A client's own value is taken only if it is safe in a header and in a log.
_is_plain = re.compile(rb"[!-~]{1,256}").fullmatch
_TRACE_HEADERS = (b"traceparent", b"tracestate")


class Usage(Struct):
    prompt_tokens: int = 0
    # Each prompt has so many replies, and counts once.
    n: int = 1
    completion_tokens: int = 0
    # Those of the completion tokens that were reasoning.
    reasoning_tokens: int = 0
    # Those of the prompt tokens that the engine had in its cache, if it says.
    cached_tokens: int | None = None
    # Whether that count is left out, as it would tell one key of another's prompts.
    hides_cached: bool = False

    def add(self, update: Update) -> None:
        self.completion_tokens += len(update.ids)
        if update.finish:
            self.reasoning_tokens += update.finish.reasoning_tokens
        if update.cached_tokens is None or self.hides_cached:
            return
        if update.choice % self.n == 0:
            self.cached_tokens = (self.cached_tokens or 0) + update.cached_tokens


class Call:
    """One request, as a handler is given it beside its decoded body."""

    __slots__ = (
        "body_bytes",
        "episode",
        "episode_id",
        "failed_with",
        "headers",
        "model",
        "path_tail",
        "reply_headers",
        "request_id",
        "started",
        "usage",
    )

    def __init__(self, model: ServedModel, headers: Headers) -> None:
        self.started = perf_counter()
        self.model = model
        self.headers = dict(headers)
        self.body_bytes = 0
        # What stands for the `{name}` at the end of a route's path.
        self.path_tail = ""
        # The id in a path under /episodes/, and that episode once it has been found.
        self.episode_id = ""
        self.episode: Episode | None = None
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
        """The headers by which an engine can tie its work to this request."""
        headers = {"x-request-id": self.request_id}
        for name in _TRACE_HEADERS:
            if _is_plain(value := self.headers.get(name, b"")):
                headers[name.decode()] = value.decode()
        return headers


class Writer(ABC):
    """A protocol's way to write replies. A request uses the first two methods, or the others."""

    @abstractmethod
    def add(self, update: Update) -> None: ...

    @abstractmethod
    def whole(self) -> object:
        """The answer that the updates add up to, as a value to send as JSON."""

    @abstractmethod
    def stream(self, update: Update) -> bytes:
        """The server-sent events for an update."""

    @abstractmethod
    def text_writer(self, block: Block) -> Callable[[str], bytes] | None:
        """As `stream`, for more text of an only reply's open block. None if that needs the ids."""

    @abstractmethod
    def end_stream(self) -> bytes: ...

    def ping(self) -> bytes:
        """What keeps a quiet stream open, and changes no reply. Clients skip a comment."""
        return b": keep-alive\n\n"


class Answer(Struct):
    """What a handler returns to have the server run a plan, and send what the writer makes."""

    plan: Plan
    writer: Writer
    is_stream: bool


async def plan_generation(call: Call, request: GenerationRequest) -> Plan:
    engine = call.model.check_engine()
    # A name that is not known may be that of an adapter which was loaded since.
    if engine.needs_probe() or not call.model.serves(request.model):
        await call.model.refresh()
    plan = await call.model.plan(request, episode=call.episode)
    name_ignored_in(call, plan.prompts[0])
    call.count_prompt(plan.prompt_tokens)
    call.usage.n = request.n
    call.usage.hides_cached = call.model.shares_engine_cache
    return plan


async def count_tokens(call: Call, request: GenerationRequest) -> int:
    [rendered] = await call.model.prompts_to_count(request, call.episode)
    name_ignored_in(call, rendered)
    return count_ids(rendered.prompt)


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
    # Whether it answers a page of any origin.
    any_origin: bool = False
    # Whether it answers a POST as it does a GET.
    also_post: bool = False
    media_types: tuple[str, ...] = ("application/json",)
    # An error in its protocol's shape. That may have another status for it, which is set here.
    error_body: Callable[[HttpError], object] = error_body

    def answers_as_get(self, method: str) -> bool:
        return self.method == "GET" and (method == "HEAD" or (method == "POST" and self.also_post))
