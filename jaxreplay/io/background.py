"""Runs saves in background threads, one after another for each checkpoint."""

import dataclasses
import functools
import logging
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")
_LOG = logging.getLogger("jaxreplay")


@dataclasses.dataclass
class _Save:
    write: Callable[[], None]
    skippable: bool
    future: Future[None] = dataclasses.field(default_factory=Future)


# Maps a checkpoint's address to its unfinished saves. The first of them is being written.
_pending: dict[str, list[_Save]] = {}
_lock = threading.Lock()


def submit(address: str, write: Callable[[], None], skippable: bool = True) -> Future[None]:
    """Calls `write` in a thread, after the earlier saves to `address` have finished.

    Each unfinished save holds a copy of a buffer. So that copies do not pile up, a `skippable` save
    that has not started yet gives its place to the next save, and the two share one future.
    """
    is_exiting = not threading.main_thread().is_alive()
    with _lock:
        earlier = _unfinished(address)
        if len(earlier) > 1 and earlier[-1].skippable:
            earlier[-1].write, earlier[-1].skippable = write, skippable
            return earlier[-1].future
        save = _Save(write, skippable)
        save.future.set_running_or_notify_cancel()  # A save cannot be cancelled.
        # Each save has its own thread, so a future's callback cannot hold up the next save.
        work = functools.partial(_work, address, save, [x.future for x in earlier])
        if not is_exiting:
            threading.Thread(target=work, name="jaxreplay", daemon=False).start()
        _pending[address] = [*earlier, save]
    if is_exiting:  # Python does not wait for a thread that an `atexit` handler starts.
        work()
    return save.future


def wait_for(address: str, at_most: int = 0) -> None:
    """Waits until no more than `at_most` background saves to `address` are unfinished."""
    with _lock:
        saves = _unfinished(address)
    wait([save.future for save in saves[: max(len(saves) - at_most, 0)]])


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


def _unfinished(address: str) -> list[_Save]:
    return [save for save in _pending.get(address, []) if not save.future.done()]


def _work(address: str, save: _Save, earlier: list[Future[None]]) -> None:
    wait(earlier)
    with _lock:
        write = vars(save).pop("write")  # `write` holds the copy of the buffer.
    try:
        write()
    except BaseException as error:
        _LOG.exception("The background save to %s failed.", address)
        traceback.clear_frames(error.__traceback__)  # They refer to the copy too.
        del write
        save.future.set_exception(error)
    else:
        del write
        save.future.set_result(None)
    with _lock:
        if not _unfinished(address):
            _pending.pop(address, None)
