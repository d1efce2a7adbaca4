"""The trajectory buffer, which samples sequences of consecutive steps uniformly."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp

from jaxreplay.aliases import Key, Scalar
from jaxreplay.compat.flashbax import _sizes, _uniform
from jaxreplay.compat.flashbax._experience import Leading, read_windows
from jaxreplay.compat.flashbax._record import Record, register
from jaxreplay.compat.flashbax._state import (
    Experience as Experience,
    TrajectoryBufferState as TrajectoryBufferState,
    checked,
    empty_fields,
)

BufferState = TypeVar("BufferState")
BufferSample = TypeVar("BufferSample")


@register
@dataclasses.dataclass(frozen=True)
class TrajectoryBufferSample(Record, Generic[Experience]):
    experience: Experience


@register
@dataclasses.dataclass(frozen=True)
class TrajectoryBuffer(Record, Generic[Experience, BufferState, BufferSample]):
    """A flashbax buffer: the pure functions that create, fill and sample a buffer state.

    This object stores no data. The data is in the state, which `init` and `add` return.
    """

    init: Callable[[Experience], BufferState]
    add: Callable[[BufferState, Experience], BufferState]
    sample: Callable[[BufferState, Key], BufferSample]
    can_sample: Callable[[BufferState], jax.Array]


def make_trajectory_buffer(
    add_batch_size: int,
    sample_batch_size: int,
    sample_sequence_length: int,
    period: int,
    min_length_time_axis: int,
    max_size: int | None = None,
    max_length_time_axis: int | None = None,
) -> TrajectoryBuffer[Any, Any, Any]:
    """Returns a buffer that samples sequences of consecutive steps uniformly.

    Args:
        add_batch_size: The number of environments. Their steps are stored separately, and `add`
            takes arrays of shape `[add_batch_size, time, ...]`.
        sample_batch_size: The number of sequences in a sample. The sampled arrays have the shape
            `[sample_batch_size, sample_sequence_length, ...]`.
        sample_sequence_length: The number of consecutive steps in a sequence.
        period: The number of steps between the positions where sequences can start. The first such
            position is each environment's oldest stored step.
        min_length_time_axis: `can_sample` is true once each environment has this many steps, and
            enough for one whole sequence.
        max_size: The capacity in steps, for all environments together. Pass this or
            `max_length_time_axis`.
        max_length_time_axis: The capacity in steps, for each environment.

    Returns:
        An object whose attributes are the pure functions `init`, `add`, `sample` and `can_sample`.

    Example:
        >>> from jaxreplay.compat import flashbax as fbx
        >>> buffer = fbx.make_trajectory_buffer(1, 2, 3, 1, 3, max_length_time_axis=8)
        >>> state = buffer.add(buffer.init(0), jnp.array([[5, 6, 7]]))
        >>> buffer.sample(state, jax.random.key(0)).experience.tolist()
        [[5, 6, 7], [5, 6, 7]]
    """
    windows = sample_batch_size, sample_sequence_length, period, min_length_time_axis
    size = _sizes.of_trajectories(add_batch_size, *windows, max_size, max_length_time_axis)
    return uniform_buffer(size, add, sample)


def uniform_buffer(
    size: _sizes.Sizes, add: Callable[..., Any], sample: Callable[..., Any]
) -> TrajectoryBuffer[Any, Any, Any]:
    return TrajectoryBuffer(
        partial(init, add_batch_size=size.rows, max_length_time_axis=size.row_length),
        partial(add),
        partial(
            sample, batch_size=size.batch_size, sequence_length=size.length, period=size.period
        ),
        partial(can_sample, min_length_time_axis=size.minimum),
    )


def init(
    experience: Experience, add_batch_size: int, max_length_time_axis: int
) -> TrajectoryBufferState[Experience]:
    """Returns an empty buffer state that can store steps shaped like `experience`.

    `experience` is an example of one step, with no batch or time axis.

    Example:
        >>> from jaxreplay.compat.flashbax import trajectory_buffer
        >>> trajectory_buffer.init(jnp.zeros(3), 2, 8).experience.shape
        (2, 8, 3)
    """
    fields = empty_fields(experience, add_batch_size, max_length_time_axis, "current_index")
    return TrajectoryBufferState(**fields)


def add(state: BufferState, batch: Any) -> BufferState:
    """Adds steps of shape `[add_batch_size, time, ...]`, and returns the new state.

    If the buffer is full, the new steps overwrite the oldest steps.

    Example:
        >>> from jaxreplay.compat.flashbax import trajectory_buffer
        >>> state = trajectory_buffer.init(0, 1, 4)
        >>> trajectory_buffer.add(state, jnp.array([[5, 6]])).experience.tolist()
        [[5, 6, 0, 0]]
    """
    return _uniform.add(state, batch, Leading())


def sample(
    state: TrajectoryBufferState[Experience],
    rng_key: Key,
    batch_size: int,
    sequence_length: int,
    period: int,
) -> TrajectoryBufferSample[Experience]:
    """Samples sequences of consecutive steps uniformly.

    The sampled arrays have the shape `[batch_size, sequence_length, ...]`. They are zeros if no
    complete sequence is stored yet. A sequence can start at an environment's oldest step, and at
    every `period`-th step after that.

    Example:
        >>> from jaxreplay.compat.flashbax import trajectory_buffer
        >>> state = trajectory_buffer.add(trajectory_buffer.init(0, 1, 4), jnp.array([[5, 6, 7]]))
        >>> trajectory_buffer.sample(state, jax.random.key(0), 2, 2, period=2).experience.tolist()
        [[5, 6], [5, 6]]
    """
    windows = _uniform.sample(state, rng_key, batch_size, sequence_length, period, read_windows)
    return TrajectoryBufferSample(windows)


def can_sample(state: TrajectoryBufferState[Any], min_length_time_axis: Scalar) -> jax.Array:
    """Returns whether the buffer is full, or has `min_length_time_axis` steps per environment.

    If the state was made under `vmap` or `pmap`, the result has one flag for each mapped copy.

    Example:
        >>> from jaxreplay.compat.flashbax import trajectory_buffer
        >>> bool(trajectory_buffer.can_sample(trajectory_buffer.init(0, 1, 4), 1))
        False
    """
    state = checked(state, TrajectoryBufferState, stacks=True)
    has_enough = jnp.asarray(state.current_index) >= _sizes.steps_for(min_length_time_axis)
    return has_enough | state.is_full


def validate_size(
    max_length_time_axis: int | None, max_size: int | None, add_batch_size: int
) -> None:
    """Raises `ValueError` if both `max_length_time_axis` and `max_size` are given.

    If only `max_size` is given, a warning says how many steps that allows for each environment.
    """
    if max_size is None:
        return
    if max_length_time_axis is not None:
        raise ValueError("Pass one of max_size and max_length_time_axis, and not both.")
    warnings.warn(f"max_size gives each row {max_size // add_batch_size} steps.", stacklevel=2)


def validate_trajectory_buffer_args(
    max_length_time_axis: int | None,
    min_length_time_axis: int,
    add_batch_size: int,
    sample_sequence_length: int,
    period: int,
    max_size: int | None,
) -> None:
    """Checks the arguments of `make_trajectory_buffer`, and warns about likely mistakes.

    Raises `ValueError` if `sample_sequence_length` or `min_length_time_axis` is more than the
    buffer can store for one environment.
    """
    validate_size(max_length_time_axis, max_size, add_batch_size)
    if min_length_time_axis < sample_sequence_length:
        warnings.warn("min_length_time_axis is raised to sample_sequence_length.", stacklevel=2)
    if period > sample_sequence_length:
        warnings.warn(
            "period exceeds sample_sequence_length, so some steps are never sampled.", stacklevel=2
        )
    max_length = max_length_time_axis if max_size is None else max_size // add_batch_size
    if max_length is not None:
        _sizes.check_fits(max_length, "sample_sequence_length", sample_sequence_length)
        _sizes.check_fits(max_length, "min_length_time_axis", min_length_time_axis)
