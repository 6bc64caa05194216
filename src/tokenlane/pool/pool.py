"""`TokenizerPool`: a tokenizer's and a renderer's calls, without blocking the event loop."""

import asyncio
import math
import os
import pickle
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, Final, NamedTuple, Self, TypeVar, Unpack, get_args

from tokenlane.chat.masks.example import Example
from tokenlane.chat.messages.conversation import conversation_of
from tokenlane.chat.renderer import Renderer
from tokenlane.chat.templates.budget import weigh
from tokenlane.errors import InvalidInput, PoolError
from tokenlane.plain import plain_copy
from tokenlane.pool import jobs
from tokenlane.pool.backlog import LARGE_CHARS
from tokenlane.pool.keywords import (
    DecodeOptions,
    EncodeOptions,
    ExampleOptions,
    PoolKind,
    RenderOptions,
)
from tokenlane.pool.processes import ProcessWorker
from tokenlane.pool.ray_actors import RayWorker, actor_class, check_actor_options
from tokenlane.pool.ray_session import ray_session
from tokenlane.pool.remote_worker import Setup, pack, unpack
from tokenlane.pool.scheduler import CLOSED, Limits, Scheduler
from tokenlane.pool.threads import ThreadWorker
from tokenlane.pool.worker import Worker
from tokenlane.prompt import Prompt, count_ids
from tokenlane.tokenizer.checks import check_count, check_list, check_text
from tokenlane.tokenizer.tokenizer import Tokenizer

T = TypeVar("T")
DEFAULT_MAX_QUEUE = 1024
DEFAULT_START_TIMEOUT = 60.0
DEFAULT_CALL_TIMEOUT = 30.0
# The size to give for work that could take any time, however short its input is.
HEAVY = 2**31
# How many characters each backend encodes in about two milliseconds.
_INLINE_CHARS = {"tokenizers-0": 2 * 1024, "tokenizers-1": 64 * 1024, "fastokens": 32 * 1024}
_MOST_BY_DEFAULT = 8
_NESTED_OPTIONS: Final = ("tools", "tool_choice", "template_kwargs")


