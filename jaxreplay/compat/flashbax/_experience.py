"""Writes steps into a state's `experience` arrays, tracks which are stored, and reads them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from typing_extensions import Self

from jaxreplay.aliases import PyTree
from jaxreplay.checks import arrays, overflow, pytrees
from jaxreplay.xla.indexing import put_columns, select, take, wrap_backward, wrap_forward

# A flashbax state as a plain dict, from each field's name to its value.
Fields: TypeAlias = dict[str, Any]


class StoredSteps(NamedTuple):
    """The `size` positions on the time axis that hold steps, from `oldest` up to before `head`.

    `experience` has one row per environment, and all rows store equally many steps. When a row is
    full, writing starts again at position 0. This is a row of length 4 after steps 0 to 5 were
    added:

        step        4   5   2   3
        position    0   1   2   3       current_index is 2, and is_full is true
        rank        2   3   0   1       rank 0 is the oldest stored step

    They wrap around at `max_length`, and are the same in each of the `rows` environments.
    """

    rows: int
    max_length: int
    oldest: jax.Array
    head: jax.Array
    size: jax.Array

    @classmethod
    def of(cls, state: Fields) -> Self:
        is_full = jnp.asarray(state["is_full"], bool)
        rows, max_length = shape_of(state["experience"], is_full.ndim)
        if "read_index" in state:
            oldest, head = (_position(state[x], max_length) for x in ("read_index", "write_index"))
            size = wrap_backward(head, oldest, max_length)
        else:
            # A user who builds a state by hand may set `current_index` to `max_length` and leave
            # `is_full` false. So `size` is clipped rather than wrapped, which would give 0.
            size = jnp.asarray(state["current_index"], jnp.int32).clip(0, max_length)
            head = _position(state["current_index"], max_length)
            oldest = jnp.where(is_full, head, 0)
        return cls(rows, max_length, oldest, head, jnp.where(is_full, max_length, size))

    def position_of(self, rank: jax.Array | int) -> jax.Array:
        return wrap_forward(self.oldest, rank, self.max_length)

    def rank_of(self, position: jax.Array) -> jax.Array:
        return wrap_backward(position, self.oldest, self.max_length)

    def has_window(self, start: jax.Array, length: int) -> jax.Array:
        """Returns whether `length` steps are stored from position `start` on."""
        return self.rank_of(start) <= self.size - length

    def added(self, count: jax.Array | int) -> Self:
        """Returns the positions and size after each environment gets `count` more steps."""
        overwritten = self.overwritten_by(count)
        return self._replace(
            oldest=self.position_of(overwritten),
            head=wrap_forward(self.head, count, self.max_length),
            size=self.size + (count - overwritten),
        )

    def overwritten_by(self, count: jax.Array | int) -> jax.Array:
        return jnp.maximum(self.size - (self.max_length - count), 0)

    def removed(self, count: jax.Array) -> Self:
        """Returns the positions and size after removing the `count` oldest steps."""
        return self._replace(oldest=self.position_of(count), size=self.size - count)

    def as_fields(self, like: Fields) -> Fields:
        """Converts the positions to the fields that the state `like` has, in its dtypes."""
        values = {
            "current_index": self.head,
            "write_index": self.head,
            "read_index": self.oldest,
            "is_full": self.size == self.max_length,
        }
        return {
            name: x.astype(jnp.result_type(like[name]))
            for name, x in values.items()
            if name in like
        }


def shape_of(experience: PyTree, stack_axes: int = 0) -> tuple[int, int]:
    """Returns the two axes after the first `stack_axes`, which all arrays must share."""
    shapes = {jnp.shape(leaf)[stack_axes:][:2] for leaf in jax.tree.leaves(experience)}
    if len(shapes) != 1 or len(shape := next(iter(shapes))) != 2 or 0 in shape:
        raise ValueError(
            f"All leaves of state.experience must start with the same two axes, [batch, time], "
            f"and neither may be empty. They have {jax.tree.map(jnp.shape, experience)}."
        )
    return shape[0], shape[1]


def _position(index: Any, max_length: int) -> jax.Array:
    return jnp.asarray(index, jnp.int32) % max_length


@dataclasses.dataclass(frozen=True)
class Leading:
    """Says which leading axes the arrays that are passed to a buffer's `add` have.

    Attributes:
        batches: Whether the arrays start with a batch axis, which usually has one entry per
            environment.
        sequences: Whether the arrays have a time axis, after the batch axis if there is one.
        into_one_row: Whether the batch axis may have any length, with its entries stored one after
            another as if they came from one environment. Item buffers work in this way.
    """

    batches: bool = True
    sequences: bool = True
    into_one_row: bool = False


def copied(batch: PyTree) -> PyTree:
    """Returns `batch` with its NumPy arrays copied.

    JAX runs asynchronously, so an environment that reuses its arrays could otherwise overwrite them
    before `add` has read them.
    """
    return jax.tree.map(lambda leaf: arrays.as_array("batch", leaf), batch)


def as_steps(experience: PyTree, batch: PyTree, leading: Leading) -> tuple[PyTree, int]:
    """Returns `batch`, checked and reshaped to `[environments, count, ...]`, and `count`."""
    rows, max_length = shape_of(experience)
    if rows > 1 and (leading.into_one_row or not leading.batches):
        raise ValueError(f"This buffer adds to one row, but state.experience has {rows} rows.")
    schema = pytrees.PytreeChecker("batch", step_spec(experience))
    leaves = [(name, spec, arrays.as_array(name, x)) for name, spec, x in schema.pair(batch)]
    given = iter(leaves[0][2].shape)
    size, time = (next(given, 1) if has else None for has in (leading.batches, leading.sequences))
    if leading.batches and not leading.into_one_row:
        size = rows
    axes = arrays.Axes.of({"batch": size, "time": time})._replace(hints=False)
    for name, spec, array in leaves:
        arrays.check_shape(name, array, axes, spec.shape)
        if array.dtype != spec.dtype:
            # Only casts to a float dtype are allowed. A cast to an integer dtype could silently
            # change a value, and jitted code cannot inspect the values to raise an error.
            if not jnp.issubdtype(spec.dtype, jnp.floating):
                raise TypeError(f"{name} has dtype {array.dtype}, but init was given {spec.dtype}.")
            overflow.check_cast(name, array, spec.dtype, None)

    count = math.prod(axes.shape) // rows
    if count > max_length:
        raise ValueError(
            f"batch has {count} steps for each row, but a row holds only {max_length}. Add "
            f"them in parts."
        )
    steps = [overflow.cast(x, spec).reshape(rows, count, *spec.shape) for _, spec, x in leaves]
    return schema.unflatten(steps), count


def step_spec(experience: PyTree) -> PyTree:
    """Returns the shapes and dtypes of one step: `experience` without its batch and time axes."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), experience)


