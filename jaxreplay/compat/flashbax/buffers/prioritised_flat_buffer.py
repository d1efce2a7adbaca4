"""The prioritised flat buffer, which draws pairs of consecutive steps by priority."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any

from jaxreplay.aliases import Key
from jaxreplay.compat.flashbax import _prioritised, _sizes
from jaxreplay.compat.flashbax._experience import Leading
from jaxreplay.compat.flashbax._record import register
from jaxreplay.compat.flashbax.buffers.flat_buffer import (
    ExperiencePair as ExperiencePair,
    TransitionSample as TransitionSample,
    read_pairs,
    validate_flat_buffer_args as validate_flat_buffer_args,
)
from jaxreplay.compat.flashbax.buffers.prioritised_trajectory_buffer import (
    Indices as Indices,
    PrioritisedTrajectoryBuffer as PrioritisedTrajectoryBuffer,
    PrioritisedTrajectoryBufferState as PrioritisedTrajectoryBufferState,
    Probabilities as Probabilities,
    make_prioritised_trajectory_buffer as make_prioritised_trajectory_buffer,
    prioritised_buffer,
    validate_device as validate_device,
    validate_priority_exponent as validate_priority_exponent,
)
from jaxreplay.compat.flashbax.buffers.trajectory_buffer import Experience
from jaxreplay.compat.flashbax.utils import add_dim_to_args as add_dim_to_args


@register
@dataclasses.dataclass(frozen=True)
class PrioritisedTransitionSample(TransitionSample[Experience]):
    indices: Indices
    probabilities: Probabilities


def make_prioritised_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
    """Returns a buffer that samples pairs of consecutive steps by priority.

    A pair's probability is proportional to `priority ** priority_exponent`. A sample has the pair
    in `experience.first` and `experience.second`.

    Args:
        max_length: The number of steps that the buffer stores, for all environments together.
        min_length: `can_sample` is true once the buffer stores more steps than this.
        sample_batch_size: The number of pairs in a sample. The sampled arrays have the shape
            `[sample_batch_size, ...]`.
        add_sequences: Whether `add` takes several steps at once, along a time axis. That axis comes
            after the axis of environments, if there is one.
        add_batch_size: The number of environments, which is the first axis of what `add` takes.
            With None there is one environment, and no such axis.
        priority_exponent: The power, from 0 to 1, to which priorities are raised.
        device: This has no effect. In flashbax it chooses how the sum tree is updated.

    Returns:
        An object whose attributes are the pure functions `init`, `add`, `sample`, `can_sample` and
        `set_priorities`. A sample also has `indices` and `probabilities`, of shape
        `[sample_batch_size]`.

    Example:
        >>> from jaxreplay.compat import flashbax as fbx
        >>> buffer = fbx.make_prioritised_flat_buffer(8, 1, 2, add_sequences=True)
        >>> state = buffer.add(buffer.init(0), jnp.array([5, 6, 7]))
        >>> buffer.sample(state, jax.random.key(0)).probabilities.tolist()
        [0.5, 0.5]
    """
    size = _sizes.of_pairs(max_length, min_length, sample_batch_size, add_batch_size)
    add = partial(
        _prioritised.add, leading=Leading(add_batch_size is not None, bool(add_sequences))
    )
    return prioritised_buffer(size, add, _sample, priority_exponent, device)


def _sample(
    state: Any, rng_key: Key, batch_size: int, sequence_length: int, period: int
) -> PrioritisedTransitionSample[Any]:
    drawn = _prioritised.sample(state, rng_key, batch_size, sequence_length, period, read_pairs)
    return PrioritisedTransitionSample(*drawn)
