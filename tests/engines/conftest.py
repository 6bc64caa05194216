import pytest

from tests.engines.serving import replayed


@pytest.fixture(scope="session")
def _smollm2():
    with replayed("smollm2") as running:
        yield running


@pytest.fixture(scope="session")
def _qwen3():
    with replayed("qwen3") as running:
        yield running


@pytest.fixture
def smollm2(_smollm2):
    _smollm2.engine.bodies.clear()
    return _smollm2


@pytest.fixture
def qwen3(_qwen3):
    _qwen3.engine.bodies.clear()
    return _qwen3
