"""Creates the memory-mapped files of a `Replay`, and deletes them afterwards."""

import contextlib
import errno
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from jaxreplay.checks.arrays import format_bytes, size_of
from jaxreplay.io.folder import list_folder

_LOCK = "jaxreplay-replay.lock"
_DATA = re.compile(r"jaxreplay-observations-\d+\.bin")
# Any thread may close a `Replay`. Newer versions of filelock allow that only if they are asked to.
_ANY_THREAD: Any = {"thread_local": False} if hasattr(filelock.FileLock, "is_thread_local") else {}


def map_arrays(
    directory: Path, specs: Sequence[jax.ShapeDtypeStruct], cleanup: contextlib.ExitStack
) -> list[np.ndarray]:
    """Returns an array of zeros for each of `specs`, whose memory is a new file in `directory`.

    Closing `cleanup` deletes the files and frees the directory for another `Replay`.
    """
    _claim(directory, cleanup)
    needed, free = size_of(specs), shutil.disk_usage(directory).free
    try:
        if needed > free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return [
            _map_array(directory / f"jaxreplay-observations-{number}.bin", spec)
            for number, spec in enumerate(specs)
        ]
    except OSError as error:
        raise OSError(
            error.errno,
            f"{error.strerror}. The observations need {format_bytes(needed)} in {directory}, whose "
            f"disk has {format_bytes(free)} free. Choose another directory, lower capacity, or "
            f"raise min_episode_length.",
        ) from None


def _claim(directory: Path, cleanup: contextlib.ExitStack) -> None:
    """Locks `directory`, and deletes any files that a killed process left there."""
    directory.mkdir(parents=True, exist_ok=True)
    names = sorted(list_folder(directory))
    if others := [name for name in names if name != _LOCK and not _DATA.fullmatch(name)]:
        raise FileExistsError(
            f"{directory} contains other files, such as {others[0]!r}. Give the Replay a new or "
            f"empty directory. To open a checkpoint, use Replay.load."
        )
    lock = filelock.FileLock(directory / _LOCK, **_ANY_THREAD)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise FileExistsError(
            f"Another Replay is using {directory}. Close that one, or choose another directory. "
            f"If its process was killed on another computer, delete {_LOCK} there."
        ) from None
    cleanup.callback(_release, directory, lock, os.getpid())
    _delete_data(directory)


def _release(directory: Path, lock: filelock.BaseFileLock, owner: int) -> None:
    # A forked child, such as the process of an environment, must leave its parent's files alone.
    if os.getpid() == owner:
        _delete_data(directory)
        with contextlib.suppress(OSError):
            (directory / _LOCK).unlink()
        lock.release()


def _delete_data(directory: Path) -> None:
    for path in directory.glob("*.bin"):
        if _DATA.fullmatch(path.name):
            # Windows cannot delete a file that a thread is still reading. The next `Replay` will.
            with contextlib.suppress(OSError):
                path.unlink()


def _map_array(path: Path, spec: jax.ShapeDtypeStruct) -> np.ndarray:
    size = max(size_of(spec), 1)  # an empty file cannot be mapped
    with path.open("w+b") as file:
        # Reserve every block now. If the disk filled up later, a write to the mapped memory would
        # kill the process with SIGBUS.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            for start in range(0, size, 2**24):
                file.write(bytes(min(2**24, size - start)))
            file.flush()
        return np.ndarray(spec.shape, spec.dtype, np.memmap(file, np.uint8, "r+", shape=size))
