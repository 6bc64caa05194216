import pytest

from tests.serving import serve
from tests.support import HUB, folder


@pytest.fixture(scope="session")
def smollm2():
    with serve(HUB["smollm2"]) as server:
        yield server


@pytest.fixture(scope="session")
def qwen3():
    with serve(folder("qwen3"), "--served-model-name", "qwen3") as server:
        yield server
