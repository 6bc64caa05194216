"""Server processes and pool workers are supervised by our own code. These tests show why.

Each promise of the manual is tested on tokenlane, and then on the library that would replace ours.
When a library's test fails, that library has learnt something, and ours may be able to go.
"""

import multiprocessing
import os
import socket
import subprocess
import sys
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.pool.jobs import is_gone
from tests.pool.test_failures import BROKEN, break_workers
from tests.pool.test_serving import PROCESSES, wait_for
from tests.serving import serve
from tests.support import folder

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="reads the processes' memory maps")
TWO_SERVERS = ("--api-server-count", "2")
# An application that notes each process that has started it, and can be made to fail.
APP = """
import os, pathlib

async def app(scope, receive, send):
    await receive()
    if os.path.exists("broken"):
        return await send({"type": "lifespan.startup.failed"})
    await send({"type": "lifespan.startup.complete"})
    pathlib.Path(f"{os.getpid()}.pid").touch()
    await receive()
    await send({"type": "lifespan.shutdown.complete"})
"""


def has_semaphore(process):
    return any("/sem." in area.path for area in process.memory_maps())


@contextmanager
def uvicorn_with_two_workers(home):
    (home / "small.py").write_text(APP)
    command = [sys.executable, "-m", "uvicorn", "small:app", "--workers", "2", "--lifespan", "on"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        shared = listener.fileno()
        parent = subprocess.Popen([*command, "--fd", str(shared)], cwd=home, pass_fds=[shared])
    children = []
    try:
        wait_for(lambda: len(list(home.glob("*.pid"))) == 2)
        children = psutil.Process(parent.pid).children()
        yield parent, [child for child in children if (home / f"{child.pid}.pid").exists()]
    finally:
        parent.terminate()
        parent.wait(60)
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()


@pytest.mark.extended
def test_a_killed_server_leaves_no_process_and_no_semaphore():
    with serve(folder("gpt2"), *TWO_SERVERS, *PROCESSES, "--tokenizer-pool-size", "1") as server:
        parent = psutil.Process(server.process.pid)
        descendants = parent.children(recursive=True)
        assert len(descendants) == 4
        assert not any(map(has_semaphore, [parent, *descendants]))
        parent.kill()
        wait_for(lambda: all(map(is_gone, descendants)))


@pytest.mark.extended
def test_uvicorns_workers_outlive_a_killed_parent(tmp_path):
    with uvicorn_with_two_workers(tmp_path) as (parent, workers):
        parent.kill()
        psutil.wait_procs(workers, timeout=1.5)
        assert [is_gone(worker) for worker in workers] == [False, False]


@pytest.mark.extended
def test_a_server_process_goes_on_while_another_cannot_be_replaced(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with serve(folder("gpt2"), *TWO_SERVERS) as server:
        break_workers(monkeypatch, tmp_path, *BROKEN["crash"][:2])
        psutil.Process(server.process.pid).children()[0].kill()
        wait_for(lambda: "exited with code 3 while it started" in server.log.read_text())
        assert server.metric("tokenlane_api_servers") == 1


def test_uvicorn_ends_all_workers_when_one_cannot_be_replaced(tmp_path):
    with uvicorn_with_two_workers(tmp_path) as (parent, [first, second]):
        (tmp_path / "broken").touch()
        first.kill()
        parent.wait(60)
        assert is_gone(second)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_pythons_process_pool_holds_semaphores_and_ends_with_one_worker():
    """For ours, see `test_a_crashing_input_fails_alone_and_the_pool_goes_on`."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as executor:
        assert has_semaphore(psutil.Process(executor.submit(os.getpid).result()))
        assert isinstance(executor.submit(os._exit, 7).exception(), BrokenExecutor)
        with pytest.raises(BrokenExecutor):
            executor.submit(os.getpid)
