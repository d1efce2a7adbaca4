"""The prioritised item buffer, which stores independent items and samples them by priority."""

from __future__ import annotations

from functools import partial
from typing import Any

from jaxreplay.aliases import Key
from jaxreplay.compat.flashbax import _prioritised, _sizes
from jaxreplay.compat.flashbax._experience import Leading
from jaxreplay.compat.flashbax.buffers.item_buffer import (
    read_items,
    validate_item_buffer_args as validate_item_buffer_args,
)
from jaxreplay.compat.flashbax.buffers.prioritised_trajectory_buffer import (
    PrioritisedTrajectoryBuffer as PrioritisedTrajectoryBuffer,
    PrioritisedTrajectoryBufferSample as PrioritisedTrajectoryBufferSample,
    PrioritisedTrajectoryBufferState as PrioritisedTrajectoryBufferState,
    make_prioritised_trajectory_buffer as make_prioritised_trajectory_buffer,
    prioritised_buffer,
    validate_device as validate_device,
    validate_priority_exponent as validate_priority_exponent,
)
from jaxreplay.compat.flashbax.buffers.trajectory_buffer import Experience as Experience
from jaxreplay.compat.flashbax.utils import add_dim_to_args as add_dim_to_args


def make_prioritised_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
    """Returns a buffer that stores independent items, and samples them by priority.

    An item's probability is proportional to `priority ** priority_exponent`.

    Args:
        max_length: The number of items that the buffer stores.
        min_length: `can_sample` is true once the buffer stores this many items, and at least one.
        sample_batch_size: The number of items in a sample. The sampled arrays have the shape
            `[sample_batch_size, ...]`.
        add_sequences: Whether `add` takes several items at once, along a time axis. That axis comes
            after the batch axis, if there is one.
        add_batches: Whether `add` takes several items at once, along a first batch axis.
        priority_exponent: The power, from 0 to 1, to which priorities are raised.
        device: This has no effect. In flashbax it chooses how the sum tree is updated.

    Returns:
        An object whose attributes are the pure functions `init`, `add`, `sample`, `can_sample` and
        `set_priorities`. A sample also has `indices` and `probabilities`, of shape
        `[sample_batch_size]`.

    Example:
        >>> from jaxreplay.compat import flashbax as fbx
        >>> buffer = fbx.make_prioritised_item_buffer(8, 1, 2, add_batches=True)
        >>> state = buffer.add(buffer.init(0), jnp.array([5, 6]))
        >>> state = buffer.set_priorities(state, [0], [0.0])
        >>> buffer.sample(state, jax.random.key(0)).experience.tolist()
        [6, 6]
    """
    size = _sizes.of_items(max_length, min_length, sample_batch_size)
    leading = Leading(bool(add_batches), bool(add_sequences), into_one_row=True)
    add = partial(_prioritised.add, leading=leading)
    return prioritised_buffer(size, add, _sample, priority_exponent, device)


create_prioritised_item_buffer = make_prioritised_item_buffer


def _sample(
    state: Any, rng_key: Key, batch_size: int, sequence_length: int, period: int
) -> PrioritisedTrajectoryBufferSample[Any]:
    drawn = _prioritised.sample(state, rng_key, batch_size, sequence_length, period, read_items)
    return PrioritisedTrajectoryBufferSample(*drawn)
