"""The jobs that wait, and which of them go to a worker together."""

import asyncio
import math
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

# A job whose worker was lost is retried alone, to show whether it was the cause.
Lane = Literal["small", "large", "retry"]
LARGE_CHARS = 2**17
_BATCH_JOBS = 64


@dataclass(eq=False, slots=True)
class Job:
    payload: object
    chars: int
    outcome: asyncio.Future[Any]
    # How many workers were lost while they ran it.
    losses: int = 0

    @property
    def is_large(self) -> bool:
        return self.chars > LARGE_CHARS

    @property
    def lane(self) -> Lane:
        if self.losses:
            return "retry"
        return "large" if self.is_large else "small"


class Backlog:
    def __init__(self) -> None:
        # Dicts keep the order of arrival, and a cancelled job leaves one at no cost.
        self._lanes: dict[Lane, dict[Job, None]] = {"small": {}, "large": {}, "retry": {}}

    def add(self, job: Job) -> None:
        self._lanes[job.lane][job] = None

    def discard(self, job: Job) -> None:
        self._lanes[job.lane].pop(job, None)

    def has(self, lane: Lane) -> bool:
        return bool(self._lanes[lane])

    def take(self, lane: Lane, takers: int) -> list[Job]:
        """The next batch for one of `takers` free workers.

        Small jobs are shared out evenly, and a batch of them is no larger than one large job. Any
        other job goes alone.
        """
        waiting = self._lanes[lane]
        fair_share = math.ceil(len(waiting) / takers)
        most = min(fair_share, _BATCH_JOBS) if lane == "small" else 1
        batch: list[Job] = []
        chars = 0
        for job in islice(waiting, most):
            if batch and chars + job.chars > LARGE_CHARS:
                break
            batch.append(job)
            chars += job.chars
        for job in batch:
            del waiting[job]
        return batch

    def take_all(self) -> list[Job]:
        jobs = [job for waiting in self._lanes.values() for job in waiting]
        for waiting in self._lanes.values():
            waiting.clear()
        return jobs
