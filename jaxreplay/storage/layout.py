"""A mark that keeps raw state from being restored into a buffer that would misread it."""

import zlib
from typing import Any

import jax

from jaxreplay.records import PyTree

# Raise this whenever an array of a buffer or ring changes its meaning.
_VERSION = 1


def layout_key(spec: PyTree, num_envs: int, length: int, *options: Any) -> str:
    """Flax and Orbax compare a state's keys, but not its static fields. So these go in a key."""
    leaves = [(leaf.shape, str(leaf.dtype)) for leaf in jax.tree.leaves(spec)]
    digest = zlib.crc32(repr((leaves, options)).encode())
    return f"v{_VERSION}_envs{num_envs}_room{length}_{digest:08x}"