class TokenizerPool:
    """Use it as `async with TokenizerPool(...) as pool`, on one event loop.

    Calls that are unfinished when the block ends raise `PoolError`.
    """

    def __init__(
        self,
        source: Tokenizer | Renderer,
        *,
        kind: PoolKind = "thread",
        size: int | None = None,
        max_queue: int = DEFAULT_MAX_QUEUE,
        start_timeout: float = DEFAULT_START_TIMEOUT,
        call_timeout: float = DEFAULT_CALL_TIMEOUT,
        ray_address: str | None = None,
        actor_options: Mapping[str, Any] | None = None,
    ) -> None:
        """`size=0` runs everything inline. Past `max_queue` unfinished calls, a call raises.

        A worker that is silent for `call_timeout` seconds is replaced; a large input gets ten
        times as long. The default size is one worker a core, up to 8. `actor_options` are Ray's.
        To choose the chat template or the cache's size, give a `Renderer` as the source.
        """
        if not isinstance(source, Tokenizer | Renderer):
            raise InvalidInput(
                f"source must be a Tokenizer or a Renderer, not {type(source).__name__}.",
                param="source",
            )
        _check_kind(kind, ray_address, actor_options)
        size = min(cores(), _MOST_BY_DEFAULT) if size is None else size
        check_count(size, "size")
        check_count(max_queue, "max_queue", least=1)
        self._limits = Limits(
            size=size,
            max_queue=max_queue,
            start_timeout=_check_seconds(start_timeout, "start_timeout"),
            call_timeout=_check_seconds(call_timeout, "call_timeout"),
            starts_at_once=cores() if kind == "process" else size,
        )
        self._renderer = source if isinstance(source, Renderer) else Renderer(source)
        self._kind = kind
        self._is_remote = kind != "thread" and size > 0
        self._ray_address = ray_address
        self._actor_options = dict(actor_options or {})
        self._cleanup: AsyncExitStack | None = None
        self._scheduler: Scheduler | None = None
        # Calls up to this size run at once, as a thread would cost more than they do.
        self._inline_chars = -math.inf

    async def __aenter__(self) -> Self:
        if self._cleanup is not None:
            raise PoolError("The pool is open already. Enter it once, and share it.")
        self._cleanup = cleanup = AsyncExitStack()
        try:
            await asyncio.to_thread(jobs.warm, self._renderer, encoder=not self._is_remote)
            scheduler = Scheduler(await self._worker_factory(cleanup), self._limits)
            cleanup.push_async_callback(scheduler.close)
            await scheduler.start()
        except BaseException:
            await self.__aexit__()
            raise
        self._scheduler = scheduler
        if not self._is_remote:
            backend = self._renderer.tokenizer.backend
            self._inline_chars = _INLINE_CHARS[backend] if self._limits.size else math.inf
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Calls that are not finished raise `PoolError`."""
        cleanup = self._cleanup
        self._cleanup = None
        self._scheduler = None
        self._inline_chars = -math.inf
        if cleanup is not None:
            await cleanup.aclose()

    async def encode(self, text: str, **options: Unpack[EncodeOptions]) -> list[int]:
        """As `Tokenizer.encode`."""
        if not isinstance(text, str):
            check_text(text, "text")
        pair = options.get("pair")
        chars = len(text) + (len(pair) if isinstance(pair, str) else 0)
        return await run(self, jobs.encode, text, options, chars=chars)

    async def decode(self, ids: Iterable[int], **options: Unpack[DecodeOptions]) -> str:
        """As `Tokenizer.decode`."""
        ids = check_list(ids, "ids", "token ids")
        return await run(self, jobs.decode, ids, options, chars=4 * len(ids))

    async def render(self, messages: Sequence[object], **options: Unpack[RenderOptions]) -> Prompt:
        """As `Renderer.render`."""
        messages, chars = self._packed(messages, options)
        return await run(self, jobs.render, messages, options, chars=chars)

    async def example(
        self, messages: Sequence[object], **options: Unpack[ExampleOptions]
    ) -> Example:
        """As `Renderer.example`."""
        messages, chars = self._packed(messages, options)
        return await run(self, jobs.example, messages, options, chars=3 * chars)

    async def examples(
        self, messages: Sequence[object], **options: Unpack[ExampleOptions]
    ) -> list[Example]:
        """As `Renderer.examples`."""
        messages, _ = self._packed(messages, options)
        return await run(self, jobs.examples, messages, options, chars=HEAVY)

    async def extend(
        self,
        prompt: Prompt,
        sampled_ids: Iterable[int],
        new_messages: Sequence[object],
        *,
        keep_history: bool = False,
    ) -> Prompt:
        """As `Renderer.extend`."""
        if not isinstance(prompt, Prompt):
            raise InvalidInput("prompt must be a Prompt, as render gives.", param="prompt")
        ids = check_list(sampled_ids, "sampled_ids", "token ids")
        if self._is_remote:
            new_messages = plain_copy(new_messages, "new_messages")
        conversation = conversation_of(prompt)
        chars = 4 * (count_ids(prompt) + len(ids)) + weigh(new_messages, LARGE_CHARS)
        if conversation and conversation.chat_template:
            chars = HEAVY
        return await run(self, jobs.extend, prompt, ids, new_messages, keep_history, chars=chars)

    def _packed(
        self, messages: Sequence[object], options: RenderOptions | ExampleOptions
    ) -> tuple[Sequence[object], int]:
        """The messages as a worker can take them, and their size. It changes the options so too."""
        if self._is_remote:
            # A worker may not be able to import the caller's classes, so it gets plain values.
            messages = plain_copy(messages, "messages")
            for name in _NESTED_OPTIONS:
                if name in options:
                    options[name] = plain_copy(options[name], name)
        # A template that comes with the call may be slow, however short the messages are.
        if options.get("chat_template"):
            return messages, HEAVY
        return messages, weigh([messages, options], LARGE_CHARS)

    async def _worker_factory(self, cleanup: AsyncExitStack) -> Callable[[], Worker]:
        if not self._is_remote:
            return partial(ThreadWorker, self._renderer, [])
        setup = await asyncio.to_thread(
            pickle.dumps, Setup(self._renderer, jobs.warm, jobs.cache_counts)
        )
        if self._kind == "process":
            return partial(ProcessWorker, setup)
        joining = ray_session(self._ray_address, self._limits.start_timeout)
        session = await cleanup.enter_async_context(joining)
        actors = session.ray.remote(actor_class())
        return partial(RayWorker, setup, session, actors, self._actor_options)


async def run(pool: TokenizerPool, job: Callable[..., T], *args: Any, chars: int) -> T:
    """For the rest of the package: `job(renderer, *args)`, whose work is about `chars` of text.

    The job is a module-level function that may run twice. Its arguments and result can be pickled.
    """
    if chars <= pool._inline_chars:
        return job(pool._renderer, *args)
    if (scheduler := pool._scheduler) is None:
        raise PoolError(CLOSED)
    if asyncio.get_running_loop() is not scheduler.loop:
        raise PoolError("The pool belongs to another event loop or process. Open one here.")
    if pool._is_remote:
        outcome = unpack(await scheduler.run(pack(job, args), chars))
    else:
        outcome = await scheduler.run((job, args), chars)
    result: T = outcome.unwrap()
    return result


class Status(NamedTuple):
    size: int
    workers: int
    pending: int
    losses: int
    retries: int
    # Over all the caches: "hits" and "misses" since the start, and "bytes" and "max_bytes" now.
    cache: Mapping[str, int]


def status_of(pool: TokenizerPool) -> Status:
    cache = Counter(jobs.cache_counts(pool._renderer))
    if (scheduler := pool._scheduler) is None:
        return Status(pool._limits.size, workers=0, pending=0, losses=0, retries=0, cache=cache)
    if pool._is_remote:
        cache["max_bytes"] = 0  # The parent's own cache stands idle.
    cache.update({name: scheduler.past_counts[name] for name in ("hits", "misses")})
    for worker in scheduler.workers:
        cache.update(worker.counts)
    return Status(
        size=pool._limits.size,
        workers=len(scheduler.workers),
        pending=scheduler.pending,
        losses=scheduler.losses,
        retries=scheduler.retries,
        cache=cache,
    )


def problem_of(pool: TokenizerPool) -> str | None:
    """Why the pool has no worker to run a call, if so."""
    if pool._scheduler is None:
        return CLOSED
    return pool._scheduler.problem if pool._limits.size else None


@asynccontextmanager
async def one_cluster_for_copies(pool: TokenizerPool) -> AsyncIterator[None]:
    """Pickled copies of a closed Ray pool would each start a local cluster. Here they share one."""
    if pool._kind != "ray" or not pool._is_remote or pool._ray_address:
        yield
        return
    async with ray_session(None, pool._limits.start_timeout) as session:
        if session.is_ours:
            pool._ray_address = session.ray.get_runtime_context().gcs_address
        try:
            yield
        finally:
            pool._ray_address = None


def cores() -> int:
    """The number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _check_kind(kind: str, ray_address: str | None, actor_options: object) -> None:
    if kind not in get_args(PoolKind):
        raise InvalidInput(
            f'kind must be "thread", "process" or "ray", not {kind!r:.40}.', param="kind"
        )
    if kind == "process" and os.name != "posix":
        raise InvalidInput('Process pools need Linux or macOS. Use "thread".', param="kind")
    for name, value in (("ray_address", ray_address), ("actor_options", actor_options)):
        if value is not None and kind != "ray":
            raise InvalidInput(f'{name} is for kind="ray". Use that, or leave it out.', param=name)
    if ray_address is not None:
        check_text(ray_address, "ray_address")
    if actor_options is not None:
        check_actor_options(actor_options)


def _check_seconds(value: float, param: str) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise InvalidInput(
            f"{param} must be a positive number of seconds, not {value!r:.40}.", param=param
        )
    return value
