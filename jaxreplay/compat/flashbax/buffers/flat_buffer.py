"""The flat buffer, which draws pairs of consecutive steps uniformly."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any, Generic

from typing_extensions import NamedTuple

from jaxreplay.aliases import Key, PyTree
from jaxreplay.compat.flashbax import _sizes, _uniform
from jaxreplay.compat.flashbax._experience import Drawn, Leading, read_step
from jaxreplay.compat.flashbax._record import Record, register
from jaxreplay.compat.flashbax.buffers.trajectory_buffer import (
    Experience as Experience,
    TrajectoryBuffer as TrajectoryBuffer,
    TrajectoryBufferState as TrajectoryBufferState,
    make_trajectory_buffer as make_trajectory_buffer,
    uniform_buffer,
)
from jaxreplay.compat.flashbax.utils import add_dim_to_args as add_dim_to_args


class ExperiencePair(NamedTuple, Generic[Experience]):
    first: Experience
    second: Experience


@register
@dataclasses.dataclass(frozen=True)
class TransitionSample(Record, Generic[Experience]):
    experience: ExperiencePair[Experience]


def make_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
) -> TrajectoryBuffer[Any, Any, Any]:
    """Returns a buffer that samples pairs of consecutive steps uniformly.

    A sample has each pair's earlier step in `experience.first`, and the later one in
    `experience.second`.

    Args:
        max_length: The number of steps that the buffer stores, for all environments together.
        min_length: `can_sample` is true once the buffer stores more steps than this.
        sample_batch_size: The number of pairs in a sample. The sampled arrays have the shape
            `[sample_batch_size, ...]`.
        add_sequences: Whether `add` takes several steps at once, along a time axis. That axis comes
            after the axis of environments, if there is one.
        add_batch_size: The number of environments, which is the first axis of what `add` takes.
            With None there is one environment, and no such axis.

    Returns:
        An object whose attributes are the pure functions `init`, `add`, `sample` and `can_sample`.

    Example:
        >>> from jaxreplay.compat import flashbax as fbx
        >>> buffer = fbx.make_flat_buffer(max_length=8, min_length=1, sample_batch_size=2)
        >>> state = buffer.add(buffer.add(buffer.init(0), 5), 6)
        >>> pair = buffer.sample(state, jax.random.key(0)).experience
        >>> pair.first.tolist(), pair.second.tolist()
        ([5, 5], [6, 6])
    """
    size = _sizes.of_pairs(max_length, min_length, sample_batch_size, add_batch_size)
    leading = Leading(add_batch_size is not None, bool(add_sequences))
    return uniform_buffer(size, partial(_uniform.add, leading=leading), _sample)


create_flat_buffer = make_flat_buffer


def read_pairs(experience: PyTree, drawn: Drawn, length: int) -> ExperiencePair[Any]:
    return ExperiencePair(read_step(experience, drawn, 0), read_step(experience, drawn, 1))


def _sample(
    state: Any, rng_key: Key, batch_size: int, sequence_length: int, period: int
) -> TransitionSample[Any]:
    return TransitionSample(
        _uniform.sample(state, rng_key, batch_size, sequence_length, period, read_pairs)
    )


def validate_sample_batch_size(sample_batch_size: int, max_length: int) -> None:
    """Raises `ValueError` if a sample would be larger than the buffer."""
    _sizes.check_fits(max_length, "sample_batch_size", sample_batch_size)


def validate_min_length(min_length: int, add_batch_size: int, max_length: int) -> None:
    """Raises `ValueError` if `max_length` is too small for `min_length` ever to be reached."""
    _sizes.check_fits(
        max_length, "min_length // add_batch_size + 1", min_length // add_batch_size + 1
    )


def validate_max_length_add_batch_size(max_length: int, add_batch_size: int) -> None:
    """Raises `ValueError` unless the buffer can store at least two steps for each environment."""
    _sizes.check_fits(max_length, "2 * add_batch_size", 2 * add_batch_size)


def validate_flat_buffer_args(
    max_length: int, min_length: int, sample_batch_size: int, add_batch_size: int
) -> None:
    """Raises `ValueError` if `max_length` is too small for the other arguments of a flat buffer."""
    validate_sample_batch_size(sample_batch_size, max_length)
    validate_min_length(min_length, add_batch_size, max_length)
    validate_max_length_add_batch_size(max_length, add_batch_size)
