import pytest


@pytest.fixture
def front(qwen3_front):
    return qwen3_front
