import pytest

from tests.engines.serving import replayed


@pytest.fixture(scope="session")
def _custom_front():
    kind = "tests.generation.custom_engines:Forwarder"
    with replayed("qwen3", "--served-model-name", "m", kind=kind) as front:
        yield front


@pytest.fixture(params=["_qwen3_front", "_custom_front"], ids=["vllm", "custom"])
def front(request):
    """Qwen3 before one of our engines, and then before a user's class that declares nothing."""
    front = request.getfixturevalue(request.param)
    front.engine.bodies.clear()
    return front
