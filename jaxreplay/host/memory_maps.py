"""Creates the memory-mapped files of a `Replay`, and deletes them afterwards."""

import contextlib
import errno
import mmap
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from jaxreplay.checkpoints.backends import list_folder
from jaxreplay.checkpoints.locking import acquire
from jaxreplay.checks.arrays import format_bytes, size_of

_LOCK = "jaxreplay-replay.lock"
_DATA = re.compile(r"jaxreplay-observations-\d+\.bin")
# Any thread may close a `Replay`. Newer versions of filelock allow that only if they are asked to.
_ANY_THREAD: Any = {"thread_local": False} if hasattr(filelock.FileLock, "is_thread_local") else {}


def map_arrays(
    directory: Path, specs: Sequence[jax.ShapeDtypeStruct], cleanup: contextlib.ExitStack
) -> list["MappedArray"]:
    """Returns an array of zeros for each of `specs`, whose memory is a new file in `directory`.

    Closing `cleanup` deletes the files and frees the directory for another `Replay`.
    """
    _claim(directory, cleanup)
    needed, free = size_of(specs), shutil.disk_usage(directory).free
    try:
        if needed > free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return [
            MappedArray(directory / f"jaxreplay-observations-{number}.bin", spec)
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
    if not acquire(lock, directory / _LOCK, timeout=0):
        raise FileExistsError(
            f"Another Replay is using {directory}. Close that one, or choose another directory. "
            f"If its process was killed on another computer, delete {_LOCK} there."
        )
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


class MappedArray:
    """An array of zeros whose memory is a new file.

    The operating system reads far ahead in `array`, which suits writing and saving in order. That
    would multiply what a batch reads from the disk, so `take` uses a second mapping that does not.
    """

    def __init__(self, path: Path, spec: jax.ShapeDtypeStruct) -> None:
        size = max(size_of(spec), 1)  # an empty file cannot be mapped
        with path.open("w+b") as file:
            # Reserve every block now. If the disk filled up later, a write to the mapped memory
            # would kill the process with SIGBUS.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                for start in range(0, size, 2**24):
                    file.write(bytes(min(2**24, size - start)))
                file.flush()
            self.maps = [mmap.mmap(file.fileno(), size) for _ in range(2)]
        self.array, self._scattered = (np.ndarray(spec.shape, spec.dtype, x) for x in self.maps)
        self._was_cold = hasattr(mmap, "MADV_RANDOM")
        if self._was_cold:
            self.maps[1].madvise(mmap.MADV_RANDOM)

    def take(self, rows: np.ndarray, axis: int) -> np.ndarray:
        if not hasattr(mmap, "MADV_RANDOM"):
            return self._scattered.take(rows, axis)
        import resource

        blocks_read = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        if self._was_cold and rows.size and self.array.size:
            # Asking for all rows at once lets the disk read them in parallel, and not page by page.
            wanted, width = np.unique(rows).astype(np.int64), self.array.strides[0]
            for run in np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1):
                start = int(run[0]) * width // mmap.PAGESIZE * mmap.PAGESIZE
                self.maps[1].madvise(mmap.MADV_WILLNEED, start, (int(run[-1]) + 1) * width - start)
        result = self._scattered.take(rows, axis)
        self._was_cold = resource.getrusage(resource.RUSAGE_SELF).ru_inblock > blocks_read
        return result
