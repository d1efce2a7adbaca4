"""How a store's arrays are shaped for its platform, and a mark of that in its raw state.

This is the one place that decides it. A store keeps its layout wherever it is moved, and every
layout is right on every platform.
"""

import dataclasses
import re
import zlib
from collections.abc import Iterable
from typing import Any, Self

import jax

from jaxreplay.checks.options import INT32_MAX
from jaxreplay.records import PyTree
from jaxreplay.storage.dtypes import stored_dtype
from jaxreplay.storage.packing import Flat, Grouped, Natural, Padded

# Raise this whenever an array of every buffer or ring changes its meaning.
_VERSION = 1
_MOST_PADDING = 0.29  # so that a buffer stays within 1.3 times its size on a CPU
# An environment's top level is at most this wide, or one family. Those above are summed to draw.
_TOP_WIDTH = 16
# Orbax reports a key that it did not find, and nothing else of ours.
_HINT = "_if_this_differs_use_jaxreplay_upgrade"


@dataclasses.dataclass(frozen=True)
class Layout:
    fan_out: int  # of the priority tree
    in_lanes: bool  # whether every large array has one axis, or rows of whole tiles

    @classmethod
    def for_platform(cls, platform: str, length: int) -> Self:
        """For a store whose environments each have room for `length` items."""
        # A CPU pays for every child in the tree, and an accelerator for every level's kernels.
        if platform != "tpu":
            return cls(fan_out=8 if platform == "cpu" else 32, in_lanes=False)
        # A TPU has little memory, and a wide tree may have up to twice the leaves that it needs.
        most = (1 + _MOST_PADDING) * leaves_for(length, 8)[0]
        fan_out = max(each for each in (8, 16, 32) if leaves_for(length, each)[0] <= most)
        # It keeps an array transposed if its rows do not fill its tiles, and then converts all
        # of it for each write.
        return cls(fan_out, in_lanes=True)

    def packing(self, spec: jax.ShapeDtypeStruct, num_envs: int, slots: int) -> Natural:
        """How to keep `slots` items like `spec` for each environment."""
        padded = Padded(spec, slots)
        if not self.in_lanes or not padded.width or not padded.element_spec.shape:
            return Natural(spec, slots)  # which for scalars is flat already
        if padded.padding <= _MOST_PADDING * padded.width:
            return padded
        return (Flat if num_envs * slots * padded.width <= INT32_MAX else Grouped)(spec, slots)

    def tree_packing(self, families: int) -> Natural:
        """How to keep a level of the priority tree, whose nodes an int32 can always number."""
        family = jax.ShapeDtypeStruct((self.fan_out,), "float32")
        return (Flat if self.in_lanes else Natural)(family, families)

    def mark(self, contents: str, spec: PyTree, prioritized: bool) -> str:
        """Flax and Orbax compare a state's keys, but not its static fields. So these go in a key.

        What release 0.1 laid out in the same way has the same mark, and so restores directly.
        """
        as_bits = any(stored_dtype(x.dtype) != x.dtype for x in jax.tree.leaves(spec))
        changes = "_lanes" * self.in_lanes + "_bits" * as_bits
        return contents + f"_tree{self.fan_out}" * prioritized + changes + _HINT * bool(changes)


def leaves_for(length: int, fan_out: int) -> tuple[int, int]:
    """An environment's number of leaves in the tree, padding included, and of levels above them."""
    depth = 0
    while length > max(_TOP_WIDTH, fan_out):
        length, depth = -(-length // fan_out), depth + 1
    return length * fan_out**depth, depth


def name_contents(spec: PyTree, num_envs: int, length: int, *options: Any) -> str:
    """The first part of a mark: what a store holds, however it is laid out."""
    leaves = [(leaf.shape, str(leaf.dtype)) for leaf in jax.tree.leaves(spec)]
    digest = zlib.crc32(repr((leaves, options)).encode())
    return f"v{_VERSION}_envs{num_envs}_room{length}_{digest:08x}"


def read_mark(marks: Iterable[str]) -> dict[str, Any]:
    """What the one key of a store's `_layout` says that it holds."""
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
