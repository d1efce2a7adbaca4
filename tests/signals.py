"""Helpers that interrupt a call with a signal."""

import contextlib
import signal


@contextlib.contextmanager
def handled(number, handler):
    before = signal.signal(number, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(number, before)
