"""The item buffer, which stores independent items and samples them uniformly."""

from __future__ import annotations

from functools import partial
from typing import Any

from jaxreplay.aliases import Key, PyTree
from jaxreplay.compat.flashbax import _sizes, _uniform
from jaxreplay.compat.flashbax._experience import Drawn, Leading, read_step
from jaxreplay.compat.flashbax.buffers.flat_buffer import (
    validate_sample_batch_size as validate_sample_batch_size,
)
from jaxreplay.compat.flashbax.buffers.trajectory_buffer import (
    Experience as Experience,
    TrajectoryBuffer as TrajectoryBuffer,
    TrajectoryBufferSample as TrajectoryBufferSample,
    TrajectoryBufferState as TrajectoryBufferState,
    make_trajectory_buffer as make_trajectory_buffer,
    uniform_buffer,
)
from jaxreplay.compat.flashbax.utils import add_dim_to_args as add_dim_to_args


def make_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
) -> TrajectoryBuffer[Any, Any, Any]:
    """Returns a buffer that stores independent items, and samples them uniformly.

    Args:
        max_length: The number of items that the buffer stores.
        min_length: `can_sample` is true once the buffer stores this many items, and at least one.
        sample_batch_size: The number of items in a sample. The sampled arrays have the shape
            `[sample_batch_size, ...]`.
        add_sequences: Whether `add` takes several items at once, along a time axis. That axis comes
            after the batch axis, if there is one.
        add_batches: Whether `add` takes several items at once, along a first batch axis.

    Returns:
        An object whose attributes are the pure functions `init`, `add`, `sample` and `can_sample`.

    Example:
        >>> from jaxreplay.compat import flashbax as fbx
        >>> buffer = fbx.make_item_buffer(8, 2, 3, add_batches=True)
        >>> state = buffer.add(buffer.init({"x": 0}), {"x": jnp.array([7, 7])})
        >>> buffer.sample(state, jax.random.key(0)).experience["x"].tolist()
        [7, 7, 7]
    """
    size = _sizes.of_items(max_length, min_length, sample_batch_size)
    leading = Leading(bool(add_batches), bool(add_sequences), into_one_row=True)
    return uniform_buffer(size, partial(_uniform.add, leading=leading), _sample)


create_item_buffer = make_item_buffer


def read_items(experience: PyTree, drawn: Drawn, length: int) -> PyTree:
    return read_step(experience, drawn, 0)


def _sample(
    state: Any, rng_key: Key, batch_size: int, sequence_length: int, period: int
) -> TrajectoryBufferSample[Any]:
    return TrajectoryBufferSample(
        _uniform.sample(state, rng_key, batch_size, sequence_length, period, read_items)
    )


def validate_min_length(min_length: int, max_length: int) -> None:
    """Raises `ValueError` if the buffer could never store `min_length` items."""
    _sizes.check_fits(max_length, "min_length", min_length)


def validate_item_buffer_args(max_length: int, min_length: int, sample_batch_size: int) -> None:
    """Raises `ValueError` if `min_length` or a sample would be larger than the buffer."""
    validate_sample_batch_size(sample_batch_size, max_length)
    validate_min_length(min_length, max_length)
