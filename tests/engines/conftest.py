import pytest

from tests.engines.replay import ReplayEngine
from tests.engines.serving import replayed
from tests.support import load
from tokenlane import GrammarCompiler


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


@pytest.fixture
def replay():
    with ReplayEngine(load("smollm2")) as engine:
        yield engine


@pytest.fixture(scope="module")
def grammars():
    return GrammarCompiler(load("smollm2"))
