"""The function `shift`, which finds earlier or later steps in a transition's episode."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.aliases import AnyArray, ArrayLike
from jaxreplay.checks import arrays, scalars
from jaxreplay.checks.records import as_draw
from jaxreplay.records import Draw, Index
from jaxreplay.storage import Buffer, Cursor, Partition, Ring, Store, check_store, compiled


def shift(
    buffer: Buffer | Ring, index: Draw | Index, steps: ArrayLike, *, clip: bool = False
) -> Index:
    """Returns the index of the transition that comes `steps` steps later in the same episode.

    Negative steps move backwards. If the target step is outside the episode or is not stored, the
    result is an invalid index, which views read as zeros with `valid=False`. Shifting an invalid or
    stale index always gives an invalid index.

    Args:
        buffer: A buffer from `init`, or a ring from `init_ring`. In a ring, all items of one
            environment count as one episode.
        index: The transitions to start from, as a `Draw` or an `Index` of any shape.
        steps: How far to move: one integer, or an integer array with as many axes as `index`. It
            may be traced. Axes of length 1 are broadcast, so `index[None]` with steps of shape
            `[k, 1]` gives a result of shape `[k, batch_size]`. A scalar index takes steps of any
            shape.
        clip: Whether to stop at the episode's first or last stored step, instead of returning an
            invalid index. Clipping takes O(log capacity) time for each row.

    Returns:
        An `Index` whose shape is the shapes of `index` and `steps` broadcast together.

    Example:
        >>> t, zeros = jnp.arange(6), jnp.zeros(6, int)
        >>> buffer = jrp.init(jrp.Transition(0, 0, 0.0, False, False, 0), 6)
        >>> buffer = jrp.extend(buffer, jrp.Transition(t, zeros, zeros, t == 3, zeros, t + 1))
        >>> second, steps = jrp.peek(buffer).index[1], [-2, -1, 2, 3]
        >>> jrp.transitions(buffer, jrp.shift(buffer, second, steps)).valid.tolist()
        [False, True, True, False]
        >>> jrp.transitions(buffer, jrp.shift(buffer, second, steps, clip=True)).obs.tolist()
        [0, 0, 3, 3]
    """
    check_store(buffer, Buffer | Ring)
    index, steps = as_draw(index).index, _check_steps(steps)
    sizes = zip(index.shape, steps.shape, strict=False)
    compatible = len(index.shape) == steps.ndim and all(a == b or 1 in (a, b) for a, b in sizes)
    if index.shape and steps.shape and not compatible:
        raise ValueError(
            f"steps has shape {steps.shape}, expected () or the index's {index.shape}. To shift "
            "each row by several amounts, give index and steps the same number of axes, as in "
            "index[None] and steps[:, None]."
        )
    shape = jnp.broadcast_shapes(index.shape, steps.shape)
    index, steps = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape), (index, steps))
    return _shift(buffer, index, steps, scalars.switch("clip", clip))


def _check_steps(steps: Any) -> AnyArray:
    """Checks that `steps` holds integers, and clips them to the range of int32."""
    array = arrays.as_array("steps", steps)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"steps must be integers, got dtype {array.dtype}. Round them, and convert them with "
            f".astype(int)."
        )
    return scalars.saturated(array)


@compiled(index=Partition.BATCH, steps=Partition.BATCH, returns=Partition.BATCH, static=("clip",))
def _shift(store: Store, index: Index, steps: jax.Array, clip: bool) -> Index:
    at = Cursor.at(store, index)
    if clip:
        return at.moved(jnp.clip(steps, -at.preceding(), at.remaining())).index()
    return at.only(at.reaches(steps)).moved(steps).index()
