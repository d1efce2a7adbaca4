"""Takes a file lock, and tells the user why if that takes long or is impossible."""

from __future__ import annotations

import contextlib
import errno
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxreplay.checkpoints.background import check_not_cancelled

_LOG = logging.getLogger("jaxreplay")
# The seconds to wait before the first message, and between later messages.
PATIENCE, REMINDER = 3.0, 60.0


@contextlib.contextmanager
def locked(file: Path) -> Iterator[None]:
    """Holds a lock on `file`. The operating system releases the lock if the process dies."""
    lock, due = filelock.FileLock(file), time.monotonic() + PATIENCE
    while not acquire(lock, file, min(PATIENCE, 1)):
        check_not_cancelled()
        if time.monotonic() < due:
            continue
        _LOG.warning(
            "jaxreplay is waiting for the lock %s, because another process is using this "
            "checkpoint. If no such process is running on any machine, delete that file.",
            file,
        )
        due = time.monotonic() + REMINDER
    try:
        yield
    finally:
        lock.release()


def acquire(lock: filelock.BaseFileLock, file: Path, timeout: float) -> bool:
    """Returns whether the lock was acquired within `timeout` seconds."""
    try:
        try:
            lock.acquire(timeout)
        except filelock.Timeout:
            _check_flock_works(file)
            return False
    except (OSError, NotImplementedError) as error:
        unsupported = errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS
        if isinstance(error, OSError) and error.errno not in unsupported:
            raise
        raise OSError(
            f"Cannot lock {file}, because its file system does not support file locks ({error}). "
            f"Without a lock, two processes could destroy each other's data. Use another file "
            f"system, or mount this one with locks (on Lustre, with the option flock)."
        ) from error
    return True


def _check_flock_works(file: Path) -> None:
    """Raises the system's own error. Older versions of filelock take any error for a held lock."""
    if sys.platform != "win32":
        import fcntl

        busy = BlockingIOError, PermissionError, FileNotFoundError
        with contextlib.suppress(*busy), file.open("r+b") as opened:
            # A file with content is itself the lock. Where there is no `flock`, new versions of
            # filelock create the file to lock it, and write the owner's name into it.
            if not opened.read(1):
                fcntl.flock(opened.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
