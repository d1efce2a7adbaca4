"""Implements `add` and `sample` for all the flashbax buffers that have no priorities."""

from typing import Any

import jax

from jaxreplay.aliases import Key, PyTree
from jaxreplay.checks.scalars import prng_key, whole_number
from jaxreplay.compat.flashbax._counts import count_removed
from jaxreplay.compat.flashbax._experience import (
    Drawn,
    Fields,
    Leading,
    Reader,
    StoredSteps,
    as_steps,
    copied,
    shape_of,
    write_steps,
)
from jaxreplay.compat.flashbax._sizes import within
from jaxreplay.compat.flashbax._state import TrajectoryBufferState, checked, fields_of
from jaxreplay.xla.indexing import divide
from jaxreplay.xla.jitting import jit
from jaxreplay.xla.random import random_below


def add(state: Any, batch: PyTree, leading: Leading) -> Any:
    state = checked(state, TrajectoryBufferState)
    return state.replace(**_add(fields_of(state), copied(batch), leading))


def sample(state: Any, key: Key, batch_size: int, length: int, period: int, read: Reader) -> PyTree:
    state = checked(state, TrajectoryBufferState)
    return _sample(
        fields_of(state),
        prng_key(key, "rng_key"),
        whole_number("batch_size", batch_size),
        within(shape_of(state.experience)[1], "sequence_length", length),
        whole_number("period", period),
        read,
    )


def append(state: Fields, new: PyTree, count: int) -> Fields:
    """Writes checked steps, as `[environments, count, ...]`, and returns the changed fields."""
    extent = StoredSteps.of(state)
    changes = extent.added(count).as_fields(state)
    changes |= count_removed(
        state, extent.overwritten_by(count), extent.max_length, overwritten=True
    )
    return changes | {"experience": write_steps(state["experience"], new, extent.head)}


@jit("leading")
def _add(state: Fields, batch: PyTree, leading: Leading) -> Fields:
    return append(state, *as_steps(state["experience"], batch, leading))


@jit("batch_size", "length", "period", "read")
def _sample(
    state: Fields, key: Key, batch_size: int, length: int, period: int, read: Reader
) -> PyTree:
    extent = StoredSteps.of(state)
    in_each_row = ((extent.size - length) // period + 1).clip(0)
    number = random_below(key, (batch_size,), in_each_row * extent.rows)
    window, row = divide(number, extent.rows)
    valid = jax.lax.broadcast(in_each_row > 0, (batch_size,))
    return read(state["experience"], Drawn(row, extent.position_of(window * period), valid), length)
