import pytest

from tests.engines.serving import replayed


@pytest.fixture(scope="session")
def _qwen3():
    with replayed("qwen3", "--served-model-name", "m") as running:
        yield running


@pytest.fixture
def front(_qwen3):
    _qwen3.engine.bodies.clear()
    return _qwen3