class Drawn(NamedTuple):
    """Each sampled sequence's environment and first position. An invalid one is read as zeros."""

    row: jax.Array
    start: jax.Array
    valid: jax.Array


# A function `read(experience, drawn, length)` that returns the sampled data. `drawn` says where the
# samples are stored. Each kind of buffer has its own reader, which returns sequences, pairs or
# single items.
Reader: TypeAlias = Callable[[PyTree, Drawn, int], PyTree]


def write_steps(
    experience: PyTree, steps: PyTree, start: jax.Array, fits: jax.Array | None = None
) -> PyTree:
    """Writes `[environments, time, ...]` from `start` on, wrapping around, if `fits` is true."""
    max_length = shape_of(experience)[1]
    time = jnp.arange(jax.tree.leaves(steps)[0].shape[1], dtype=jnp.int32)
    position = wrap_forward(start, time, max_length)
    position = position if fits is None else jnp.where(fits, position, -1)
    return jax.tree.map(lambda old, new: put_columns(old, position, new), experience, steps)


def read_windows(experience: PyTree, drawn: Drawn, length: int) -> PyTree:
    """Reads the sampled sequences, as arrays of shape `[batch, length, ...]`."""
    max_length = shape_of(experience)[1]
    position = wrap_forward(
        drawn.start[:, None], jnp.arange(length, dtype=jnp.int32)[None], max_length
    )
    return _read(experience, drawn.row[:, None] * max_length + position, drawn.valid, length > 4)


def read_step(experience: PyTree, drawn: Drawn, step: int) -> PyTree:
    """Reads step number `step` of each sampled sequence, as arrays of shape `[batch, ...]`."""
    max_length = shape_of(experience)[1]
    address = drawn.row * max_length + wrap_forward(drawn.start, step, max_length)
    return _read(experience, address, drawn.valid, False)


def read_all_rows(experience: PyTree, start: jax.Array, length: int, count: jax.Array) -> PyTree:
    """Reads `length` steps of every environment from `start` on, with zeros after `count`."""
    rows, max_length = shape_of(experience)
    row, time = jnp.indices((rows, length), jnp.int32)
    address = row * max_length + wrap_forward(start, time, max_length)
    return _read(experience, address, time < count, True)


def _read(experience: PyTree, address: jax.Array, valid: jax.Array, fused: bool) -> PyTree:
    def read_leaf(leaf: jax.Array) -> jax.Array:
        taken = take(jax.lax.collapse(leaf, 0, 2), address, fused)
        return select(valid, taken, jnp.zeros_like(taken))

    return jax.tree.map(read_leaf, experience)
