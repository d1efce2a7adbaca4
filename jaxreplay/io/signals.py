"""Delays signal handlers during a save or a write to a `Replay`, so that they can safely save."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

# Ctrl-C, and the signals with which job schedulers announce that they will stop a program.
_STOP_SIGNALS = [
    each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
]


@contextlib.contextmanager
def uninterrupted(delay_ctrl_c: bool = True) -> Iterator[None]:
    """Delays Ctrl-C and other requests to stop until the `with` block ends.

    Their handlers then never see a half-done write, so a program can catch `KeyboardInterrupt` and
    save its `Replay`. With `delay_ctrl_c=False`, Python's own handler for Ctrl-C still raises
    `KeyboardInterrupt` at once.
    """
    # Python runs signal handlers only in the main thread.
    signals = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers: dict[int, Any] = {}
    received: dict[int, Any] = {}
    try:
        for number in signals:
            handler = signal.getsignal(number)
            if callable(handler) and (delay_ctrl_c or handler is not signal.default_int_handler):
                handlers[number] = handler
                signal.signal(number, received.__setitem__)
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
        for each, frame in received.items():
            handlers[each](each, frame)
