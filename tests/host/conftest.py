import signal

import pytest


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """Installs Python's usual handler, because a job that runs in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
