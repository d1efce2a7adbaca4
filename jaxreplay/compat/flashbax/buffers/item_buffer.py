"""Unrelated items, drawn uniformly."""

from __future__ import annotations

from typing import Any

from jaxreplay.compat.flashbax import sizes
from jaxreplay.compat.flashbax.batches import Leading, step_of
from jaxreplay.compat.flashbax.buffers.trajectory_buffer import Experience as Experience
from jaxreplay.compat.flashbax.buffers.trajectory_buffer import (
    TrajectoryBuffer,
    TrajectoryBufferSample,
    uniform_buffer,
    with_samples,
)
from jaxreplay.compat.flashbax.buffers.trajectory_buffer import (
    TrajectoryBufferState as TrajectoryBufferState,
)


def make_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
) -> TrajectoryBuffer[Any, Any, Any]:
    """Returns a buffer of unrelated items.

    Args:
        max_length: The most items that it holds.
        min_length: `can_sample` is true once it holds this many, and at least one.
        sample_batch_size: A sample's leaves are `[sample_batch_size, ...]`.
        add_sequences: `add` takes several items, along an axis that follows any of batches.
        add_batches: `add` takes several items, along the first axis.

    Example:
        >>> from jaxreplay.compat import flashbax as fbx
        >>> buffer = fbx.make_item_buffer(8, 2, 3, add_batches=True)
        >>> state = buffer.add(buffer.init({"x": 0}), {"x": jnp.array([7, 7])})
        >>> buffer.sample(state, jax.random.key(0)).experience["x"].tolist()
        [7, 7, 7]
    """
    checked = sizes.of_items(max_length, min_length, sample_batch_size)
    leading = Leading(bool(add_batches), bool(add_sequences), into_one_row=True)
    return with_samples(uniform_buffer(checked, leading), as_items)


def as_items(sample: TrajectoryBufferSample[Any]) -> TrajectoryBufferSample[Any]:
    return sample.replace(experience=step_of(sample.experience, 0))
