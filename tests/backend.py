"""Lets a test pause a save or a load, make it fail, or make it work in small chunks."""

import pytest

from jaxreplay import chunks
from jaxreplay.checkpoints.backends import Bucket, Folder

# Every save writes these files. The first comes before any stored data is read, and the last after
# all of it has been written.
FIRST_FILE, LAST_FILE = "streams-0-0", "group-"


class Backend:
    """Steps in before the operations of every folder and bucket, until `patch` is undone."""

    def __init__(self, patch=None):
        self._patch = patch or pytest.MonkeyPatch()

    def before(self, operation, file, action, once=False):
        """Calls `action()` before each "read", "write" or "commit" of a file named like `file`."""
        actions = [action]

        def intercepted(original):
            def method(backend, name, *args):
                if actions and (not file or file in name):
                    (actions.pop() if once else action)()
                return original(backend, name, *args)

            return method

        for kind in (Folder, Bucket):
            self._patch.setattr(kind, operation, intercepted(getattr(kind, operation)))


def limit_chunks(patch, *, rows=chunks.MAX_ROWS, size=chunks.MAX_BYTES):
    """Sets the most rows and the most bytes that are processed at once."""
    patch.setattr(chunks, "MAX_ROWS", rows)
    patch.setattr(chunks, "MAX_BYTES", size)
