"""The thread that makes every change to a `Replay`, and the order in which it serves the callers.

Python runs signal handlers only in the main thread, between any two of its instructions. A caller
therefore holds no lock and changes nothing itself. It only puts its work in a queue and waits, so a
handler can make any call at any moment, and Ctrl-C cannot leave a write half done.
"""

from __future__ import annotations

import atexit
import collections
import dataclasses
import math
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreplay.checkpoints.background import Outcome, with_x64_setting
from jaxreplay.checks import scalars
from jaxreplay.host.contents import Contents, NothingToSampleError
from jaxreplay.host.rate_limit import Balance, Side
from jaxreplay.xla.versions import is_tracing

# Once this many bytes or calls are waiting, `add` waits until they have entered the buffer.
WAITING_BYTES, _WAITING_CALLS = 2 * 2**20, 1024
_SECONDS_PER_LOOK = 0.01  # how often the worker looks how far a save has come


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


@dataclasses.dataclass(eq=False, slots=True)
class _Call:
    work: Callable[[], Any] | None  # None once the call is over
    side: Side | None  # None for a call that never waits
    count: int  # the transitions or rows that count against a rate limit
    envs: np.ndarray | None  # the environment of each step that the call adds
    timeout: float
    start: float = dataclasses.field(default_factory=time.monotonic)
    outcome: Outcome = dataclasses.field(default_factory=Outcome)
    thread: int = dataclasses.field(default_factory=threading.get_ident)
    cancelled: bool = False
    obstacle: object = None  # what the call is waiting for


_SAVING = "The steps would overwrite observations that are still being saved."
_EMPTY = "There is nothing to sample yet."
_queues = weakref.WeakKeyDictionary[threading.Thread, queue.SimpleQueue[_Call | None]]()
_exiting = threading.Event()


@atexit.register
def _wait_until_idle() -> None:
    """Python aborts if it exits while a thread is in JAX, so now only the main thread is served."""
    _exiting.set()
    for thread, calls in [*_queues.items()]:
        calls.put(last := _Call(lambda: None, None, 0, None, 0, cancelled=True))
        while last.work and thread.is_alive():
            time.sleep(0.001)


