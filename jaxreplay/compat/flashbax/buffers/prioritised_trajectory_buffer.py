"""The prioritised trajectory buffer, which samples sequences of consecutive steps by priority."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxreplay.aliases import ArrayLike, Key, Scalar
from jaxreplay.checks import scalars
from jaxreplay.compat.flashbax import _prioritised, _sizes
from jaxreplay.compat.flashbax._experience import Leading, read_windows
from jaxreplay.compat.flashbax._heap import WindowShape, with_windows
from jaxreplay.compat.flashbax._record import register
from jaxreplay.compat.flashbax._state import (
    PrioritisedTrajectoryBufferState as PrioritisedTrajectoryBufferState,
)
from jaxreplay.compat.flashbax.buffers import sum_tree, trajectory_buffer
from jaxreplay.compat.flashbax.buffers.sum_tree import (
    SumTreeState as SumTreeState,
    get_tree_depth as get_tree_depth,
)
from jaxreplay.compat.flashbax.buffers.trajectory_buffer import (
    BufferSample as BufferSample,
    BufferState as BufferState,
    Experience as Experience,
    TrajectoryBuffer as TrajectoryBuffer,
    TrajectoryBufferSample as TrajectoryBufferSample,
    TrajectoryBufferState as TrajectoryBufferState,
    can_sample as can_sample,
    validate_trajectory_buffer_args as validate_trajectory_buffer_args,
)

Indices: TypeAlias = jax.Array
Priorities: TypeAlias = jax.Array
Probabilities: TypeAlias = jax.Array

# Some flashbax programs look up the sum tree's update function here, by the name of their device.
SET_BATCH_FN = dict.fromkeys(("cpu", "gpu", "tpu"), sum_tree.set_batch_bincount)


@register
@dataclasses.dataclass(frozen=True)
class PrioritisedTrajectoryBufferSample(TrajectoryBufferSample[Experience]):
    indices: Indices
    probabilities: Probabilities


@register
@dataclasses.dataclass(frozen=True)
class PrioritisedTrajectoryBuffer(TrajectoryBuffer[Experience, BufferState, BufferSample]):
    set_priorities: Callable[[BufferState, Indices, Priorities], BufferState]


def make_prioritised_trajectory_buffer(
    add_batch_size: int,
    sample_batch_size: int,
    sample_sequence_length: int,
    period: int,
    min_length_time_axis: int,
    max_size: int | None = None,
    max_length_time_axis: int | None = None,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
    """Returns a buffer that samples sequences of consecutive steps by priority.

    A sequence's probability is proportional to `priority ** priority_exponent`.

    Args:
        add_batch_size: The number of environments. Their steps are stored separately, and `add`
            takes arrays of shape `[add_batch_size, time, ...]`.
        sample_batch_size: The number of sequences in a sample. The sampled arrays have the shape
            `[sample_batch_size, sample_sequence_length, ...]`.
        sample_sequence_length: The number of consecutive steps in a sequence.
        period: The number of steps between the positions where sequences can start. Each
            environment's capacity is rounded down to a multiple of `period`.
        min_length_time_axis: `can_sample` is true once each environment has this many steps, and
            enough for one whole sequence.
        max_size: The capacity in steps, for all environments together. Pass this or
            `max_length_time_axis`.
        max_length_time_axis: The capacity in steps, for each environment.
        priority_exponent: The power, from 0 to 1, to which priorities are raised.
        device: This has no effect. In flashbax it chooses how the sum tree is updated.

    Returns:
        An object whose attributes are the pure functions `init`, `add`, `sample`, `can_sample` and
        `set_priorities`. A sample also has `indices` and `probabilities`, of shape
        `[sample_batch_size]`.

    Example:
        >>> from jaxreplay.compat import flashbax as fbx
        >>> buffer = fbx.make_prioritised_trajectory_buffer(1, 2, 2, 2, 2, max_length_time_axis=8)
        >>> state = buffer.add(buffer.init(0), jnp.array([[5, 6, 7, 8]]))
        >>> both = buffer.sample(state, jax.random.key(0))
        >>> state = buffer.set_priorities(state, both.indices, both.experience[:, 0] - 5)
        >>> buffer.sample(state, jax.random.key(1)).experience.tolist()
        [[7, 8], [7, 8]]
    """
    windows = sample_batch_size, sample_sequence_length, period, min_length_time_axis
    size = _sizes.of_trajectories(add_batch_size, *windows, max_size, max_length_time_axis)
    row_length = get_max_divisible_length(size.row_length, size.period)
    if row_length < size.length:
        raise ValueError(
            f"Rounded down to a multiple of period, each row holds {row_length} steps, too few "
            f"for a sample_sequence_length of {size.length}. Make the buffer larger."
        )
    return prioritised_buffer(
        size._replace(row_length=row_length),
        prioritised_add,
        prioritised_sample,
        priority_exponent,
        device,
    )


def prioritised_buffer(
    size: _sizes.Sizes,
    add: Callable[..., Any],
    sample: Callable[..., Any],
    priority_exponent: float,
    device: str,
) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
    exponent = scalars.scalar("priority_exponent", priority_exponent, maximum=1)
    windows: dict[str, Any] = {"sample_sequence_length": size.length, "period": size.period}
    return PrioritisedTrajectoryBuffer(
        partial(
            prioritised_init,
            add_batch_size=size.rows,
            max_length_time_axis=size.row_length,
            **windows,
        ),
        partial(add, **windows, device=device),
        partial(
            sample, batch_size=size.batch_size, sequence_length=size.length, period=size.period
        ),
        partial(can_sample, min_length_time_axis=size.minimum),
        partial(set_priorities, priority_exponent=exponent, device=device, **windows),
    )


def prioritised_init(
    experience: Experience,
    add_batch_size: int,
    max_length_time_axis: int,
    period: int,
    *,
    sample_sequence_length: int | None = None,
) -> PrioritisedTrajectoryBufferState[Experience]:
    """Returns an empty prioritised state that can store steps shaped like `experience`.

    `experience` is an example of one step, with no batch or time axis. The state records a
    `sample_sequence_length`, for `state.ring` and as the default of `set_priorities`.

    Example:
        >>> from jaxreplay.compat.flashbax import prioritised_trajectory_buffer as buffer
        >>> buffer.prioritised_init(0, 2, 8, period=4).sum_tree_state.capacity
        4
    """
    plain = trajectory_buffer.init(experience, add_batch_size, max_length_time_axis)
    period = _sizes.within(max_length_time_axis, "period", period)
    tree = sum_tree.init(get_sum_tree_capacity(max_length_time_axis, period, add_batch_size))
    if sample_sequence_length is not None:
        tree = with_windows(tree, WindowShape(sample_sequence_length, period))
    return PrioritisedTrajectoryBufferState(
        **plain, sum_tree_state=tree, running_index=jnp.int32(0)
    )


def prioritised_add(
    state: BufferState, batch: Any, sample_sequence_length: int, period: int, device: str = "cpu"
) -> BufferState:
    """Adds steps of shape `[add_batch_size, time, ...]`, and returns the new state.

    Each sequence that the new steps complete gets the largest priority that the sum tree has ever
    stored. A sequence that the new steps partly overwrite gets the priority 0, so that it is not
    sampled.

    Example:
        >>> from jaxreplay.compat.flashbax import prioritised_trajectory_buffer as buffer
        >>> state = buffer.prioritised_init(0, 1, 4, period=1)
        >>> state = buffer.prioritised_add(state, jnp.array([[5, 6, 7]]), 2, period=1)
        >>> state.sum_tree_state.nodes[-4:].tolist()
        [1.0, 1.0, 0.0, 0.0]
    """
    return _prioritised.add(state, batch, sample_sequence_length, period, leading=Leading())


def prioritised_sample(
    state: PrioritisedTrajectoryBufferState[Experience],
    rng_key: Key,
    batch_size: int,
    sequence_length: int,
    period: int,
) -> PrioritisedTrajectoryBufferSample[Experience]:
    """Samples sequences of consecutive steps, in proportion to their priorities in the sum tree.

    The arrays in the sample's `experience` have the shape `[batch_size, sequence_length, ...]`. If
    no complete sequence is stored yet, they are zeros, with the index -1 and the probability 0.

    Example:
        >>> from jaxreplay.compat.flashbax import prioritised_trajectory_buffer as buffer
        >>> state = buffer.prioritised_init(0, 1, 4, period=1)
        >>> state = buffer.prioritised_add(state, jnp.array([[5, 6]]), 2, period=1)
        >>> buffer.prioritised_sample(state, jax.random.key(0), 1, 2, 1).experience.tolist()
        [[5, 6]]
    """
    drawn = _prioritised.sample(state, rng_key, batch_size, sequence_length, period, read_windows)
    return PrioritisedTrajectoryBufferSample(*drawn)


def set_priorities(
    state: BufferState,
    indices: ArrayLike,
    priorities: ArrayLike,
    priority_exponent: Scalar,
    device: str = "cpu",
    *,
    sample_sequence_length: int | None = None,
    period: int | None = None,
) -> BufferState:
    """Returns the state with new priorities for the sampled sequences at `indices`.

    The sum tree stores `abs(priorities) ** priority_exponent`. NaNs and infinities are ignored, and
    so is a sequence that is only partly stored. If an index appears twice, its last priority is
    used. `sample_sequence_length` and `period` default to those of `prioritised_init`.

    Example:
        >>> from jaxreplay.compat.flashbax import prioritised_trajectory_buffer as buffer
        >>> state = buffer.prioritised_init(0, 1, 2, period=1)
        >>> state = buffer.prioritised_add(state, jnp.array([[5, 6]]), 1, period=1)
        >>> buffer.set_priorities(state, [0], [9.0], 0.5).sum_tree_state.nodes.tolist()
        [4.0, 3.0, 1.0]
    """
    exponent = scalars.scalar("priority_exponent", priority_exponent, maximum=1)
    return _prioritised.set_priorities(
        state, indices, priorities, exponent, sample_sequence_length, period
    )


def get_max_divisible_length(max_length_time_axis: int, period: int) -> int:
    """Returns `max_length_time_axis` rounded down to a multiple of `period`."""
    return get_num_items_in_row(max_length_time_axis, period) * period


def get_num_items_in_row(max_length_time_axis: int, period: int) -> int:
    """Returns how many sequences can start in one environment's storage.

    One sequence can start every `period` steps.
    """
    return int(max_length_time_axis // period)


def get_sum_tree_capacity(max_length_time_axis: int, period: int, add_batch_size: int) -> int:
    """Returns how many priorities the sum tree must store.

    Each of the `add_batch_size` environments needs one for every position where a sequence can
    start, which is every `period` steps.
    """
    return int(add_batch_size) * get_num_items_in_row(max_length_time_axis, period)


def get_invalid_indices(
    state: TrajectoryBufferState[Any],
    sample_sequence_length: int,
    period: int,
    add_batch_size: int,
    max_length_time_axis: int,
) -> jax.Array:
    """Returns the sum tree indices of the sequences that may run past the newest stored step.

    In a full buffer, such a sequence would jump from the newest steps to the oldest, so it must not
    be sampled. The indices are those that come directly after each environment's newest complete
    sequence. The result has the shape `[add_batch_size, sample_sequence_length // period + 1]`.
    """
    per_row = get_num_items_in_row(max_length_time_axis, period)
    newest_start = (state.current_index - sample_sequence_length) % max_length_time_axis
    row, later = jnp.indices((add_batch_size, sample_sequence_length // period + 1))
    return row * per_row + (jnp.minimum(newest_start // period + 1, per_row) + later) % per_row


def validate_priority_exponent(priority_exponent: float) -> None:
    """Raises `ValueError` unless `priority_exponent` is between 0 and 1."""
    scalars.scalar("priority_exponent", priority_exponent, maximum=1)


def validate_device(device: str) -> bool:
    """Returns whether JAX can use `device` ("cpu", "gpu" or "tpu"), and warns if it cannot."""
    is_present = device in ("cpu", jax.default_backend())
    if not is_present:
        warnings.warn(f"JAX has no {device!r} device here.", stacklevel=2)
    return is_present
