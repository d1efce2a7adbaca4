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


def signal_at_next_call(monkeypatch, owner, name, number=signal.SIGTERM, first=lambda: None):
    """Makes the next call of `owner.name` run `first`, raise a signal, and then go on as usual."""
    original = getattr(owner, name)

    def replacement(*args, **options):
        monkeypatch.setattr(owner, name, original)
        first()
        signal.raise_signal(number)
        return original(*args, **options)

    monkeypatch.setattr(owner, name, replacement)
