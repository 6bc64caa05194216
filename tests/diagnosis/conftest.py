import pytest


@pytest.fixture
def without_transformers(monkeypatch):
    """Loading each model there too would take most of a test's time."""
    monkeypatch.setattr("tokenlane.diagnosis.doctor.version_of", {"tokenizers": "1.0"}.get)
