import pytest
from hypothesis import settings

from tests.backend import Backend

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
settings.register_profile("thorough", deadline=None, max_examples=500)
settings.load_profile("seeded")


@pytest.fixture
def backend(monkeypatch):
    return Backend(monkeypatch)
