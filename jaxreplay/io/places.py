"""Turns a path or URL into the place that holds a checkpoint's files, and saves there atomically.

A place contains a data folder and a *manifest*, which is a JSON file that lists the files in use. A
save adds new files to the data folder, and takes effect only when it replaces the manifest.
"""

import contextlib
import dataclasses
import os
import re
import urllib.request
import uuid
from pathlib import Path
from typing import Any, Protocol

from jaxreplay.io import background, manifest
from jaxreplay.io.bucket import Bucket
from jaxreplay.io.folder import Folder
from jaxreplay.io.structure import Json


class Place(Protocol):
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
class Data:
    """A checkpoint's data folder, as one save or one load uses it."""

    place: Place
    name: str
    save_id: str = ""  # Each new file has this in its name, so that no file is ever overwritten.

    def read(self, file: str) -> bytes:
        return self.place.read(f"{self.name}/{file}")

    def write(self, file: str, content: bytes) -> None:
        self.place.write(f"{self.name}/{file}", content)


def resolve(path: Any) -> Place:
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


def read_manifest(place: Place) -> Json:
    """Returns the checkpoint's JSON description, after checking its format version and checksum."""
    try:
        text = place.read(manifest.NAME)
    except FileNotFoundError:
        why = f"it has no {manifest.NAME}" if place.exists() else "it does not exist"
        raise FileNotFoundError(f"{place} is not a jaxreplay checkpoint: {why}.") from None
    return manifest.decode(text)


def new_id() -> str:
    return uuid.uuid4().hex[:16]


def begin(place: Place, save_id: str) -> tuple[Data, Json]:
    """Returns the data folder for a new save, and the manifest whose files the save may reuse.

    That manifest is empty if the earlier checkpoint is missing, damaged or of another format.
    """
    with contextlib.suppress(FileNotFoundError, ValueError):
        if manifest.has_format_3(earlier := manifest.decode(place.read(manifest.NAME))):
            return Data(place, earlier["data"], save_id), earlier
    return Data(place, f"jaxreplay-data-{save_id}", save_id), {}


def commit(data: Data, contents: Json) -> None:
    """Finishes a save by replacing the manifest, after checking that all of its files are there."""
    contents = contents | {"data": data.name, "id": data.save_id}
    found = data.place.sizes(data.name)
    for file, size in manifest.files(contents).items():
        if found.get(file) != size:
            raise OSError(
                f"The save to {data.place} failed, because {file} is missing or incomplete. Any "
                f"earlier checkpoint is kept. Check that no other process deletes files there."
            )
    background.check_not_cancelled()
    data.place.commit(manifest.encode(contents), data.name)
