"""The mixer, which joins samples from several buffers into one batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxreplay.aliases import Key, Scalar
from jaxreplay.checks import scalars
from jaxreplay.compat.flashbax._record import Record, register
from jaxreplay.compat.flashbax.buffers.flat_buffer import TransitionSample as TransitionSample
from jaxreplay.compat.flashbax.buffers.prioritised_trajectory_buffer import (
    PrioritisedTrajectoryBuffer as PrioritisedTrajectoryBuffer,
    PrioritisedTrajectoryBufferSample as PrioritisedTrajectoryBufferSample,
    PrioritisedTrajectoryBufferState as PrioritisedTrajectoryBufferState,
)
from jaxreplay.compat.flashbax.buffers.trajectory_buffer import (
    TrajectoryBuffer as TrajectoryBuffer,
    TrajectoryBufferSample as TrajectoryBufferSample,
    TrajectoryBufferState as TrajectoryBufferState,
)

# jaxreplay does not use these names. They exist because programs import them from flashbax.
BufferTypes = TypeVar("BufferTypes")
SampleTypes = TypeVar("SampleTypes")
StateTypes = TypeVar("StateTypes")
sample_types = [TrajectoryBufferSample, PrioritisedTrajectoryBufferSample, TransitionSample]
state_types = [TrajectoryBufferState, PrioritisedTrajectoryBufferState]


@register
@dataclasses.dataclass(frozen=True)
class Mixer(Record):
    """`sample` and `can_sample` for several buffers at once.

    Both functions take the buffers' states as a list or tuple.
    """

    sample: Callable[[Sequence[Any], Key], Any]
    can_sample: Callable[[Sequence[Any]], jax.Array]


def make_mixer(
    buffers: Sequence[TrajectoryBuffer[Any, Any, Any]],
    sample_batch_size: int,
    proportions: Sequence[Scalar],
) -> Mixer:
    """Returns a mixer, which samples one batch from several buffers.

    The batch has the first buffer's samples, then the second buffer's, and so on.

    Args:
        buffers: Buffers whose samples have the same structure. Each buffer's own
            `sample_batch_size` must be at least its share of the batch.
        sample_batch_size: The size of the whole batch.
        proportions: One weight for each buffer, which sets its share of the batch. Each share is
            rounded down to a whole number, and the first buffer fills the rest of the batch.

    Returns:
        An object whose attributes are the pure functions `sample(states, key)` and
        `can_sample(states)`.

    Example:
        >>> from jaxreplay.compat import flashbax as fbx
        >>> buffer = fbx.make_item_buffer(8, 1, 4)
        >>> states = [buffer.add(buffer.init(0), item) for item in (10, 20)]
        >>> mixer = fbx.make_mixer([buffer, buffer], 4, proportions=[1, 3])
        >>> mixer.sample(states, jax.random.key(0)).experience.tolist()
        [10, 20, 20, 20]
    """
    buffers = tuple(buffers)
    counts = _counts(scalars.whole_number("sample_batch_size", sample_batch_size), proportions)
    if len(counts) != len(buffers):
        raise ValueError(f"There are {len(buffers)} buffers, but {len(counts)} proportions.")
    return Mixer(
        partial(sample_mixer_fn, prop_batch_sizes=counts, sample_fns=[x.sample for x in buffers]),
        partial(can_sample_mixer_fn, can_sample_fns=[x.can_sample for x in buffers]),
    )


def sample_mixer_fn(
    states: Sequence[Any],
    key: Key,
    prop_batch_sizes: Sequence[int],
    sample_fns: Sequence[Callable[[Any, Key], Any]],
) -> Any:
    """Samples from several buffers, and concatenates the results into one batch.

    Buffer `k` is sampled with `sample_fns[k](states[k], subkey)`, and contributes the first
    `prop_batch_sizes[k]` entries of its sample.
    """
    keys = jax.random.split(scalars.prng_key(key), len(sample_fns))
    samples = [
        sample(state, keys[k]) for k, (sample, state) in enumerate(_paired(sample_fns, states))
    ]
    _check_alike(samples, prop_batch_sizes)

    def join(*leaves: jax.Array) -> jax.Array:
        return jnp.concatenate([x[:n] for x, n in zip(leaves, prop_batch_sizes, strict=True)])

    return jax.tree.map(join, *samples)


def can_sample_mixer_fn(
    states: Sequence[Any], can_sample_fns: Sequence[Callable[[Any], jax.Array]]
) -> jax.Array:
    """Returns whether all of the buffers have enough data to be sampled.

    If the states were made under `vmap` or `pmap`, the result has one flag for each mapped copy.
    """
    return jnp.stack(
        [can_sample(state) for can_sample, state in _paired(can_sample_fns, states)]
    ).all(0)


def _paired(functions: Sequence[Any], states: Sequence[Any]) -> list[tuple[Any, Any]]:
    if not isinstance(states, Sequence) or len(states) != len(functions):
        raise ValueError(f"states must be a list of {len(functions)}, one for each buffer.")
    return [*zip(functions, states, strict=True)]


def _counts(total: int, proportions: Sequence[Scalar]) -> list[int]:
    if any(map(scalars.is_traced, proportions)):
        raise TypeError("proportions must be plain numbers. To trace them, use sample_mixed.")
    shares = [scalars.scalar(f"proportions[{k}]", share) for k, share in enumerate(proportions)]
    if not any(shares):
        raise ValueError("proportions must give at least one buffer a share.")
    # Compute with the original `proportions`, not with Python floats. A float32 0.7 becomes
    # 0.69999999 as a Python float, which would give its buffer 6 samples out of 10 instead of 7.
    later = [int(share / sum(proportions) * total) for share in proportions[1:]]
    return [total - sum(later), *later]


def _check_alike(samples: list[Any], counts: Sequence[int]) -> None:
    def one_row(sample: Any) -> Any:
        return jax.tree.map(lambda leaf: str([*leaf.shape[1:]]), sample)

    for k, (sample, count) in enumerate(zip(samples, counts, strict=True)):
        if (rows := len(jax.tree.leaves(sample)[0])) < count:
            raise ValueError(
                f"buffers[{k}] has a share of {count} rows, but a sample_batch_size of {rows}."
            )
        if one_row(sample) != one_row(samples[0]):
            raise ValueError(
                f"buffers[{k}] gives {one_row(sample)}, but buffers[0] {one_row(samples[0])}."
            )
