"""Many systems start a process with room for 1,024 open files."""

import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines.replay import ReplayEngine, events
from tests.serving import serve
from tests.support import folder, load

SOFT, HARD = resource.getrlimit(resource.RLIMIT_NOFILE)
pytestmark = pytest.mark.skipif(0 <= HARD < 10_000, reason="needs a high limit on open files")


@pytest.fixture
def engine():
    resource.setrlimit(resource.RLIMIT_NOFILE, (10_000, HARD))
    with ReplayEngine(load("smollm2")) as engine:
        yield engine
    resource.setrlimit(resource.RLIMIT_NOFILE, (SOFT, HARD))


def limited(engine, option):
    shell = ["sh", "-c", f'ulimit {option} 1024 && exec "$@"', "sh"]
    flags = ("--engine", "vllm", "--engine-url", engine.url, "--request-timeout", 60)
    return serve(folder("smollm2"), *flags, under=shell)


@pytest.mark.extended
@pytest.mark.parametrize("requests", [9, pytest.param(32, marks=pytest.mark.extended)])
def test_a_low_soft_limit_does_not_limit_the_replies(engine, requests):
    def once_all_are_open(body):
        while len(engine.bodies) < 128 * requests:
            yield 0.5
        yield from events([504])

    def complete(_):
        return server.post("/v1/completions", json={"prompt": "a", "n": 128}).status_code

    engine.script = once_all_are_open
    with limited(engine, "-Sn") as server, ThreadPoolExecutor(requests) as threads:
        assert set(threads.map(complete, range(requests))) == {200}
        assert "ulimit" not in server.log.read_text()


@pytest.mark.extended
def test_a_low_hard_limit_is_named(engine):
    with limited(engine, "-n") as server:
        assert "may open only 1024 files" in server.log.read_text()
