"""The Ray tests. test_ray.py runs this module inside a loopback-only network namespace."""

import asyncio
import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.pool import jobs
from tests.pool.jobs import descendants, in_loop, is_gone, until
from tests.pool.test_failures import BROKEN
from tests.serving import serve
from tokenlane import InvalidInput, PoolError, Renderer, Tokenizer, TokenizerPool
from tokenlane.pool.pool import run, status_of
from tokenlane.pool.ray_session import ray_session

CHAT = [{"role": "user", "content": "Hi"}]
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def require_isolation():
    is_up = [
        name for name, stats in psutil.net_if_stats().items() if "up" in stats.flags.split(",")
    ]
    assert os.getpid() == 1 and set(is_up) <= {"lo"}, "Run test_ray.py."  # noqa: PT018


@pytest.fixture(scope="module", autouse=True)
def tok():
    require_isolation()
    return Tokenizer.load(os.environ["MODEL"])


def actors():
    alive = [process for process in descendants() if not is_gone(process)]
    return [process for process in alive if "TokenlaneWorker" in process_title(process)]


def process_title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


@in_loop
async def test_a_local_cluster_is_started_shared_and_ended(tok):
    async with TokenizerPool(tok, kind="ray", size=1, start_timeout=150) as pool:
        assert await pool.render(CHAT) == Renderer(tok).render(CHAT)
        assert status_of(pool).cache["misses"] > 0
        with pytest.raises(InvalidInput) as caught:
            await pool.decode([-1])
        assert caught.value.param == "ids"
        with pytest.raises(PoolError, match=r"no room\. A worker needs 999 CPU"):
            await TokenizerPool(tok, kind="ray", actor_options={"num_cpus": 999}).__aenter__()
        with pytest.raises(PoolError, match=r"actor options.*num_cups"):
            await TokenizerPool(tok, kind="ray", actor_options={"num_cups": 1}).__aenter__()
        os.kill(await run(pool, jobs.pid, chars=1), 9)
        assert await pool.encode("Hello") == tok.encode("Hello")
    await until(lambda: all(map(is_gone, descendants())))


def joins(address, **variables):
    """Whether another program can run a task on the cluster."""
    program = (
        f"import ray; ray.init({address!r}); print(ray.get(ray.remote(lambda: 6 * 7).remote()))"
    )
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, timeout=200)
    assert b"42" in done.stdout or b"uthenticat" in done.stderr, done.stderr
    return b"42" in done.stdout


@in_loop
async def test_a_local_cluster_takes_work_only_from_who_has_its_token(tok, tmp_path):
    async with ray_session(None, 150) as session:
        address = session.ray.get_runtime_context().gcs_address
        assert joins(address)
        assert not joins(address, HOME=str(tmp_path), RAY_AUTH_MODE="disabled")
        assert not joins(address, HOME=str(tmp_path), RAY_AUTH_TOKEN="guess")
    assert not Path.home().joinpath(".ray/auth_token").stat().st_mode & 0o077


@pytest.mark.parametrize("address", [[], ["--ray-address", "local"]])
def test_no_local_cluster_starts_with_rays_token_turned_off(monkeypatch, address):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    with (
        pytest.raises(AssertionError, match="tokenlane: The pool does not start a local Ray"),
        serve(os.environ["MODEL"], "--tokenizer-pool-type", "ray", *address),
    ):
        pass


@in_loop
async def test_a_closed_port_is_named_at_once(tok):
    with pytest.raises(PoolError, match=r"127\.0\.0\.1:9 cannot be joined .*refused"):
        await TokenizerPool(tok, kind="ray", ray_address="127.0.0.1:9").__aenter__()


def test_server_processes_share_one_local_cluster(tok):
    flags = ["--tokenizer-pool-extra-config", '{"runtime_env": {}}', "--tokenizer-pool-size", "1"]
    flags += ["--tokenizer-pool-start-timeout", "150"]
    with serve(os.environ["MODEL"], *flags, "--api-server-count", "2", wait=200) as server:
        answer = server.post("/tokenize", json={"messages": CHAT}).json()
        assert answer["tokens"] == Renderer(tok).render(CHAT).ids
        assert server.metric("tokenlane_pool_workers") == 2
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert sum("/gcs_server " in process_title(process) for process in family) == 1
    assert server.process.returncode == 0
    asyncio.run(until(lambda: all(map(is_gone, family))))


def add_node(cluster, number):
    """With no port to learn from its agents, a node does not wait for them to start."""
    names = ("metrics_agent", "metrics_export", "dashboard_agent_listen", "runtime_env_agent")
    ports = {f"{name}_port": 7000 + 10 * number + index for index, name in enumerate(names)}
    return cluster.add_node(node_ip_address=f"127.0.0.{number}", include_dashboard=False, **ports)


@pytest.fixture(scope="module")
def cluster():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    add_node(cluster, 1)
    yield cluster
    cluster.shutdown()


@in_loop
async def test_workers_that_cannot_start_on_a_cluster_say_why(tok, cluster, tmp_path):
    def pool(**options):
        return TokenizerPool(tok, kind="ray", size=1, ray_address=cluster.address, **options)

    async with pool():
        faults = {
            "import": ("tokenizers.py", "raise ImportError('no wheel')", "ImportError: no wheel"),
            "version": BROKEN["version"],
        }
        for fault, (name, text, cause) in faults.items():
            (tmp_path / fault / name).parent.mkdir(parents=True)
            (tmp_path / fault / name).write_text(text)
            options = {"runtime_env": {"env_vars": {"PYTHONPATH": str(tmp_path / fault)}}}
            with pytest.raises(PoolError, match=cause):
                await pool(actor_options=options).__aenter__()
        with pytest.raises(PoolError, match=r"no room\. A worker needs 1 abacus"):
            await pool(actor_options={"resources": {"abacus": 1}}, start_timeout=2).__aenter__()
        await until(lambda: len(actors()) == 1)
    await until(lambda: not actors())


def test_a_cluster_of_another_ray_version_is_refused(tok, cluster, monkeypatch):
    monkeypatch.setattr("ray.__version__", "2.0.0")
    with pytest.raises(PoolError, match=r"Version mismatch.*2\.0\.0"):
        asyncio.run(TokenizerPool(tok, kind="ray", ray_address=cluster.address).__aenter__())


@in_loop
async def test_removing_a_node_under_load_loses_no_answer(tok, cluster):
    second = add_node(cluster, 2)
    texts = [f"{i} lamp owl " * (20 * i + 1) for i in range(16)]
    async with TokenizerPool(tok, kind="ray", size=2, ray_address=cluster.address) as pool:
        nodes = await asyncio.gather(*(run(pool, jobs.ray_node, chars=1) for _ in range(2)))
        assert len(set(nodes)) == 2

        async def load_until_recovered(text):
            expected = tok.encode(text)
            while not (status_of(pool).losses and status_of(pool).workers == 2):
                assert await pool.encode(text) == expected

        removal = asyncio.to_thread(cluster.remove_node, second, allow_graceful=False)
        await asyncio.gather(*map(load_until_recovered, texts), removal)
        assert status_of(pool).retries > 0


if __name__ == "__main__":
    require_isolation()
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    sys.exit(pytest.main([__file__, "-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
