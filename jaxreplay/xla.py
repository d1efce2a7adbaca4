"""Reads, writes and barriers in the forms that XLA compiles well: in place, and computed once."""

import collections
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.compiling import varying_axes
from jaxreplay.records import PyTree

# Rows, or rows and columns of one shape.
_Where: TypeAlias = jax.Array | tuple[jax.Array, ...]

_DROP: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
_IN_RANGE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_SHORT_ROW, _LONG_RUN = 256, 8  # in bytes, and in rows
_WIDE_ROW = 1024  # in bytes
_FEW = 32  # up to here, comparing with every value beats a binary search
_FEW_PAIRS = 2**20  # the same for all comparisons together, on an accelerator
_NOWHERE = np.array([-1, -1], np.int32)


def materialize(array: jax.Array) -> jax.Array:
    """Returns `array`, computed once: XLA will not fuse or repeat its computation in its users."""
    return jax.lax.platform_dependent(
        array, cpu=_through_scatter, default=jax.lax.optimization_barrier
    )


def materialize_on_cpu(array: jax.Array) -> jax.Array:
    """Where a CPU gains by `materialize`, and an accelerator would only launch one more kernel."""
    return jax.lax.platform_dependent(array, cpu=_through_scatter, default=_unchanged)


def materialize_on_accelerator(tree: PyTree) -> PyTree:
    """Has a GPU or TPU finish all of `tree` before it uses any of it."""
    if not jax.tree.leaves(tree):
        return tree
    return jax.lax.platform_dependent(tree, cpu=_unchanged, default=_behind_barrier)


def select(rows: jax.Array, chosen: jax.Array, otherwise: jax.Array | float) -> jax.Array:
    """`jnp.where` by leading axes. Unlike multiplying by 0, it lets no unchosen NaN through."""
    return jnp.where(jnp.expand_dims(rows, range(rows.ndim, chosen.ndim)), chosen, otherwise)


def count_at_most(ascending: jax.Array, limit: jax.Array, copies: int = 1) -> jax.Array:
    """How many values are at most each `limit`. Under `vmap`, say how many `copies` of it run."""

    def search(method: str = "scan_unrolled") -> jax.Array:
        return jnp.searchsorted(ascending, limit, side="right", method=method).astype(jnp.int32)

    def compare_in_one_kernel() -> jax.Array:
        values = jnp.expand_dims(ascending, range(limit.ndim))
        return (values <= limit[..., None]).sum(-1, jnp.int32)

    if len(ascending) <= _FEW:
        return search("compare_all")
    if len(ascending) * limit.size * copies > _FEW_PAIRS:
        return search()
    return jax.lax.platform_dependent(cpu=search, default=compare_in_one_kernel)


def take(array: jax.Array, rows: jax.Array) -> jax.Array:
    """`array[rows]`, as a gather that a CPU fuses with nothing. Rows out of range are clipped.

    A fused gather recomputes its addresses, which keeps cache misses from overlapping. An
    accelerator may fuse it, as that spares two kernels.
    """
    item = array.shape[1:]
    # This is the form that XLA brings gathers to, so it adds no reshape to fuse with.
    axes = jax.lax.GatherDimensionNumbers(tuple(range(1, array.ndim + 1)), (), (0,))
    starts = materialize_on_cpu(rows.reshape(-1, 1))
    taken = jax.lax.gather(array, starts, axes, (1, *item), mode="clip")
    return materialize_on_cpu(taken).reshape(rows.shape + item)


def take_lazily(array: jax.Array, rows: jax.Array) -> jax.Array:
    """`array[rows]` for rows in range, which XLA may fuse into whatever uses the result.

    For runs of adjacent rows, where cache misses are few, that spares a pass over memory.
    """
    return array.at[materialize_on_cpu(rows)].get(**_IN_RANGE)


def has_wide_rows(array: jax.Array) -> bool:
    """Whether copying a row takes longer than finding it, so that `take_lazily` is the faster."""
    return array.size * array.dtype.itemsize >= _WIDE_ROW * len(array)


