"""The folder or the cloud bucket that holds a checkpoint's files, and how a save there is atomic.

Either contains a data folder and a *manifest*, which is a JSON file that lists the files in use. A
save adds new files to the data folder, and takes effect only when it replaces the manifest.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import re
import shutil
import urllib.request
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from jaxreplay.checkpoints import background, manifest
from jaxreplay.checkpoints.arguments import Json
from jaxreplay.checkpoints.locking import locked
from jaxreplay.checks.packages import require

_LOCK, _LOAD_LOCK = "jaxreplay.lock", "jaxreplay.load.lock"


class Backend(Protocol):
    """A folder or a bucket. The names of files are relative to it, and `str` gives its address."""

    def read(self, name: str) -> bytes:
        """Returns a file's content, or raises FileNotFoundError."""

    def write(self, name: str, content: bytes) -> None:
        """Writes a new file, and waits until it is stored durably."""

    def sizes(self, folder: str) -> dict[str, int]:
        """Returns the name and size of each file in a data folder."""

    def exists(self) -> bool:
        """Returns whether there is anything at this address."""

    def saving(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a save. It protects the save from other savers, and deletes unused files."""

    def commit(self, text: bytes, data: str) -> None:
        """Atomically replaces the manifest with `text`, which names the data folder `data`."""

    def pausing_saves(self) -> contextlib.AbstractContextManager[None]:
        """Makes new saves wait, if that is possible here."""


@dataclasses.dataclass(frozen=True)
class DataFolder:
    """A checkpoint's data folder, as one save or one load uses it."""

    backend: Backend
    name: str
    save_id: str = ""  # Each new file has this in its name, so that no file is ever overwritten.

    def read_checked(self, file: str, checksum: int) -> bytes:
        try:
            content = self.backend.read(f"{self.name}/{file}")
        except FileNotFoundError:
            raise ValueError(f"the checkpoint is damaged: {file} is missing.") from None
        if zlib.crc32(content) != checksum:
            raise ValueError(f"the checkpoint is damaged: {file} changed after it was written.")
        return content

    def write(self, file: str, content: bytes) -> None:
        self.backend.write(f"{self.name}/{file}", content)


def resolve(path: Any) -> Backend:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"path must be a str or a Path, got {type(path).__name__}. The path comes first, as in "
            f"save(path, buffer)."
        )
    text = os.fspath(path)
    if text.startswith("file://"):
        host, slash, rest = text.removeprefix("file://").partition("/")
        if host not in ("", "localhost") or not slash:
            raise ValueError(f"A file URL needs an absolute path, as in file:///run, got {text}.")
        text = urllib.request.url2pathname(slash + rest)
    elif text.startswith(("gs://", "s3://")):
        return Bucket(text)
    elif "://" in text:
        raise ValueError(f"A checkpoint's URL must start with gs://, s3:// or file://, got {text}.")
    elif scheme := re.match(r"(gs|s3|file):[/\\]", text):
        raise ValueError(
            f"The path {text} looks like a URL that lost a slash, as happens in pathlib.Path. Pass "
            f'the URL as a string that starts with "{scheme[1]}://".'
        )
    return Folder(Path(text).expanduser().resolve())


def read_manifest(backend: Backend) -> Json:
    """Returns the checkpoint's JSON description, after checking its format version and checksum."""
    try:
        text = backend.read(manifest.NAME)
    except FileNotFoundError:
        why = f"it has no {manifest.NAME}" if backend.exists() else "it does not exist"
        raise FileNotFoundError(f"{backend} is not a jaxreplay checkpoint: {why}.") from None
    return manifest.decode(text)


def begin(backend: Backend, save_id: str) -> tuple[DataFolder, Json]:
    """Returns the data folder for a new save, and the manifest whose files the save may reuse.

    That manifest is empty if the earlier checkpoint is missing, damaged or of another format.
    """
    with contextlib.suppress(FileNotFoundError, ValueError):
        if manifest.has_format_3(earlier := manifest.decode(backend.read(manifest.NAME))):
            return DataFolder(backend, earlier["data"], save_id), earlier
    return DataFolder(backend, f"jaxreplay-data-{save_id}", save_id), {}


