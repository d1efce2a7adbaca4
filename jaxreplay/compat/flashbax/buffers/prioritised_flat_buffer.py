"""Pairs of consecutive steps, drawn by priority."""

from __future__ import annotations

from typing import Any

from jaxreplay.compat.flashbax import sizes
from jaxreplay.compat.flashbax.batches import Leading
from jaxreplay.compat.flashbax.buffers.flat_buffer import ExperiencePair as ExperiencePair
from jaxreplay.compat.flashbax.buffers.flat_buffer import TransitionSample, as_pairs
from jaxreplay.compat.flashbax.buffers.prioritised_trajectory_buffer import (
    Indices,
    PrioritisedTrajectoryBuffer,
    PrioritisedTrajectoryBufferSample,
    Probabilities,
    prioritised_buffer,
)
from jaxreplay.compat.flashbax.buffers.prioritised_trajectory_buffer import (
    PrioritisedTrajectoryBufferState as PrioritisedTrajectoryBufferState,
)
from jaxreplay.compat.flashbax.buffers.trajectory_buffer import Experience, with_samples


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
    """Like `make_flat_buffer`, with the priorities of `make_prioritised_trajectory_buffer`.

    Example:
        >>> from jaxreplay.compat import flashbax as fbx
        >>> buffer = fbx.make_prioritised_flat_buffer(8, 1, 2, add_sequences=True)
        >>> state = buffer.add(buffer.init(0), jnp.array([5, 6, 7]))
        >>> buffer.sample(state, jax.random.key(0)).probabilities.tolist()
        [0.5, 0.5]
    """
    checked = sizes.of_pairs(max_length, min_length, sample_batch_size, add_batch_size)
    leading = Leading(add_batch_size is not None, bool(add_sequences))
    return with_samples(prioritised_buffer(checked, leading, priority_exponent), _as_transitions)


def _as_transitions(
    sample: PrioritisedTrajectoryBufferSample[Any],
) -> PrioritisedTransitionSample[Any]:
    pairs = as_pairs(sample.experience)
    return PrioritisedTransitionSample(pairs, sample.indices, sample.probabilities)
