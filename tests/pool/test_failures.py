"""Real workers that cannot start, die or hang."""

import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.pool import jobs
from tests.pool.jobs import descendants, in_loop, is_gone, until
from tests.support import folder, load
from tokenlane import PoolError, TokenizerPool
from tokenlane.pool.pool import problem_of, run, status_of

BROKEN = {
    "import": ("msgspec.py", "raise ImportError('no wheel here')", "ImportError: no wheel here"),
    "load": ("jinja2.py", "raise OSError('disk gone')", r"cannot load .*OSError: disk gone"),
    "crash": ("sitecustomize.py", "import os; os._exit(3)", "exited with code 3"),
    "version": (
        "tokenlane-9.9.dist-info/METADATA",
        "Name: tokenlane\nVersion: 9.9\n",
        "has tokenlane 9.9, but this process has",
    ),
}


def break_workers(monkeypatch, folder, name, text):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(folder))


@pytest.mark.parametrize("fault", BROKEN)
@in_loop
async def test_start_up_ends_with_the_cause_and_leaves_no_process(fault, monkeypatch, tmp_path):
    name, text, cause = BROKEN[fault]
    break_workers(monkeypatch, tmp_path, name, text)
    before = descendants()
    with pytest.raises(PoolError, match=cause):
        await TokenizerPool(load("gpt2"), kind="process", size=2).__aenter__()
    assert descendants() == before


@in_loop
async def test_a_start_that_hangs_ends_at_the_deadline_or_when_cancelled(monkeypatch, tmp_path):
    break_workers(monkeypatch, tmp_path, "sitecustomize.py", "import time; time.sleep(100)")
    before = descendants()
    with pytest.raises(PoolError, match=r"not ready in 0\.2 seconds"):
        await TokenizerPool(load("gpt2"), kind="process", start_timeout=0.2).__aenter__()
    starting = asyncio.create_task(TokenizerPool(load("gpt2"), kind="process").__aenter__())
    await until(lambda: descendants() != before)
    starting.cancel()
    await asyncio.wait([starting])
    assert descendants() == before


@pytest.mark.extended
@in_loop
async def test_a_crashing_input_fails_alone_and_the_pool_goes_on(tmp_path, caplog):
    async with TokenizerPool(load("gpt2"), kind="process", size=1) as pool:
        before, poison, after = await asyncio.gather(
            pool.encode("Hello"),
            run(pool, jobs.crash, tmp_path / "tally", chars=1),
            pool.encode(" world"),
            return_exceptions=True,
        )
        assert (before, after) == ([15496], [995])
        assert "exited with code 7" in str(poison)
        assert (tmp_path / "tally").read_text() == "xxx"
        assert status_of(pool).losses == 3
    assert caplog.text.count("is being replaced: it exited with code 7") == 3


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["thread", "process"])
@in_loop
async def test_a_worker_that_hangs_is_replaced_and_its_call_retried(kind, tmp_path):
    async with TokenizerPool(load("gpt2"), kind=kind, size=1, call_timeout=1.5) as pool:
        assert await run(pool, jobs.hang_once, tmp_path, chars=100_000) == "second try"
        assert status_of(pool).retries == 1
    (tmp_path / "go").touch()


@pytest.mark.extended
@in_loop
async def test_a_pool_with_no_worker_says_why_and_recovers(monkeypatch, tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    async with TokenizerPool(load("smollm2"), kind="process", size=1) as pool:
        prompt = await pool.render(chat)
        misses = status_of(pool).cache["misses"]
        break_workers(monkeypatch, tmp_path, *BROKEN["import"][:2])
        os.kill(await run(pool, jobs.pid, chars=1), signal.SIGKILL)
        for _ in ("was waiting", "comes later"):
            with pytest.raises(PoolError, match="no wheel here"):
                await pool.encode("a")
        assert "no wheel here" in problem_of(pool)
        assert (status_of(pool).workers, status_of(pool).cache["bytes"]) == (0, 0)
        monkeypatch.undo()
        await until(lambda: problem_of(pool) is None)
        assert await pool.render(chat) == prompt
        assert status_of(pool).cache["misses"] == 2 * misses > 0


PARENT = """
import asyncio, sys
from tests.pool import jobs
from tokenlane import Tokenizer, TokenizerPool
from tokenlane.pool.pool import run

async def main():
    async with TokenizerPool(Tokenizer.load(sys.argv[1]), kind="process", size=2) as pool:
        await run(pool, jobs.spin_with_the_gil, sys.argv[2], chars=1)

asyncio.run(main())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can end a worker in that state")
@in_loop
async def test_idle_and_stuck_workers_exit_when_their_parent_is_killed(tmp_path, pytestconfig):
    command = [sys.executable, "-c", PARENT, folder("gpt2"), tmp_path]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath) as parent:
        try:
            await until((tmp_path / "started").exists)
            workers = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
    assert len(workers) == 2
    await until(lambda: all(map(is_gone, workers)))
