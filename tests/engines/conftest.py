import pytest

from tests.engines.replay import ReplayEngine
from tests.support import load
from tokenlane import GrammarCompiler


@pytest.fixture
def replay():
    with ReplayEngine(load("smollm2")) as engine:
        yield engine


@pytest.fixture(scope="module")
def grammars():
    return GrammarCompiler(load("smollm2"))