def commit(data: DataFolder, contents: Json) -> None:
    """Finishes a save by replacing the manifest, after checking that all of its files are there."""
    contents = contents | {"data": data.name, "id": data.save_id}
    found = data.backend.sizes(data.name)
    for file, size in manifest.files(contents).items():
        if found.get(file) != size:
            raise OSError(
                f"The save to {data.backend} failed, because {file} is missing or incomplete. Any "
                f"earlier checkpoint is kept. Check that no other process deletes files there."
            )
    background.check_not_cancelled()
    data.backend.commit(manifest.encode(contents), data.name)


@dataclasses.dataclass(frozen=True)
class Folder:
    """A checkpoint's folder. `Backend` describes the methods.

    Processes that save take turns by holding a file lock. Processes that load need no lock, because
    a data file is never modified. A data file is only deleted, after the manifest has stopped
    naming it.
    """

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
            with locked(self.path / _LOAD_LOCK):
                pass  # This waits for a load that has paused the saves.
        with locked(self.path / _LOCK):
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
                    held.enter_context(locked(self.path / _LOAD_LOCK))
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


class Bucket:
    """A checkpoint under a URL such as `s3://bucket/run`. `Backend` describes the methods.

    A bucket has no locks. Instead, a save replaces the manifest only if the manifest is still the
    one that the save started from, which the bucket checks atomically. The save then deletes only
    files that it had listed before that moment. Any other save that needs those files started from
    the old manifest too, and so can no longer take effect.
    """

    def __init__(self, url: str) -> None:
        if "#" in url or "?" in url:
            raise ValueError(
                f"A bucket's URL ends at its first # or ?, so {url} would name another folder. "
                f"Write %23 for #, and %3F for ?."
            )
        obstore = require("obstore", "buckets")
        self._url, self._errors = url.rstrip("/"), obstore.exceptions
        self._condition: Any = None  # what the manifest must be for `commit` to replace it
        with self._as_os_errors():
            self._store = obstore.store.from_url(self._url)

    def __str__(self) -> str:
        return self._url

    def read(self, name: str) -> bytes:
        with self._as_os_errors():
            return bytes(self._store.get(name).bytes())

    def write(self, name: str, content: bytes) -> None:
        # A killed upload in several pieces would leave pieces that no listing shows.
        with self._as_os_errors():
            self._store.put(name, content, use_multipart=False)

    def sizes(self, folder: str | None) -> dict[str, int]:
        with self._as_os_errors():
            return {x["path"]: x["size"] for batch in self._store.list(folder) for x in batch}

    def exists(self) -> bool:
        with self._as_os_errors():
            return any(self._store.list(chunk_size=1))

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        try:
            with self._as_os_errors():
                found = self._store.head(manifest.NAME)
            self._condition = {key: found[key] for key in ("e_tag", "version") if found[key]}
        except FileNotFoundError:
            self._condition = "create"
        # Some tools mark a folder with a hidden file, or with one that is listed without a name.
        names = {x.partition("/")[0] for x in self.sizes(None) if x and not x.startswith(".")}
        manifest.check_may_save(self._url, names, self.read)
        yield

    def commit(self, text: bytes, data: str) -> None:
        unused = {*filter(_is_data, self.sizes(None))} - {*manifest.files(manifest.decode(text))}
        with self._as_os_errors():
            try:
                self._store.put(manifest.NAME, text, mode=self._condition)
            except (self._errors.PreconditionError, self._errors.AlreadyExistsError):
                # If the reply to a write is lost, obstore sends the write again. The second write
                # then fails its condition, because the first has taken effect.
                if self.read(manifest.NAME) != text:
                    raise OSError(
                        f"Another process saved to {self} during this save, so its checkpoint was "
                        f"kept. Save again to replace that checkpoint."
                    ) from None
        with contextlib.suppress(OSError), self._as_os_errors():  # The next save tries again.
            self._store.delete(sorted(unused))

    def pausing_saves(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _as_os_errors(self) -> Iterator[None]:
        try:
            yield
        except self._errors.BaseError as error:
            raise OSError(f"Cannot use {self}: {error}") from error


def _is_data(name: str) -> bool:
    return bool(manifest.DATA_FOLDER.fullmatch(name.partition("/")[0]))
