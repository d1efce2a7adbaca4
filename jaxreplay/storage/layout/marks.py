"""A store's *mark*: a string that says what its arrays mean, such as `v1_envs4_room250_1c9f03ab`.

Flax and Orbax restore raw arrays, and compare a pytree's keys but not its static fields. So the
mark is a key, in `_layout`, and they cannot restore arrays into a store that would misread them.
A mark must stay the same for as long as the arrays do, or released checkpoints stop restoring.
"""

import re
import zlib
from collections.abc import Iterable
from typing import Any

import jax

from jaxreplay.aliases import PyTree
from jaxreplay.storage.layout.packing import stored_dtype
from jaxreplay.storage.layout.platforms import Layout

_VERSION = 1  # raise it whenever an array of every store changes its meaning
_HINT = "_if_this_differs_use_jaxreplay_upgrade"  # Orbax's error shows the key, and nothing else


def make(
    layout: Layout, spec: PyTree, num_envs: int, room: int, prioritized: bool, options: Any
) -> str:
    """`options` counts by its `repr`, and so do `FrameStack` and `Starts` within it."""
    leaves = jax.tree.leaves(spec)
    digest = zlib.crc32(repr(([(x.shape, str(x.dtype)) for x in leaves], options)).encode())
    contents = f"v{_VERSION}_envs{num_envs}_room{room}_{digest:08x}"
    # Release 0.1 had neither of these, so what it saved with such arrays needs `upgrade`.
    as_bits = any(stored_dtype(x.dtype) != x.dtype for x in leaves)
    changes = "_lanes" * layout.in_lanes + "_bits" * as_bits
    return contents + f"_tree{layout.fan_out}" * prioritized + changes + _HINT * bool(changes)


def read(marks: Iterable[str]) -> dict[str, Any]:
    """What a store's one mark says that it holds, however that is laid out."""
    [mark] = marks
    found = re.match(rf"v{_VERSION}_envs(\d+)_room(\d+)_([0-9a-f]{{8}})(_tree)?", mark)
    if found is None:
        raise ValueError(f"its _layout is {mark!r}, of a later release. Install a newer jaxreplay.")
    return {
        "the number of environments": int(found[1]),
        "the capacity of each environment": int(found[2]),
        "having priorities": bool(found[4]),
        "the checksum of the example's shapes and dtypes and of the other options": found[3],
    }
