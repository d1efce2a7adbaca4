"""The only code that knows a store's fields. Other layers use the names below, and nothing else.

A *store* is a `Buffer` or a `Ring`. `parts/` has what one is made of, `layout/` how those arrays
are shaped for a platform, and `saving/` their conversion to and from checkpoints.
"""

from jaxreplay.storage.allocating import empty_buffer, empty_ring
from jaxreplay.storage.appending import append
from jaxreplay.storage.changing import clear, retire, set_extras, set_priorities
from jaxreplay.storage.dispatch import compiled
from jaxreplay.storage.mass_search import MassSearch
from jaxreplay.storage.parts.headers import MAX_STEP
from jaxreplay.storage.reading import Cursor, Ranked, after_read, dead_unless
from jaxreplay.storage.saving.exporting import export_rows, export_streams
from jaxreplay.storage.saving.importing import import_rows, import_streams
from jaxreplay.storage.saving.repacking import from_raw_state, has_layout_of
from jaxreplay.storage.store import AnyStore, Buffer, Facts, Ring, Store, check_store

__all__ = [  # noqa: RUF022
    # For any operation
    "AnyStore",
    "Buffer",
    "Ring",
    "Store",
    "Facts",
    "MAX_STEP",
    "check_store",
    "compiled",
    # For samplers
    "Ranked",
    "MassSearch",
    "dead_unless",
    # For views
    "Cursor",
    "after_read",
    # For writes
    "empty_buffer",
    "empty_ring",
    "append",
    "set_priorities",
    "set_extras",
    "retire",
    "clear",
    # For checkpoints
    "export_streams",
    "export_rows",
    "import_streams",
    "import_rows",
    "has_layout_of",
    "from_raw_state",
]
