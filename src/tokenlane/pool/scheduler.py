"""Hands jobs to workers of any kind, and keeps those workers alive.

- A worker runs one batch of small jobs and one large job at once, so neither waits for the other.
- A batch is whatever is already queued. Nothing waits for a timer.
- A worker that dies, or passes a deadline, is replaced. Each of its jobs is tried again, alone on
  a worker, up to `ATTEMPTS` runs in all.
- While there is no worker and none will start, calls fail at once with the cause.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenlane.errors import PoolError
from tokenlane.pool.backlog import Backlog, Job, Lane
from tokenlane.pool.worker import Worker, WorkerLost, describe

ATTEMPTS = 3
HEARTBEAT_SECONDS = 1.0
# A large job gets this many times the call timeout.
LARGE_PATIENCE = 10
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 10.0
CLOSED = "The pool is closed. Use it inside its `async with` block."
_log = logging.getLogger("tokenlane")


@dataclass(frozen=True, kw_only=True)
class Limits:
    size: int
    max_queue: int
    start_timeout: float
    call_timeout: float
    # If too many workers started together, they would share the cores and all miss the deadline.
    starts_at_once: int


class Scheduler:
    """Only the event loop's thread touches it."""

    def __init__(self, new_worker: Callable[[], Worker], limits: Limits) -> None:
        self.loop = asyncio.get_running_loop()
        # The live workers, and what each is running.
        self.workers: dict[Worker, dict[Lane, tuple[list[Job], asyncio.Task[None]]]] = {}
        self.pending = self.losses = self.retries = 0
        # The last counts of the workers that are gone.
        self.past_counts: Counter[str] = Counter()
        self._new_worker = new_worker
        self._limits = limits
        self._backlog = Backlog()
        self._keepers: list[asyncio.Task[None]] = []
        self._starting = asyncio.Semaphore(limits.starts_at_once)
        self._start_failure: str | None = None
        self._dispatch_is_due = self._closed = False

    async def start(self) -> None:
        """Returns when every worker is ready, or raises at the first that fails."""
        news: asyncio.Queue[str | None] = asyncio.Queue()
        self._keepers = [asyncio.create_task(self._keep(news)) for _ in range(self._limits.size)]
        for _ in self._keepers:
            if failure := await news.get():
                raise PoolError(f"The pool cannot start: a worker {failure}")

    async def close(self) -> None:
        self._closed = True
        for keeper in self._keepers:
            keeper.cancel()
        _fail(self._backlog.take_all(), CLOSED)
        await asyncio.gather(*self._keepers, return_exceptions=True)

    @property
    def problem(self) -> str | None:
        """Why no job can run now."""
        if self.workers:
            return None
        if self._start_failure:
            return f"The pool has no worker, and keeps trying: a new one {self._start_failure}"
        return "The pool has lost its workers, and is starting new ones."

    async def run(self, payload: object, chars: int) -> Any:
        if not self.workers and self._start_failure:
            raise PoolError(self.problem)
        if self.pending >= (most := self._limits.max_queue):
            raise PoolError(
                f"The pool's queue is full ({most} calls). Try again later, or raise max_queue."
            )
        job = Job(payload, chars, self.loop.create_future())
        self._backlog.add(job)
        self.pending += 1
        # Dispatch waits for the tasks that are ready now, so that their jobs can join this batch.
        if not self._dispatch_is_due:
            self._dispatch_is_due = True
            self.loop.call_soon(self._dispatch)
        try:
            return await job.outcome
        finally:
            self.pending -= 1
            self._backlog.discard(job)

    def _dispatch(self) -> None:
        self._dispatch_is_due = False
        lane: Lane
        for lane in ("retry", "large", "small"):
            free = self._free_for(lane) if self._backlog.has(lane) else []
            while free and (batch := self._backlog.take(lane, len(free))):
                worker = free.pop(0)
                task = asyncio.create_task(self._run_batch(worker, lane, batch))
                self.workers[worker][lane] = batch, task

    def _free_for(self, lane: Lane) -> list[Worker]:
        """The workers that can take a batch in this lane, the least busy first."""
        free = []
        for worker, busy in self.workers.items():
            # A retry shares its worker with no other job.
            has_room = lane != "retry" and "retry" not in busy and lane not in busy
            if (has_room or not busy) and not worker.lost.done():
                free.append(worker)
        return sorted(free, key=lambda worker: len(self.workers[worker]))

    async def _run_batch(self, worker: Worker, lane: Lane, batch: list[Job]) -> None:
        if lane == "retry":
            # Workers often die together. One that is dead already must not count against the job.
            if await self._call(worker, []) is None:
                return
            batch[0].losses += 1
        if (outcomes := await self._call(worker, batch)) is None:
            return
        for job, outcome in zip(batch, outcomes, strict=True):
            if not job.outcome.done():
                job.outcome.set_result(outcome)
        del self.workers[worker][lane]
        self._dispatch()

    async def _call(self, worker: Worker, batch: list[Job]) -> list[Any] | None:
        """None if the worker is lost."""
        seconds = self._limits.call_timeout
        if batch and batch[0].is_large:
            seconds *= LARGE_PATIENCE
        try:
            async with asyncio.timeout(seconds):
                return await worker.call([job.payload for job in batch])
        except TimeoutError:
            worker.lose(f"gave no answer in {seconds:g} seconds (see call_timeout).")
        except Exception as error:
            worker.lose(_reason(error))
        return None

    async def _keep(self, news: asyncio.Queue[str | None]) -> None:
        """Starts one worker, and replaces it whenever it is lost, until the pool closes.

        The result of the first start goes into `news`: None, or why it failed.
        """
        worker = await self._start_worker()
        if isinstance(worker, str):
            return news.put_nowait(worker)
        news.put_nowait(None)
        while True:
            await self._employ(worker)
            worker = await self._replacement()

    async def _start_worker(self) -> Worker | str:
        """A worker that is ready, or why it is not."""
        async with self._starting:
            worker = self._new_worker()
            seconds = self._limits.start_timeout
            try:
                try:
                    async with asyncio.timeout(seconds):
                        await worker.start()
                        await worker.call([])
                except TimeoutError:
                    why = await worker.why_late()
                    raise WorkerLost(f"was not ready in {seconds:g} seconds. {why}") from None
            except BaseException as error:
                worker.stop()
                if not isinstance(error, Exception):
                    raise
                return _reason(error)
        return worker

    async def _replacement(self) -> Worker:
        pause = _FIRST_PAUSE_SECONDS
        while isinstance(worker := await self._start_worker(), str):
            _log.warning("A new pool worker %s", worker)
            self._start_failure = worker
            self._fail_if_stranded()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        self._start_failure = None
        return worker

    async def _employ(self, worker: Worker) -> None:
        """Gives the worker jobs, and returns when it is lost."""
        self.workers[worker] = {}
        heartbeat = asyncio.create_task(self._beat(worker))
        self._dispatch()
        try:
            reason = await asyncio.shield(worker.lost)
        finally:
            heartbeat.cancel()
            jobs = self._dismiss(worker)
            if self._closed:
                _fail(jobs, CLOSED)
        _log.warning("A pool worker is being replaced: it %s", reason)
        self.losses += 1
        self._retry(jobs, reason)

    async def _beat(self, worker: Worker) -> None:
        while not worker.lost.done():
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self._call(worker, [])

    def _dismiss(self, worker: Worker) -> list[Job]:
        """The jobs that it leaves undone, and that a caller still waits for."""
        running = self.workers.pop(worker).values()
        for _, task in running:
            task.cancel()
        worker.stop()
        self.past_counts.update(worker.counts)
        return [job for batch, _ in running for job in batch if not job.outcome.done()]

    def _retry(self, jobs: list[Job], reason: str) -> None:
        for job in jobs:
            job.losses = max(job.losses, 1)
            if job.losses < ATTEMPTS:
                self.retries += 1
                self._backlog.add(job)
            else:
                blame = "so its input is the likely cause. The last one"
                _fail([job], f"This call lost {ATTEMPTS} workers in a row, {blame} {reason}")
        self._dispatch()

    def _fail_if_stranded(self) -> None:
        if problem := self.problem:
            _fail(self._backlog.take_all(), problem)


def _fail(jobs: list[Job], message: str) -> None:
    for job in jobs:
        if not job.outcome.done():
            job.outcome.set_exception(PoolError(message))


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, WorkerLost) else f"failed ({describe(error)})."
