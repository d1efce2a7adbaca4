"""The trajectory queue, from which each step is read once, oldest first."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeAlias

import jax
import jax.numpy as jnp

from jaxreplay.aliases import PyTree
from jaxreplay.checks.scalars import whole_number
from jaxreplay.compat.flashbax import _sizes
from jaxreplay.compat.flashbax._counts import count_removed
from jaxreplay.compat.flashbax._experience import (
    Fields,
    Leading,
    StoredSteps,
    as_steps,
    copied,
    read_all_rows,
    shape_of,
    write_steps,
)
from jaxreplay.compat.flashbax._record import Record, register
from jaxreplay.compat.flashbax._state import (
    Experience as Experience,
    TrajectoryQueueState as TrajectoryQueueState,
    checked,
    empty_fields,
    fields_of,
)
from jaxreplay.compat.flashbax.buffers.trajectory_buffer import validate_size
from jaxreplay.xla.jitting import jit

_State: TypeAlias = TrajectoryQueueState[Any]


@register
@dataclasses.dataclass(frozen=True)
class TrajectoryQueueSample(Record, Generic[Experience]):
    experience: Experience


@register
@dataclasses.dataclass(frozen=True)
class TrajectoryQueue(Record, Generic[Experience]):
    """A first-in, first-out queue: the pure functions that create, fill and read a queue's state.

    This object stores no data. The data is in the state, which the functions take and return.
    """

    init: Callable[[Experience], TrajectoryQueueState[Experience]]
    add: Callable[[TrajectoryQueueState[Experience], Experience], TrajectoryQueueState[Experience]]
    sample: Callable[
        [TrajectoryQueueState[Experience]],
        tuple[TrajectoryQueueState[Experience], TrajectoryQueueSample[Experience]],
    ]
    can_sample: Callable[[TrajectoryQueueState[Experience]], jax.Array]
    can_add: Callable[[TrajectoryQueueState[Experience]], jax.Array]


def make_trajectory_queue(
    max_length_time_axis: int,
    add_batch_size: int,
    add_sequence_length: int,
    sample_sequence_length: int,
    max_size: int | None = None,
) -> TrajectoryQueue[Any]:
    """Returns a first-in, first-out queue of steps.

    The queue's `sample(state)` removes the oldest steps, and returns the new state and those steps.
    If the queue has too few steps, the sample is padded with zeros. An `add` that does not fit
    changes nothing.

    Args:
        max_length_time_axis: The number of steps that the queue stores for each environment.
        add_batch_size: The number of environments. `add` takes arrays of shape `[add_batch_size,
            time, ...]`.
        add_sequence_length: `can_add` says whether this many more steps fit.
        sample_sequence_length: The number of steps in a sample. The sampled arrays have the shape
            `[add_batch_size, sample_sequence_length, ...]`.
        max_size: If given, the number of steps for all environments together. It then overrides
            `max_length_time_axis`.

    Returns:
        An object whose attributes are the pure functions `init`, `add`, `sample`, `can_sample` and
        `can_add`.

    Example:
        >>> from jaxreplay.compat import flashbax as fbx
        >>> queue = fbx.make_trajectory_queue(4, 1, add_sequence_length=3, sample_sequence_length=2)
        >>> state, taken = queue.sample(queue.add(queue.init(0), jnp.array([[5, 6, 7]])))
        >>> taken.experience.tolist(), bool(queue.can_sample(state)), bool(queue.can_add(state))
        ([[5, 6]], False, True)
    """
    rows, row_length = _sizes.rows_and_length(add_batch_size, max_size, max_length_time_axis)
    length = _sizes.within(row_length, "sample_sequence_length", sample_sequence_length)
    added = whole_number("add_sequence_length", add_sequence_length)
    return TrajectoryQueue(
        partial(init, add_batch_size=rows, max_length_time_axis=row_length),
        partial(add),
        partial(sample, sequence_length=length),
        partial(can_sample, sample_sequence_length=length, max_length_time_axis=row_length),
        partial(can_add, add_sequence_length=added, max_length_time_axis=row_length),
    )


def init(
    experience: Experience, add_batch_size: int, max_length_time_axis: int
) -> TrajectoryQueueState[Experience]:
    """Returns an empty queue state that can store steps shaped like `experience`.

    `experience` is an example of one step, with no batch or time axis.

    Example:
        >>> from jaxreplay.compat.flashbax import trajectory_queue
        >>> trajectory_queue.init(jnp.zeros(3), 2, 8).experience.shape
        (2, 8, 3)
    """
    indices = "write_index", "read_index"
    return TrajectoryQueueState(
        **empty_fields(experience, add_batch_size, max_length_time_axis, *indices)
    )


def add(state: _State, batch: PyTree) -> _State:
    """Adds steps of shape `[add_batch_size, time, ...]` to the queue, and returns the new state.

    If there is not enough free space for all of the steps, none of them are added.

    Example:
        >>> from jaxreplay.compat.flashbax import trajectory_queue
        >>> state = trajectory_queue.init(0, 1, 4)
        >>> int(trajectory_queue.add(state, jnp.array([[5, 6]])).write_index)
        2
    """
    state = checked(state, TrajectoryQueueState)
    return state.replace(**_add(fields_of(state), copied(batch)))


def sample(state: _State, sequence_length: int) -> tuple[_State, TrajectoryQueueSample[Any]]:
    """Removes each environment's oldest steps from the queue, and returns `(new state, sample)`.

    The sampled arrays have the shape `[add_batch_size, sequence_length, ...]`. If the queue has
    fewer steps than that, the sample is padded with zeros at the end.

    Example:
        >>> from jaxreplay.compat.flashbax import trajectory_queue
        >>> state = trajectory_queue.add(trajectory_queue.init(0, 1, 4), jnp.array([[5, 6]]))
        >>> state, taken = trajectory_queue.sample(state, 3)
        >>> taken.experience.tolist()
        [[5, 6, 0]]
    """
    state = checked(state, TrajectoryQueueState)
    length = _sizes.within(shape_of(state.experience)[1], "sequence_length", sequence_length)
    changes, taken = _sample(fields_of(state), length)
    return state.replace(**changes), TrajectoryQueueSample(taken)


def can_sample(state: _State, sample_sequence_length: int, max_length_time_axis: int) -> jax.Array:
    """Returns whether each environment has at least `sample_sequence_length` unread steps.

    If the state was made under `vmap` or `pmap`, the result has one flag for each mapped copy.

    Example:
        >>> from jaxreplay.compat.flashbax import trajectory_queue
        >>> bool(trajectory_queue.can_sample(trajectory_queue.init(0, 1, 4), 1, 4))
        False
    """
    return _size(state, max_length_time_axis) >= sample_sequence_length


def can_add(state: _State, add_sequence_length: int, max_length_time_axis: int) -> jax.Array:
    """Returns whether the queue has space for `add_sequence_length` more steps per environment.

    If the state was made under `vmap` or `pmap`, the result has one flag for each mapped copy.

    Example:
        >>> from jaxreplay.compat.flashbax import trajectory_queue
        >>> bool(trajectory_queue.can_add(trajectory_queue.init(0, 1, 4), 4, 4))
        True
    """
    return _size(state, max_length_time_axis) <= max_length_time_axis - add_sequence_length


def validate_trajectory_queue_args(
    max_length_time_axis: int,
    add_batch_size: int,
    sample_sequence_length: int,
    max_size: int | None,
) -> None:
    """Raises `ValueError` if `sample_sequence_length` exceeds the capacity per environment.

    If `max_size` is given, a warning says how many steps that allows for each environment.
    """
    validate_size(None, max_size, add_batch_size)
    max_length = max_length_time_axis if max_size is None else max_size // add_batch_size
    _sizes.check_fits(max_length, "sample_sequence_length", sample_sequence_length)


def _size(state: _State, max_length: int) -> jax.Array:
    state = checked(state, TrajectoryQueueState, stacks=True)
    return jnp.where(state.is_full, max_length, (state.write_index - state.read_index) % max_length)


@jit()
def _add(state: Fields, batch: PyTree) -> Fields:
    extent = StoredSteps.of(state)
    new, count = as_steps(state["experience"], batch, Leading())
    # Add either all of the new steps or none of them. Adding only the steps that fit would make
    # later samples start in the middle of an added sequence.
    fits = extent.overwritten_by(count) == 0
    changes = extent.added(jnp.where(fits, jnp.int32(count), 0)).as_fields(state)
    return changes | {"experience": write_steps(state["experience"], new, extent.head, fits)}


@jit("length")
def _sample(state: Fields, length: int) -> tuple[Fields, PyTree]:
    extent = StoredSteps.of(state)
    count = jnp.minimum(extent.size, length)
    changes = extent.removed(count).as_fields(state)
    changes |= count_removed(state, count, extent.max_length, overwritten=False)
    return changes, read_all_rows(state["experience"], extent.oldest, length, count)
