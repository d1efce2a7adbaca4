"""A checkpoint's folder. Replacing its manifest is the one step that makes a save count.

Savers take turns by a lock. Readers need none, since data is never changed, only removed once the
manifest names newer data.
"""

import contextlib
import json
import os
import re
import shutil
import uuid
import zlib
from pathlib import Path

import filelock

from jaxreplay.io.structure import Json

FORMAT_VERSION = 2
_MANIFEST, _LOCK = "jaxreplay.json", "jaxreplay.lock"
_DATA = re.compile(r"jaxreplay-data-[0-9a-f]{16}")


def lock(folder: Path) -> filelock.BaseFileLock:
    """The operating system releases it when its process dies. Its empty file stays."""
    return filelock.FileLock(folder / _LOCK)


def prepare(folder: Path, until_done: contextlib.ExitStack) -> str:
    """Takes `folder` for one save, and returns the name of a new data folder in it.

    When `until_done` closes, the data that no manifest names is removed and the lock released.
    """
    if folder.exists() and not _is_ours(folder):
        raise FileExistsError(
            f"{folder} exists and is not a jaxreplay checkpoint, so it is left alone. Save to a "
            f"new path, an empty folder or an earlier checkpoint."
        )
    folder.mkdir(parents=True, exist_ok=True)
    until_done.enter_context(lock(folder))
    until_done.callback(_remove_unused, folder)
    _remove_unused(folder)
    name = f"jaxreplay-data-{uuid.uuid4().hex[:16]}"
    (folder / name).mkdir()
    return name


def commit(folder: Path, contents: Json) -> None:
    data = folder / contents["data"]
    manifest = {"version": FORMAT_VERSION, "crc32": _checksum(contents), "contents": contents}
    (data / _MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", "ascii")
    for path in (data / _MANIFEST, data, folder):
        _flush_one(path)
    os.replace(data / _MANIFEST, folder / _MANIFEST)
    _flush_one(folder)


def _remove_unused(folder: Path) -> None:
    """Removes the data of earlier and unfinished saves, unless the manifest cannot be read."""
    try:
        used = read(folder)["data"] if (folder / _MANIFEST).exists() else None
    except ValueError:
        return
    for entry in folder.iterdir():
        if _DATA.fullmatch(entry.name) and entry.name != used:
            shutil.rmtree(entry, ignore_errors=True)


def read(folder: Path) -> Json:
    if not (folder / _MANIFEST).is_file():
        why = f"it has no {_MANIFEST}" if folder.exists() else "it does not exist"
        raise FileNotFoundError(f"{folder} is not a jaxreplay checkpoint: {why}.")
    damaged = ValueError(f"it is damaged: {_MANIFEST} is not as it was written.")
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        newer = manifest["version"] > FORMAT_VERSION
        intact = newer or (
            manifest["crc32"] == _checksum(manifest["contents"])
            and _DATA.fullmatch(manifest["contents"]["data"])
        )
    except (ValueError, KeyError, TypeError):
        raise damaged from None
    if newer:
        raise ValueError(
            f"it has the newer format version {manifest['version']}, and this jaxreplay reads up "
            f"to {FORMAT_VERSION}. Upgrade jaxreplay."
        )
    if not intact:
        raise damaged
    return manifest["contents"]


def flush(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        _flush_one(path)


def _is_ours(folder: Path) -> bool:
    # A first save that is running, or was killed, has no manifest yet.
    unfinished = folder.is_dir() and all(
        x.name == _LOCK or _DATA.fullmatch(x.name) for x in folder.iterdir()
    )
    return unfinished or (folder / _MANIFEST).is_file()


def _flush_one(path: Path) -> None:
    with contextlib.suppress(PermissionError):  # Windows cannot open a folder
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _checksum(contents: Json) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True, separators=(",", ":")).encode())
