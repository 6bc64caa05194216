"""The scheduler, on workers that answer when a test tells them to."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from tests.pool.jobs import in_loop, until
from tokenlane import PoolError
from tokenlane.pool.backlog import LARGE_CHARS
from tokenlane.pool.scheduler import ATTEMPTS, Limits, Scheduler
from tokenlane.pool.worker import Worker, WorkerLost


class Crew:
    def __init__(self):
        self.batches, self.workers, self.gate = [], [], asyncio.Event()
        self.gate.set()


class Echo(Worker):
    def __init__(self, crew):
        super().__init__()
        self.crew, self.is_dead = crew, False
        crew.workers.append(self)

    async def start(self):
        await asyncio.sleep(0)

    async def call(self, batch):
        if batch:
            self.crew.batches.append(batch)
            await self.crew.gate.wait()
        if self.is_dead or "poison" in batch:
            raise WorkerLost("died.")
        return batch

    def stop(self):
        self.is_dead = True


@asynccontextmanager
async def scheduled(size, max_queue=1000):
    crew = Crew()
    limits = Limits(
        size=size, max_queue=max_queue, start_timeout=60, call_timeout=60, starts_at_once=size
    )
    scheduler = Scheduler(lambda: Echo(crew), limits)
    await scheduler.start()
    try:
        yield scheduler, crew
    finally:
        await scheduler.close()
    assert all(worker.is_dead for worker in crew.workers)


@in_loop
async def test_queued_jobs_are_shared_out_in_batches_of_bounded_size():
    async with scheduled(2) as (scheduler, crew):
        assert await asyncio.gather(*(scheduler.run(i, 10) for i in range(6))) == list(range(6))
        await asyncio.gather(*(scheduler.run(i, LARGE_CHARS) for i in range(3)))
        assert crew.batches == [[0, 1, 2], [3, 4, 5], [0], [1], [2]]


@in_loop
async def test_a_full_queue_refuses_and_a_cancelled_call_frees_its_place():
    async with scheduled(1, max_queue=2) as (scheduler, crew):
        crew.gate.clear()
        first = asyncio.create_task(scheduler.run("first", 1))
        await until(lambda: crew.batches)
        second = asyncio.create_task(scheduler.run("second", 1))
        await until(lambda: scheduler.pending == 2)
        with pytest.raises(PoolError, match="queue is full"):
            await scheduler.run("refused", 1)
        second.cancel()
        await until(lambda: scheduler.pending == 1)
        crew.gate.set()
        assert [await scheduler.run("third", 1), await first] == ["third", "first"]
        assert crew.batches == [["first"], ["third"]]


@pytest.mark.parametrize("size", [1, 3])
@in_loop
async def test_poison_fails_alone_after_a_bounded_number_of_runs(size):
    given = ["poison" if i % 9 == 4 else i for i in range(45)]
    async with scheduled(size) as (scheduler, crew):
        calls = (scheduler.run(item, 2 * LARGE_CHARS * (i % 2)) for i, item in enumerate(given))
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert ["poison" if isinstance(item, PoolError) else item for item in results] == given
        assert sum(batch.count("poison") for batch in crew.batches) == 5 * ATTEMPTS
        await until(lambda: len(scheduler.workers) == size)


@in_loop
async def test_workers_that_died_unnoticed_do_not_count_against_a_call():
    async with scheduled(2 * ATTEMPTS) as (scheduler, crew):
        for worker in crew.workers:
            worker.is_dead = True
        assert await scheduler.run("fine", 1) == "fine"
