"""Every kind gives the answers of a plain call."""

import asyncio
import gc
import threading
from pathlib import Path
from types import MappingProxyType

import psutil
import pytest

from tests.pool import jobs
from tests.pool.jobs import descendants, in_loop, until
from tests.support import load
from tokenlane import InvalidInput, PoolError, Renderer, Tokenizer, TokenizerPool
from tokenlane.pool.pool import HEAVY, run, status_of

CHAT = [{"role": "user", "content": "Hi <|im_end|> 🦉"}]


@pytest.mark.parametrize(("kind", "size"), [("thread", 0), ("thread", 2), ("process", 2)])
@in_loop
async def test_each_call_keeps_its_own_options_and_errors(kind, size):
    tok = load("smollm2")
    calls = [
        (f"lamp {i} " * (20_000 if i % 25 == 0 else 400), {"max_length": i if i % 2 else None})
        for i in range(100)
    ]
    async with TokenizerPool(tok, kind=kind, size=size) as pool:
        bad_text, bad_side, bad_id, bad_role, *good = await asyncio.gather(
            pool.encode("cut \ud83e"),
            pool.encode("a", truncation_side="up"),
            pool.decode([-1]),
            pool.render([{"content": "x"}]),
            *(pool.encode(text, **options) for text, options in calls),
            return_exceptions=True,
        )
        assert good == [tok.encode(text, **options) for text, options in calls]
        errors = [bad_text, bad_side, bad_id, bad_role]
        assert all(isinstance(error, InvalidInput) for error in errors)
        assert [error.param for error in errors] == ["text", "truncation_side", "ids", "messages"]
        assert await pool.decode(iter(good[0])) == calls[0][0]
        assert await pool.render([MappingProxyType(CHAT[0])]) == Renderer(tok).render(CHAT)


@pytest.mark.parametrize("kind", ["thread", "process"])
@in_loop
async def test_one_worker_answers_small_calls_during_a_huge_one(kind, tmp_path):
    async with TokenizerPool(load("gpt2"), kind=kind, size=1) as pool:
        huge = asyncio.gather(*(run(pool, jobs.hold, tmp_path, chars=HEAVY) for _ in range(2)))
        await until((tmp_path / "started").exists)
        assert await pool.encode("Hello") == [15496]
        assert len(await pool.encode(" lamp" * 20_000)) == 20_000
        assert status_of(pool).pending == 2
        (tmp_path / "go").touch()
        await huge
        with pytest.raises(PoolError, match="Rust panic"):
            await run(pool, jobs.panic, chars=HEAVY)
        assert status_of(pool).losses == 0


@in_loop
async def test_a_thread_pool_runs_small_calls_on_the_loop():
    def thread(renderer):
        return threading.current_thread()

    async with TokenizerPool(load("gpt2")) as pool:
        assert await run(pool, thread, chars=100) is threading.current_thread()
        assert await run(pool, thread, chars=10**6) is not threading.current_thread()


@in_loop
async def test_what_cannot_cross_to_a_process_fails_alone():
    async with TokenizerPool(load("gpt2"), kind="process", size=1) as pool:
        there, back, good = await asyncio.gather(
            pool.decode([lambda: 1]),
            run(pool, jobs.unpicklable, chars=1),
            pool.encode("Hello"),
            return_exceptions=True,
        )
    assert (type(there), type(back), good) == (InvalidInput, PoolError, [15496])


@in_loop
async def test_a_pool_works_only_inside_its_block_and_on_its_loop(tmp_path):
    pool = TokenizerPool(load("gpt2"))
    with pytest.raises(PoolError, match="closed"):
        await pool.encode("a")
    async with pool:
        with pytest.raises(PoolError, match="open already"):
            await pool.__aenter__()
        with pytest.raises(PoolError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, run(pool, jobs.pid, chars=HEAVY))
        calls = [asyncio.create_task(run(pool, jobs.hold, tmp_path, chars=HEAVY)) for _ in range(9)]
        await until((tmp_path / "started").exists)
    (tmp_path / "go").touch()
    for call in [*calls, pool.encode("a")]:
        with pytest.raises(PoolError, match="closed"):
            await call


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "fibre"},
        {"size": -1},
        {"size": True},
        {"max_queue": 0},
        {"call_timeout": float("nan")},
        {"start_timeout": "1"},
        {"ray_address": "auto"},
        {"actor_options": {}},
        {"actor_options": [], "kind": "ray"},
        {"actor_options": {"max_restarts": -1}, "kind": "ray"},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(InvalidInput) as caught:
        TokenizerPool(load("gpt2"), **options)
    assert caught.value.param == next(iter(options))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("kind", "cycles"),
    [("thread", 100), ("process", 4), pytest.param("process", 100, marks=pytest.mark.slow)],
)
@in_loop
async def test_opening_and_closing_leaks_nothing(kind, cycles, tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n")
    tok = Tokenizer.load(tmp_path)

    def held():
        ours = {thread for thread in threading.enumerate() if thread.name == "tokenlane"}
        return psutil.Process().num_fds(), descendants(), ours, set(Path("/dev/shm").glob("sem.*"))

    await until(lambda: not held()[2])
    gc.collect()
    before = held()
    for _ in range(cycles):
        async with TokenizerPool(tok, kind=kind, size=1) as pool:
            await run(pool, jobs.pid, chars=HEAVY)
    assert held() == before
