import pytest
from hypothesis import HealthCheck, settings

from tests.engines.serving import replayed
from tests.serving import serve
from tests.support import HUB, folder

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smollm2():
    """A server with no engine. Like those below, it is started once for all folders."""
    with serve(HUB["smollm2"]) as server:
        yield server


@pytest.fixture(scope="session")
def qwen3():
    with serve(folder("qwen3"), "--served-model-name", "qwen3") as server:
        yield server


@pytest.fixture(scope="session")
def _smollm2_front():
    with replayed("smollm2", "--trust-request-chat-template") as front:
        yield front


@pytest.fixture(scope="session")
def _qwen3_front():
    with replayed("qwen3", "--served-model-name", "m") as front:
        yield front


@pytest.fixture
def smollm2_front(_smollm2_front):
    """A server before a `ReplayEngine` that has had no request yet."""
    _smollm2_front.engine.bodies.clear()
    return _smollm2_front


@pytest.fixture
def qwen3_front(_qwen3_front):
    _qwen3_front.engine.bodies.clear()
    return _qwen3_front
