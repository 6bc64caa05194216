import pytest

from tests.engines.serving import replayed


@pytest.fixture(scope="session", params=["vllm", "tests.generation.plain:Forwarder"])
def _any_engine(request):
    with replayed("qwen3", "--served-model-name", "m", kind=request.param) as running:
        yield running


@pytest.fixture
def front(_any_engine):
    """Qwen3 before one of our engines, and then before a user's class that declares nothing."""
    _any_engine.engine.bodies.clear()
    return _any_engine
