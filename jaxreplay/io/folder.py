"""Keeps a checkpoint's files in a folder on a file system.

Processes that save take turns by holding a file lock. Processes that load need no lock, because a
data file is never modified. A data file is only deleted, after the manifest has stopped naming it.
"""

import contextlib
import dataclasses
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxreplay.io import locking, manifest

_LOCK, _LOAD_LOCK = "jaxreplay.lock", "jaxreplay.load.lock"


@dataclasses.dataclass(frozen=True)
class Folder:
    """A checkpoint's folder. `places.Place` describes the methods."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def read(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except (NotADirectoryError, IsADirectoryError) as error:
            raise FileNotFoundError(*error.args) from error

    def write(self, name: str, content: bytes) -> None:
        (self.path / name).parent.mkdir(exist_ok=True)
        with (self.path / name).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def sizes(self, folder: str) -> dict[str, int]:
        return {f"{folder}/{x.name}": x.stat().st_size for x in (self.path / folder).glob("*")}

    def exists(self) -> bool:
        return self.path.exists()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        self._check_may_save()
        new_folders = [x for x in (self.path, *self.path.parents) if not x.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for folder in new_folders:
            _flush(folder.parent)
        if (self.path / _LOAD_LOCK).exists():
            with locking.locked(self.path / _LOAD_LOCK):
                pass  # This waits for a load that has paused the saves.
        with locking.locked(self.path / _LOCK):
            self._check_may_save()  # A later release may have saved while this save waited.
            self._remove_unused()
            try:
                yield
            finally:
                self._remove_unused()

    def commit(self, text: bytes, data: str) -> None:
        self.write(f"{data}/{manifest.NAME}", text)
        _flush(self.path / data)
        _flush(self.path)
        os.replace(self.path / data / manifest.NAME, self.path / manifest.NAME)
        _flush(self.path)

    @contextlib.contextmanager
    def pausing_saves(self) -> Iterator[None]:
        # A load does not compete for the savers' lock, because a process that saves nonstop takes
        # that lock again at once. Savers hold this second lock only for a moment.
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError):  # Loading needs neither write permission nor locks.
                if os.access(self.path, os.W_OK):
                    held.enter_context(locking.locked(self.path / _LOAD_LOCK))
            yield

    def _remove_unused(self) -> None:
        """Deletes the data of older and unfinished saves.

        If the manifest is unreadable, there is no way to tell which data is in use, so nothing is
        deleted.
        """
        try:
            saved = manifest.decode(self.read(manifest.NAME))
        except FileNotFoundError:
            saved = {"data": None}
        except ValueError:
            return
        for entry in self.path.iterdir():
            if manifest.DATA_FOLDER.fullmatch(entry.name) and entry.name != saved["data"]:
                shutil.rmtree(entry, ignore_errors=True)
        if manifest.has_format_3(saved):
            used = manifest.files(saved)
            for file in (self.path / saved["data"]).glob("*"):
                if f"{saved['data']}/{file.name}" not in used:
                    with contextlib.suppress(OSError):  # The next save tries again.
                        file.unlink()

    def _check_may_save(self) -> None:
        if self.path.is_dir():
            names = list_folder(self.path) - {_LOCK, _LOAD_LOCK}
            manifest.check_may_save(str(self), names, self.read)
        elif self.path.exists():
            raise FileExistsError(
                f"{self} is a file and not a jaxreplay checkpoint, so save will not write to it. "
                f"Save to a new path, an empty folder or an earlier checkpoint."
            )


def list_folder(folder: Path) -> set[str]:
    """Returns the names in `folder`, apart from those that a system puts in an empty folder."""
    return {x for x in os.listdir(folder) if x != "lost+found" and not x.startswith(".")}


def _flush(folder: Path) -> None:
    """Waits until the names of the files in `folder` have been written to the disk."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows cannot open a folder, and some network file systems cannot flush one.
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EINVAL, errno.EOPNOTSUPP):
            raise
