"""Unrelated items, drawn by priority."""

from __future__ import annotations

from typing import Any

from jaxreplay.compat.flashbax import sizes
from jaxreplay.compat.flashbax.batches import Leading
from jaxreplay.compat.flashbax.buffers.item_buffer import as_items
from jaxreplay.compat.flashbax.buffers.prioritised_trajectory_buffer import (
    PrioritisedTrajectoryBuffer,
    prioritised_buffer,
)
from jaxreplay.compat.flashbax.buffers.prioritised_trajectory_buffer import (
    PrioritisedTrajectoryBufferSample as PrioritisedTrajectoryBufferSample,
)
from jaxreplay.compat.flashbax.buffers.prioritised_trajectory_buffer import (
    PrioritisedTrajectoryBufferState as PrioritisedTrajectoryBufferState,
)
from jaxreplay.compat.flashbax.buffers.trajectory_buffer import Experience as Experience
from jaxreplay.compat.flashbax.buffers.trajectory_buffer import with_samples


def make_prioritised_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
    """Like `make_item_buffer`, with the priorities of `make_prioritised_trajectory_buffer`.

    Example:
        >>> from jaxreplay.compat import flashbax as fbx
        >>> buffer = fbx.make_prioritised_item_buffer(8, 1, 2, add_batches=True)
        >>> state = buffer.add(buffer.init(0), jnp.array([5, 6]))
        >>> state = buffer.set_priorities(state, [0], [0.0])
        >>> buffer.sample(state, jax.random.key(0)).experience.tolist()
        [6, 6]
    """
    checked = sizes.of_items(max_length, min_length, sample_batch_size)
    leading = Leading(bool(add_batches), bool(add_sequences), into_one_row=True)
    return with_samples(prioritised_buffer(checked, leading, priority_exponent), as_items)
