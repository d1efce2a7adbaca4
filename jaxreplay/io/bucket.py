"""Keeps a checkpoint's files in a cloud bucket, through the library obstore.

A bucket has no locks. Instead, a save replaces the manifest only if the manifest is still the one
that the save started from, which the bucket checks atomically. The save then deletes only files
that it had listed before that moment. Any other save that needs those files started from the old
manifest too, and so can no longer take effect.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from jaxreplay.checks.packages import require
from jaxreplay.io import manifest


class Bucket:
    """A checkpoint under a URL such as `s3://bucket/run`. `places.Place` describes the methods."""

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