def after_prefetch(tree: PyTree, arrays: PyTree, rows: jax.Array) -> PyTree:
    """Returns `tree`, once a CPU has these runs of rows, `[time, ...]`, in its cache.

    A time-major gather hops from run to run, and waits for memory at every short row. Touching the
    rows run by run first lets the hardware fetch ahead.
    """
    short = [x for x in jax.tree.leaves(arrays) if 0 < x.size * x.itemsize <= _SHORT_ROW * len(x)]
    if not short or len(rows) < _LONG_RUN:
        return tree

    def touch(tree: PyTree) -> PyTree:
        by_run = materialize(jnp.moveaxis(rows, 0, -1))
        firsts = [x.at[by_run, *[0] * (x.ndim - 1)].get(**_IN_RANGE) for x in short]
        return after(tree, [materialize(first) for first in firsts])

    return jax.lax.platform_dependent(tree, cpu=touch, default=_unchanged)


def put(
    array: jax.Array, rows: _Where, values: jax.Array, how: Literal["set", "add", "max"] = "set"
) -> jax.Array:
    """Writes `values` to `array[rows]`, dropping negative rows.

    A dropped write stays in place under `vmap`, where `lax.cond` would copy.
    """
    at = rows if isinstance(rows, tuple) else (rows,)
    values = values.reshape(at[0].size, *values.shape[at[0].ndim :])
    at = tuple(index.ravel() for index in at)
    if len(values) == 1:
        # XLA turns a one-row scatter into a read and a write, and then copies the whole array.
        at = tuple(jnp.pad(index, (0, 1), constant_values=-1) for index in at)
        values = jnp.concatenate([values, values])
    return getattr(array.at[at], how)(values, **_DROP)


def put_largest(array: jax.Array, rows: _Where, values: jax.Array) -> jax.Array:
    """Like `put`, for values of at least 0. Of duplicates the largest wins, on every backend."""
    return put(put(array, rows, jnp.zeros_like(values)), rows, values, "max")


def after(tree: PyTree, earlier: PyTree) -> PyTree:
    """Returns `tree`, which XLA now takes to depend on every array in `earlier`.

    An accelerator may repeat a gather for each of its users, and only this one would be waited
    for. So a read must come from `materialize_on_accelerator`, for all of its users.
    """
    arrays = [array for array in jax.tree.leaves(earlier) if array.size]
    if not arrays:
        return tree
    return jax.lax.platform_dependent(tree, arrays, cpu=_after_probing, default=_behind_barrier)


def _behind_barrier(tree: PyTree, earlier: PyTree = ()) -> PyTree:
    leaves, structure = jax.tree.flatten(tree)
    # Inside `shard_map`, a barrier would make each array vary over all the others' mesh axes.
    groups: dict[Any, dict[int, jax.Array]] = collections.defaultdict(dict)
    for number, leaf in enumerate(leaves):
        if leaf.size:
            groups[varying_axes(leaf)][number] = leaf
    for group in groups.values():
        for number, leaf in jax.lax.optimization_barrier((group, earlier))[0].items():
            leaves[number] = leaf
    return jax.tree.unflatten(structure, leaves)


def _after_probing(tree: PyTree, arrays: list[jax.Array]) -> PyTree:
    probes = [array[(0,) * array.ndim] == jnp.zeros((), array.dtype) for array in arrays]
    # Either way these rows are out of range, but XLA cannot know it.
    nowhere = _through_scatter(jnp.where(jnp.stack(probes).any(), _NOWHERE, _NOWHERE - 1))
    return jax.tree.map(lambda array: _write_nothing(array, nowhere), tree)


def _unchanged(tree: PyTree) -> PyTree:
    return tree


def _through_scatter(array: jax.Array) -> jax.Array:
    # On a CPU, JAX 0.10 drops barriers before it fuses. It keeps a scatter that writes nothing.
    return _write_nothing(array, _NOWHERE)


def _write_nothing(array: jax.Array, nowhere: jax.Array | np.ndarray) -> jax.Array:
    if not array.size:
        return array
    zero = jnp.zeros((), array.dtype)
    return jnp.atleast_1d(array).at[nowhere].set(zero, **_DROP).reshape(array.shape)