class Worker:
    """Owns the `Contents` of a `Replay`. Other threads call only `add`, `call` and `stop`."""

    def __init__(self, contents: Contents) -> None:
        self.contents, self.closed = contents, False
        self.balance: Balance | None = None
        self.waiting: dict[Side, list[_Call]] = {"add": [], "sample": []}
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._steps: collections.deque[bytes] = collections.deque()
        self._bytes, self._process = 0, os.getpid()
        self._thread = threading.Thread(
            target=with_x64_setting(self._serve), name="jaxreplay-replay", daemon=True
        )
        _queues[self._thread] = self._calls
        self._thread.start()

    def add(self, steps: np.ndarray, timeout: Any) -> None:
        """Hands over the records of some steps, which enter the buffer before it is next used."""
        if timeout is not None:
            scalars.scalar("timeout", timeout)
        if self.balance or self.closed or self.contents.unsaved or os.getpid() != self._process:
            self.call(lambda: self._keep(steps), "add", len(steps), timeout, steps["env"])
        else:
            self._keep(steps)
        if self._bytes > WAITING_BYTES or len(self._steps) > _WAITING_CALLS:
            self.call(lambda: None)

    def call(
        self,
        work: Callable[[], Any],
        side: Side | None = None,
        count: int = 0,
        timeout: Any = None,
        envs: np.ndarray | None = None,
    ) -> Any:
        """Returns the result of `work`, which the worker calls as soon as it may."""
        if threading.current_thread() is self._thread or os.getpid() != self._process:
            raise RuntimeError(
                "A Replay cannot be called from the function that you passed to read, or from a "
                "process other than the one that made it."
            )
        if sys.is_finalizing():  # Python has stopped the worker.
            raise Closed
        timeout = math.inf if timeout is None else float(scalars.scalar("timeout", timeout))
        call = _Call(work, side, count, envs, timeout)
        try:
            self._calls.put(call)
            call.outcome.wait()
        except BaseException:  # as from Ctrl-C
            # The caller's arrays may be in use, so wait until the call is dropped or complete.
            call.cancelled = True
            self._calls.put(call)
            call.outcome.wait()
            raise
        return call.outcome.result()

    def stop(self) -> None:
        if self.contents.frames:
            self.contents.frames.delete_files()
        self._calls.put(None)

    def check_open(self) -> None:
        if self.closed:
            raise Closed

    def close(self) -> None:
        self.closed = True
        self.contents.close()

    def _keep(self, steps: np.ndarray) -> None:
        self._steps.append(steps.tobytes())
        self._bytes += steps.nbytes

    def _serve(self) -> None:
        while True:
            waiting = self.waiting["add"] + self.waiting["sample"]
            left = [call.start + call.timeout - time.monotonic() for call in waiting]
            # A save does not wake this thread, and may have ended since it held a call back.
            is_held = self.contents.is_saving() or any(x.obstacle is _SAVING for x in waiting)
            patience = min([*left, _SECONDS_PER_LOOK if is_held else 3600])
            try:
                call = self._calls.get(timeout=max(patience, 0))
            except queue.Empty:
                pass
            else:
                if call is None:
                    return self.close()
                self._receive(call)
            while self._admit("sample") | self._admit("add") or self._unblock():
                pass

    def _receive(self, call: _Call) -> None:
        if _exiting.is_set() and call.thread != threading.main_thread().ident:
            return
        if call.cancelled or call.side is None:
            self._perform(call)
            return
        try:
            if self.balance and call.count and not self.closed:
                self.balance.announce(call.side, call.count)
            self.waiting[call.side].append(call)
        except ValueError as error:
            self._finish(call, error=error)

    def _admit(self, side: Side) -> bool:
        """Performs the waiting calls of one side in order. Returns whether there was any."""
        progressed = False
        for call in self.waiting[side]:
            call.obstacle = None  # A call that is not reached waits only for its turn.
        for call in [*self.waiting[side]]:
            progressed |= self._attempt(call)
            # Only the rate limit is the same for all calls. Another call may avoid other obstacles.
            if call.work is not None and call.obstacle is self.balance:
                break
        return progressed

    def _attempt(self, call: _Call) -> bool:
        """Performs `call` and returns True, or notes its obstacle."""
        assert call.side is not None
        balance, call.obstacle = self.balance if call.count else None, None
        try:
            if self.closed or call.cancelled:
                pass
            elif call.envs is not None and self.contents.unsaved and not self._has_room(call.envs):
                call.obstacle = _SAVING
            elif balance and not balance.admits(call.side, call.count):
                call.obstacle = balance
                # Actors that waited for a learner with nothing to sample would wait forever.
                if call.side == "add" and self._learner_needs_steps():
                    call.obstacle = balance = None
        except Exception as error:
            self._finish(call, error=error)
        if call.obstacle is None:
            self._perform(call, balance)
        return call.work is None

    def _perform(self, call: _Call, balance: Balance | None = None) -> None:
        if call.work is None or call.cancelled:
            return self._finish(call)
        try:
            if call.side:
                self.check_open()
            if call.side != "add":
                self.write_steps()
            result = call.work()
        except BaseException as error:
            if isinstance(error, NothingToSampleError) and self.balance:
                call.obstacle = _EMPTY
            else:
                self._finish(call, error=error)
            return None
        if balance and call.side:
            balance.record(call.side, call.count)
        return self._finish(call, result)

    def _finish(self, call: _Call, result: Any = None, error: BaseException | None = None) -> None:
        if call.side and call in self.waiting[call.side]:
            self.waiting[call.side].remove(call)
        if call.work is not None:
            call.work = None
            call.outcome.set(result, error)

    def _unblock(self) -> bool:
        """Ends one wait, if it can. The calls behind that one may then be able to go ahead."""
        return self._settle_deadlock() or self._time_out()

    def _settle_deadlock(self) -> bool:
        """If both sides wait for the rate limit, lets a smaller call go first or fails a call."""
        adds, samples = (
            [x for x in self.waiting[side] if x.obstacle not in (_SAVING, _EMPTY)]
            for side in self.waiting
        )
        if not (adds and samples and adds[0].obstacle is samples[0].obstacle is self.balance):
            return False
        if any(map(self._attempt, adds[1:] + samples[1:])):
            return True
        if self.balance and (error := self.balance.deadlock()):
            self._finish(max(adds[0], samples[0], key=lambda call: call.start), error=error)
            return True
        return False

    def _time_out(self) -> bool:
        for call in self.waiting["add"] + self.waiting["sample"]:
            if time.monotonic() >= call.start + call.timeout:
                reason = call.obstacle or self.balance
                message = f"Could not {call.side} within {call.timeout:g} seconds. {reason}"
                self._finish(call, error=TimeoutError(message))
                return True
        return False

    def write_steps(self) -> None:
        """Makes the waiting steps enter the buffer."""
        self._bytes = 0
        if count := len(self._steps):
            raw = b"".join([self._steps.popleft() for _ in range(count)])
            if not self.closed:
                self.contents.write(np.frombuffer(raw, self.contents.record))

    def _has_room(self, envs: np.ndarray) -> bool:
        self.write_steps()
        return self.contents.has_room(envs)

    def _learner_needs_steps(self) -> bool:
        self.write_steps()
        obstacles = {call.obstacle for call in self.waiting["sample"]}
        return obstacles == {_EMPTY} or not self.contents.can_sample()


def check_not_tracing() -> None:
    if is_tracing():
        raise TypeError(
            "A Replay cannot be used inside jit, scan or vmap, because it is mutable. Call it from "
            "Python and pass the batch to your jitted function, or make a buffer with init."
        )
