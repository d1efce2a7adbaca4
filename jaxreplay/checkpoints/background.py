"""Runs saves in other threads, one after another for each checkpoint.

Python runs signal handlers only in the main thread. That thread takes no lock here, so a handler
can save at any moment, even in the middle of another save to the same checkpoint.
"""

from __future__ import annotations

import _thread
import dataclasses
import functools
import logging
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import jax
import numpy as np

from jaxreplay.checks.scalars import is_key
from jaxreplay.xla.versions import copy_to, x64_mode

T = TypeVar("T")
_LOG = logging.getLogger("jaxreplay")
# A waiting thread wakes this often, in seconds. Python notices Ctrl-C only when it is awake, if the
# operating system gave the signal to another thread.
_WAKE_PERIOD = 0.1


# Maps a checkpoint's address to its unfinished saves. The first of them is being written.
_pending: dict[str, list[Save]] = {}
_lock, _current = threading.Lock(), threading.local()

_ALIGNMENT, _LARGE_BYTES = 64, 2**22


class Outcome:
    """A result that one thread waits for. Unlike a `Future`, it is safe to interrupt that wait."""

    __slots__ = ("_ready", "_value")

    def __init__(self) -> None:
        self._ready = threading.Lock()
        self._ready.acquire()
        self._value: tuple[Any, BaseException | None] | None = None

    def set(self, result: Any, error: BaseException | None = None) -> None:
        self._value = result, error
        self._ready.release()

    def wait(self) -> None:
        while self._value is None:
            self._ready.acquire(timeout=_WAKE_PERIOD)

    def result(self) -> Any:
        self.wait()
        (result, error), self._value = self._value or (None, None), (None, None)
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # Otherwise the error's traceback would keep this frame's callers alive.


@dataclasses.dataclass
class Save:
    write: Callable[[], None]
    skippable: bool
    # The caller that waits for the save gets its error, which is then not logged.
    outcome: Outcome | None = None
    cancelled: bool = False
    future: Future[None] = dataclasses.field(default_factory=Future)
    finished: threading.Event = dataclasses.field(default_factory=threading.Event)


def submit(address: str, save: Save) -> Future[None]:
    """Writes `save` in a thread, after the earlier saves to `address` have finished.

    Each unfinished save holds a copy of a buffer. So that copies do not pile up, a `skippable` save
    that has not started yet gives its place to the next save, and the two share one future.
    """
    return _off_main_thread(functools.partial(_submit, address, save))


def complete(save: Save, start: Callable[[], object]) -> None:
    """Calls `start`, which submits `save`, and waits for it. Ctrl-C gives the save up."""
    save.outcome = Outcome()
    try:
        start()
        save.outcome.wait()
    except BaseException:
        save.cancelled = True
        raise
    save.outcome.result()


def check_not_cancelled() -> None:
    if getattr(_current, "save", None) and _current.save.cancelled:
        raise InterruptedError("The save was interrupted. Any earlier checkpoint is kept.")


def wait_for(address: str, at_most: int = 0) -> None:
    """Waits until no more than `at_most` saves to `address` are unfinished."""
    saves = _pending.get(address, [])
    for save in saves[: max(len(saves) - at_most, 0)]:
        _off_main_thread(save.finished.wait)


def _off_main_thread(function: Callable[[], T]) -> T:
    """Returns `function()`, which no signal handler can interrupt."""
    if threading.current_thread() is not threading.main_thread() or _is_exiting():
        return function()
    outcome = Outcome()

    def run() -> None:
        try:
            outcome.set(function())
        except BaseException as error:
            outcome.set(None, error)

    _thread.start_new_thread(run, ())  # `threading.Thread.start` would take locks in this thread
    return outcome.result()


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Calls `function` in a new thread.

    A `ThreadPoolExecutor` would reject the work while Python waits for a last save before exiting.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="jaxreplay").start()
    except RuntimeError:  # Python 3.12.0 to 3.12.2 start no thread once the program is exiting.
        run()
    return future


def _is_exiting() -> bool:
    return not threading.main_thread().is_alive()


def _submit(address: str, save: Save) -> Future[None]:
    with _lock:
        earlier = _pending.get(address, [])
        # A save that somebody waits for may yet be cancelled, so it replaces none.
        if len(earlier) > 1 and earlier[-1].skippable and save.outcome is None:
            earlier[-1].write, earlier[-1].skippable = save.write, save.skippable
            return earlier[-1].future
        save.future.set_running_or_notify_cancel()  # A save cannot be cancelled by its future.
        # Each save has its own thread, so a future's callback cannot hold up the next save.
        work = functools.partial(_work, address, save, [x.finished for x in earlier])
        if not (is_exiting := _is_exiting()):
            threading.Thread(target=work, name="jaxreplay", daemon=False).start()
        _pending[address] = [*earlier, save]
    if is_exiting:  # Python does not wait for a thread that an `atexit` handler starts.
        work()
    return save.future


def _work(address: str, save: Save, earlier: list[threading.Event]) -> None:
    for finished in earlier:
        finished.wait()
    with _lock:
        write = vars(save).pop("write")  # `write` holds the copy of the buffer.
    _current.save, failure = save, None
    try:
        write()
    except BaseException as error:
        if save.outcome is None:
            _LOG.exception("The background save to %s failed.", address)
        traceback.clear_frames(error.__traceback__)  # They refer to the copy too.
        failure = error
    del write, _current.save
    with _lock:
        _pending[address] = [each for each in _pending[address] if each is not save]
        if not _pending[address]:
            del _pending[address]
    save.finished.set()
    if save.outcome is not None:
        save.outcome.set(None, failure)
    elif failure is None:
        save.future.set_result(None)
    else:
        save.future.set_exception(failure)


def copy_to_host(value: Any) -> Any:
    """Returns a finished copy of a pytree in the host's memory, so that `value` may be donated."""
    cpu = jax.local_devices(backend="cpu")[0]

    def copy(leaf: Any) -> jax.Array:
        if not _is_large_cpu_array(leaf):
            return copy_to(leaf, cpu)
        # NumPy asks the system for huge pages and XLA does not, which makes NumPy's copy several
        # times as fast. JAX then uses NumPy's memory as it is, provided that it is aligned.
        memory = np.empty(leaf.nbytes + _ALIGNMENT, np.uint8)
        aligned = memory[-memory.ctypes.data % _ALIGNMENT :][: leaf.nbytes]
        array = aligned.view(leaf.dtype).reshape(leaf.shape)
        array[...] = leaf
        return jax.device_put(array, cpu)

    return jax.block_until_ready(jax.tree.map(copy, value))


def _is_large_cpu_array(leaf: Any) -> bool:
    if not isinstance(leaf, jax.Array) or is_key(leaf.dtype):
        return False
    return leaf.nbytes >= _LARGE_BYTES and all(x.platform == "cpu" for x in leaf.devices())


def with_x64_setting(function: Callable[[], None]) -> Callable[[], None]:
    """Makes `function` use the caller's 64-bit mode in any thread. JAX keeps it per thread."""
    enabled = x64_mode().value

    def run() -> None:
        with x64_mode()(enabled):
            function()

    return run
