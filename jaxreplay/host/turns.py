"""Decides when each thread may use a `Replay`, and makes the other threads wait."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from jaxreplay.checks import scalars
from jaxreplay.host.rate_limit import Balance, Call

# A waiting thread wakes this often, in seconds. Python notices Ctrl-C only when it is awake, if
# the operating system gave the signal to another thread.
_WAKE_PERIOD = 0.1


class Closed(RuntimeError):
    """The error that a `Replay` raises once it is closed, also in calls that were waiting.

    An actor thread can loop forever, and catch this error as its signal to stop.

    Example:
        >>> replay = jrp.host.Replay(jrp.Transition(0.0, 0, 1.0, False, False, 1.0), 100)
        >>> replay.close()
        >>> try:
        ...     replay.sample(32)
        ... except jrp.host.Closed:
        ...     print("stopped")
        stopped
    """

    def __init__(self, message: str = "This Replay has been closed.") -> None:
        super().__init__(message)


class Turns:
    """The lock of a `Replay`, and the reasons for which a call may have to wait."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.balance: Balance | None = None
        self.closed = False
        self._changed = threading.Condition(self.lock)
        self._saves: set[object] = set()  # one token for each unfinished save

    def check_open(self) -> None:
        if self.closed:
            raise Closed

    def wait(self, call: Call, count: int, timeout: float | None) -> None:
        """Waits until `count` transitions may be added, or `count` rows may be sampled.

        The caller must hold `lock`, which other threads can take during the wait.
        """
        start, balance = time.monotonic(), self.balance if count else None
        limit = float("inf") if timeout is None else scalars.scalar("timeout", timeout)
        self.check_open()
        if balance:
            balance.announce(call, count)
        while (saving := call == "add" and bool(self._saves)) or not (
            balance is None or balance.admits(call, count)
        ):
            if balance:
                balance.check_not_deadlocked(call)
            if (left := limit - (time.monotonic() - start)) <= 0:
                reason = "The Replay is being saved." if saving else balance
                raise TimeoutError(f"Could not {call} within {limit:g} seconds. {reason}")
            waiting = balance.waiting if balance else {call: 0}
            waiting[call] += 1
            try:
                self._changed.wait(min(left, _WAKE_PERIOD))
            finally:
                waiting[call] -= 1
            self.check_open()

    def record(self, call: Call, count: int) -> None:
        """Counts a call that has succeeded. The caller must still hold `lock`."""
        if self.balance:
            self.balance.record(call, count)
            self._changed.notify_all()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Makes every call that adds steps wait until the `with` block ends.

        The caller must hold `lock` at the start of the block.
        """
        self.check_open()
        token = object()
        try:
            self._saves.add(token)
            yield
        finally:
            # The save must not wait for the lock, because a signal handler that holds the lock may
            # be waiting for the save. A call that is not notified wakes after `_WAKE_PERIOD`.
            self._saves.discard(token)
            if self.lock.acquire(blocking=False):
                try:
                    self._changed.notify_all()
                finally:
                    self.lock.release()

    def close(self) -> None:
        with self.lock:
            self.closed = True
            self._changed.notify_all()
