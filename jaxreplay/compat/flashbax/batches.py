"""Between flashbax's batch-major arrays and a ring's time-major ones."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

import jaxreplay as jrp
from jaxreplay.aliases import PyTree
from jaxreplay.checks import arrays, trees
from jaxreplay.compat.flashbax.ring_state import room_of, rows_of


@dataclasses.dataclass(frozen=True)
class Leading:
    """The axes that come first in what a buffer's `add` is given."""

    batches: bool = True
    sequences: bool = True
    into_one_row: bool = False  # an item buffer takes batches of any size, one after another


def copied(batch: PyTree) -> PyTree:
    """JAX may read a NumPy array after the call, when its environment has reused it."""
    return jax.tree.map(lambda leaf: arrays.as_array("batch", leaf), batch)


def as_steps(ring: jrp.Ring, batch: PyTree, leading: Leading) -> tuple[PyTree, int]:
    """Checks `add`'s batch. Returns it as `[time, rows, ...]`, and that length of time."""
    one = jax.eval_shape(lambda ring: jrp.peek(ring, 1).data, ring)
    schema = trees.Schema(
        "batch", jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), one)
    )
    leaves = [(name, spec, arrays.as_array(name, x)) for name, spec, x in schema.pair(batch)]
    given = iter(leaves[0][2].shape)
    rows, time = (next(given, 1) if has else None for has in (leading.batches, leading.sequences))
    if leading.batches and not leading.into_one_row:
        rows = rows_of(ring)
    axes = arrays.Axes.of({"batch": rows, "time": time})._replace(hints=False)
    for name, spec, array in leaves:
        arrays.check_shape(name, array, axes, spec.shape)
        # A ring would refuse an integer that does not fit, in that row alone.
        if array.dtype != spec.dtype and not jnp.issubdtype(spec.dtype, jnp.floating):
            raise TypeError(f"{name} has dtype {array.dtype}, but init was given {spec.dtype}.")

    count = math.prod(axes.shape) // rows_of(ring)
    if count > room_of(ring):
        raise ValueError(
            f"batch has {count} steps for each row, and the buffer room for {room_of(ring)}. Add "
            f"them in parts."
        )
    steps = [x.reshape(rows_of(ring), count, *spec.shape) for _, spec, x in leaves]
    return swapped(schema.unflatten(steps)), count


def swapped(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), tree)


def windows_ending_at(ring: jrp.Ring, last: jrp.Index, length: int) -> PyTree:
    """Leaves are `[batch, length, ...]`."""
    return swapped(jrp.sequences(ring, last, 1, burn_in=length - 1).data)


def step_of(windows: PyTree, step: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[:, step], windows)
