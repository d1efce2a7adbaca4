"""Functions that change no values, but control when XLA computes them. They are called barriers.

XLA often *fuses* an operation into the operations that use its result. The result is then never
stored, and each of those operations computes it again. Fusion is usually free, but it causes two
problems for a replay buffer.

First, a fused read of the buffer may be delayed until after the next write. XLA then copies the
whole array, to keep the old values for that read. `after` and `materialize` force the read to come
before the write.

Second, fusion slows down reads at random positions on a CPU. In a plain `array[positions]`, the CPU
fetches many positions from memory at once. With arithmetic fused into the read, it cannot.
"""

import collections
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.xla.sharding import vary_with
from jaxreplay.xla.versions import CPU_KEEPS_BARRIERS, optimization_barrier, varying_axes

_SCATTERS: dict[str, Any] = {
    "set": jax.lax.scatter,
    "add": jax.lax.scatter_add,
    "max": jax.lax.scatter_max,
}
# `_write_nothing` puts up to this many unused values into the compiled program as a constant.
_MOST_CONSTANT_VALUES = 128
# `_write_nothing` writes at these positions. They are out of range, so the write changes nothing.
# They differ, because XLA would compile a kernel to fill an array with equal values.
_NOWHERE = np.array([-1, -2], np.int32)


def materialize(array: jax.Array) -> jax.Array:
    """Returns `array` unchanged, but makes XLA compute it once and store it in memory.

    Otherwise XLA may compute `array` again inside each operation that uses it.
    """
    return jax.lax.platform_dependent(array, cpu=_write_nothing, default=optimization_barrier)


def materialize_on_cpu(array: jax.Array, by_scatter: bool = not CPU_KEEPS_BARRIERS) -> jax.Array:
    """Returns `array` unchanged. On a CPU, it also makes XLA compute `array` once and store it.

    Otherwise XLA may compute `array` again inside each operation that uses it. On a GPU or TPU this
    function does nothing, so use it where computing again is cheaper there than launching one more
    kernel.

    An optimization barrier costs no kernel, but it stops only most fusion, and none on older
    versions of JAX. `by_scatter=True` stops all of it, at the cost of one small kernel.
    """
    barrier = _write_nothing if by_scatter else optimization_barrier
    return jax.lax.platform_dependent(array, cpu=barrier, default=unchanged)


def materialize_on_accelerator(tree: PyTree) -> PyTree:
    """Returns `tree`, and makes a GPU or TPU compute all its arrays before using any of them."""
    if not jax.tree.leaves(tree):
        return tree
    return jax.lax.platform_dependent(tree, cpu=unchanged, default=_behind_barrier)


def after(tree: PyTree, earlier: PyTree) -> PyTree:
    """Returns `tree` unchanged, but makes XLA compute every array in `earlier` first.

    Use this function to read from an array and then update the array in place. Pass the values that
    were read as `earlier`, pass the positions to write as `tree`, and write at the returned
    positions. XLA then knows that the read comes before the write, and does not copy the array.

    Pass the values through `materialize_on_accelerator` before you use them as `earlier`. Otherwise
    a GPU may read them again after the write, which needs a copy of the array after all.
    """
    arrays = [array for array in jax.tree.leaves(earlier) if array.size]
    if not arrays:
        return tree
    # Inside `shard_map`, an array's type records whether it may differ from device to device. The
    # `cpu` and `default` branches below must return the same type, but only the `cpu` branch is
    # sure to pass this property from `arrays` on to `tree`. `vary_with` passes it on beforehand, so
    # the two branches agree.
    tree = jax.tree.map(lambda leaf: vary_with(leaf, arrays) if leaf.size else leaf, tree)
    return jax.lax.platform_dependent(tree, arrays, cpu=_after_probing, default=_behind_barrier)


def _behind_barrier(tree: PyTree, earlier: PyTree = ()) -> PyTree:
    """Returns `tree` unchanged, but makes XLA compute `tree` and `earlier` before using the result.

    This is the implementation for a GPU or TPU, where `optimization_barrier` has that effect.
    """
    leaves, structure = jax.tree.flatten(tree)
    # Inside `shard_map`, an array's type records the mesh axes along which it may differ from
    # device to device. `optimization_barrier` gives all its results the axes of all its inputs,
    # which would change some types. So it is called once for each set of arrays with the same axes.
    groups: dict[Any, dict[int, jax.Array]] = collections.defaultdict(dict)
    for number, leaf in enumerate(leaves):
        if leaf.size:
            groups[varying_axes(leaf)][number] = leaf
    for group in groups.values():
        for number, leaf in optimization_barrier((group, earlier))[0].items():
            leaves[number] = leaf
    return jax.tree.unflatten(structure, leaves)


def _after_probing(tree: PyTree, arrays: list[jax.Array]) -> PyTree:
    """Returns `tree` unchanged, but makes a CPU compute `arrays` first.

    XLA orders two operations only if one needs the other's result. So this function adds a dummy
    write to each array of `tree`, at positions computed from the first element of each of `arrays`.
    """
    probes = [array[(0,) * array.ndim] == jnp.zeros((), array.dtype) for array in arrays]
    # `_NOWHERE` and `_NOWHERE - 1` are both out of range, so the writes on the last line change
    # nothing, whatever `probes` holds. XLA does not know that, so it must compute `probes` before
    # it can return `tree`.
    nowhere = _write_nothing(jnp.where(jnp.stack(probes).any(), _NOWHERE, _NOWHERE - 1))
    return jax.tree.map(lambda array: _write_nothing(array, nowhere), tree)


def _write_nothing(array: jax.Array, nowhere: jax.Array | np.ndarray = _NOWHERE) -> jax.Array:
    """Returns `array` unchanged, but forces XLA on a CPU to compute it and store it in memory.

    The function writes to `array` at the positions `nowhere`, which are out of range, so no value
    changes. XLA must still have the whole array in memory to do the write.

    `jax.lax.optimization_barrier` is meant for this purpose. On a CPU, however, JAX 0.10 removes it
    too early in compilation for it to have any effect.
    """
    if not array.size:
        return array
    rows = array.reshape(array.shape or (1,))
    shape = len(nowhere), *rows.shape[1:]
    if (
        array.dtype in (np.int32, np.uint32, np.float32)
        and math.prod(shape) <= _MOST_CONSTANT_VALUES
    ):
        # The values are never written, so any will do. XLA would compile a kernel to fill an array
        # with zeros or with 0, 1, 2, ..., whereas it stores 0, -1, -2, ... as a constant.
        unused = jnp.asarray(-np.arange(math.prod(shape), dtype=array.dtype).reshape(shape))
    else:
        unused = jnp.zeros(shape, array.dtype)
    return scatter(rows, (nowhere,), unused, "set").reshape(array.shape)


def scatter(array: jax.Array, at: tuple[Any, ...], values: jax.Array, how: str) -> jax.Array:
    """Works like `array.at[at].set(values)`, but skips negative and too large positions.

    `at` is a tuple of index arrays, such as `(i,)` or `(i, j)`, each of shape `[count]`. `values`
    has the shape `[count, ...]`. `how` is "set", "add" or "max", as in the methods of
    `array.at[at]`.
    """
    if not values.size:
        return array
    indexed = tuple(range(len(at)))
    axes = jax.lax.ScatterDimensionNumbers(tuple(range(1, values.ndim)), indexed, indexed)
    # Constant positions stay in NumPy, or XLA would compile a kernel to stack them.
    stack: Any = np.stack if isinstance(at[0], np.ndarray) else jnp.stack
    return _SCATTERS[how](array, stack(at, axis=1), values, axes, mode="drop")


def unchanged(tree: PyTree) -> PyTree:
    return tree
