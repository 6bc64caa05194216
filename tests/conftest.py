import gc
import importlib
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.engines.serving import replayed
from tests.serving import serve
from tests.support import HUB, MODELS, QUICK, folder

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The folders of a group use the same servers or vocabularies, which each process loads anew.
GROUPS = {
    **dict.fromkeys(("api", "engines", "episodes", "generation", "server"), "servers"),
    **dict.fromkeys(("chat", "grammar", "reply"), "chat"),
    "tokenizer": "tokenizer",
}
# These folders run most of their tests on each vocabulary, which a parameter `name` gives.
VOCABULARY_SWEEPS = ("model", "tokenizer")
EXTENDED_VOCABULARIES = [name for name in (*MODELS, "llama3", "tekken") if name not in QUICK]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tell xdist which tests to keep in one process: a file's or, with few processes, a group's."""
    has_few_processes = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)) <= 4
    for item in items:
        path = item.path.relative_to(config.rootpath / "tests")
        group = GROUPS.get(path.parts[0], path) if has_few_processes else path
        item.add_marker(pytest.mark.xdist_group(str(group)))
        name = item.callspec.params.get("name") if hasattr(item, "callspec") else None
        if path.parts[0] in VOCABULARY_SWEEPS and name in EXTENDED_VOCABULARIES:
            item.add_marker(pytest.mark.extended)


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk all that the tests' modules have imported.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """pytest would skip a test whose list of parameters is empty."""
    for skip in item.iter_markers("skip"):
        assert "empty parameter set" not in skip.kwargs.get("reason", "")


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
def smolvlm():
    with serve(folder("smolvlm"), "--allowed-media-domains", "127.0.0.1") as server:
        yield server


@pytest.fixture(scope="session")
def _smollm2_front():
    with replayed("smollm2", "--trust-request-chat-template") as front:
        yield front


@pytest.fixture(scope="session")
def _qwen3_front():
    with replayed("qwen3", "--served-model-name", "m") as front:
        yield front


@pytest.fixture(scope="module")
def accounted(tmp_path_factory):
    """The server and the engine that an `Accountant` needs."""
    from tests.api.accounting import accounted_front

    with accounted_front(tmp_path_factory.mktemp("model")) as front:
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


@pytest.fixture
def anthropic():
    """Anthropic's library. It takes seconds to import, which only the process that uses it pays."""
    return importlib.import_module("anthropic")
