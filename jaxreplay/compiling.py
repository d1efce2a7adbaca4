"""Loops and branches that also work inside `shard_map`."""

from typing import Any

import jax

from jaxreplay.records import PyTree


def vary_with(carry: PyTree, inputs: PyTree) -> PyTree:
    """Inside `shard_map`, marks a loop's carry as varying over every mesh axis its inputs do."""
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves((carry, inputs))))
    if not axes:
        return carry
    return jax.tree.map(
        lambda leaf: jax.lax.pcast(leaf, tuple(axes - varying_axes(leaf)), to="varying"), carry
    )


def varying_axes(array: jax.Array) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying
