"""Reading and writing arrays at given positions, in the ways that XLA runs quickly and in place.

XLA calls a read such as `array[positions]` a *gather*, and a write such as
`array.at[positions].set(values)` a *scatter*. In this module's names, an *entry* is `array[i]`, and
a *run* is several consecutive entries, such as `array[5:9]`.
"""

from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from jaxreplay.aliases import PyTree, Shape
from jaxreplay.xla.barriers import after, materialize, materialize_on_cpu, scatter, unchanged
from jaxreplay.xla.versions import SCATTER_POSITIONS_ARE_SLOW, varying_axes

# The positions to write to: the `i` of `array[i]`, or the tuple `(i, j)` of `array[i, j]`.
_Where: TypeAlias = jax.Array | tuple[jax.Array, ...]

# The fastest way to read or write `array[i]` depends on its size in bytes. Up to `_NARROW_BYTES`,
# most of the time goes to waiting for memory. From `_WIDE_BYTES` on, most goes to copying.
_NARROW_BYTES, _WIDE_BYTES = 256, 1024
# A CPU can read or write a batch of sequences faster if it finishes one sequence before it starts
# the next. Reordering the work in that way pays off only for sequences at least this long.
_LONG_RUN = 8
# A CPU can load memory ahead of time for this many sequences at once, so `run_by_run` reorders
# only writes that have more sequences.
_FEW_RUNS = 16
# To search a sorted array of up to this many values, `count_at_most` compares with every value.
# That is faster than a binary search.
_FEW_VALUES = 32
# On a GPU or TPU, `count_at_most` compares every query with every value if that takes at most this
# many comparisons. Beyond this number, a binary search is faster.
_FEW_PAIRS = 2**20


def wrap_forward(slot: jax.Array, steps: jax.Array | int, length: jax.Array | int) -> jax.Array:
    """Returns `(slot + steps) % length` without overflow. `steps` must be from 0 to `length`."""
    return wrap_backward(slot, length - steps, length)


def wrap_backward(slot: jax.Array, steps: jax.Array | int, length: jax.Array | int) -> jax.Array:
    """Returns `(slot - steps) % length`. `steps` must be from 0 to `length`."""
    slot = slot - steps
    return jnp.where(slot < 0, slot + length, slot)


def divide(number: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """Returns `divmod` of a `number` that is not negative, with less work than `jnp.divmod`."""
    quotient = jax.lax.div(number, jnp.int32(length))
    return quotient, number - quotient * length


def select(rows: jax.Array, chosen: jax.Array, otherwise: jax.Array | float) -> jax.Array:
    """Works like `jnp.where`, for a mask `rows` that lines up with the first axes of `chosen`.

    Multiplying by the mask would not work, because `0 * NaN` is NaN.
    """
    return jnp.where(jnp.expand_dims(rows, range(rows.ndim, chosen.ndim)), chosen, otherwise)


def unstack(array: jax.Array, axis: int = 0) -> list[jax.Array]:
    """Returns the slices of `array` along `axis` as a list, with that axis removed."""
    return [jax.lax.index_in_dim(array, i, axis, keepdims=False) for i in range(array.shape[axis])]


def count_at_most(ascending: jax.Array, limit: jax.Array, copies: int = 1) -> jax.Array:
    """Returns `jnp.searchsorted(ascending, limit, side="right")`, by the fastest method.

    Under `vmap`, pass the mapped size as `copies`, because this function cannot see it.
    """

    def search(method: str = "scan_unrolled") -> jax.Array:
        if method == "scan_unrolled" and varying_axes(ascending) | varying_axes(limit):
            return _binary_search(ascending, limit)
        return jnp.searchsorted(ascending, limit, side="right", method=method).astype(jnp.int32)

    def compare_in_one_kernel() -> jax.Array:
        values = jnp.expand_dims(ascending, range(limit.ndim))
        return (values <= limit[..., None]).sum(-1, jnp.int32)

    if len(ascending) <= _FEW_VALUES:
        return search("compare_all")
    if len(ascending) * limit.size * copies > _FEW_PAIRS:
        return search()
    # On a GPU or TPU, comparing all pairs is faster at this size. It launches one kernel, whereas a
    # binary search launches several.
    return jax.lax.platform_dependent(cpu=search, default=compare_in_one_kernel)


def _binary_search(ascending: jax.Array, limit: jax.Array) -> jax.Array:
    """Does the work of `jnp.searchsorted` inside `shard_map`, where it fails on JAX 0.6.2."""
    count = jnp.zeros(limit.shape, jnp.int32)
    for bit in reversed(range(len(ascending).bit_length())):
        more = jnp.minimum(count + 2**bit, len(ascending))
        count = jnp.where(ascending[more - 1] <= limit, more, count)
    return count


def take(array: jax.Array, at: jax.Array, fused: bool = False) -> jax.Array:
    """Returns `array[at]`, read in the way that is fastest on a CPU.

    XLA can *fuse* a read, which means doing it inside the operation that uses the values. For
    random positions a fused read is slower, so by default this function prevents fusion.

    Pass `fused=True` to allow fusion if the positions are mostly consecutive, such as 5, 6, 7.
    Fusion then saves writing the values to a temporary array. Fusion is always allowed if each
    `array[i]` has 1 KiB or more.

    When fusion is allowed, every position must be in range. Otherwise, positions that are out of
    range are clipped.
    """
    if fused or has_wide_entries(array):
        # `materialize_on_cpu` computes the positions `at` once. Otherwise a CPU would compute a
        # position again for every element of `array[i]` that it copies.
        return gather_in_range(array, materialize_on_cpu(at), array.shape[1:])
    return take_alone(array, at)


def take_alone(array: jax.Array, at: jax.Array) -> jax.Array:
    """Returns `array[at]`, and makes a CPU do the read as a separate operation.

    XLA would otherwise merge (fuse) the read with the operations around it, which is slower for
    random positions. Positions that are out of range are clipped.
    """
    entry = array.shape[1:]
    # Reshape the positions to `[count, 1]`, the shape that XLA uses internally. Otherwise XLA adds
    # its own reshapes, and fuses the read with them.
    axes = jax.lax.GatherDimensionNumbers(tuple(range(1, array.ndim + 1)), (), (0,))
    starts = materialize_on_cpu(at.reshape(-1, 1))
    taken = jax.lax.gather(array, starts, axes, (1, *entry), mode="clip")
    return materialize_on_cpu(taken).reshape(at.shape + entry)


def take_runs(array: jax.Array, start: jax.Array, length: int) -> jax.Array:
    """Returns the slice `array[s : s + length]` for each position `s` in `start`.

    The result has the shape `[start.size, length, ...]`. XLA does the read once, as a separate
    operation, and does not repeat it inside the operations that use the result.
    """
    axes = jax.lax.GatherDimensionNumbers(tuple(range(1, array.ndim + 1)), (), (0,))
    starts = materialize_on_cpu(start.reshape(-1, 1))
    return materialize(jax.lax.gather(array, starts, axes, (length, *array.shape[1:]), mode="clip"))


def has_wide_entries(array: jax.Array) -> bool:
    """Returns whether each `array[i]` is so large that copying it takes longer than finding it."""
    return array.size * array.dtype.itemsize >= _WIDE_BYTES * len(array)


def after_prefetch(tree: PyTree, arrays: list[jax.Array], at: jax.Array) -> PyTree:
    """Loads `array[at]` into the CPU's cache for each of `arrays`, and returns `tree` unchanged.

    The purpose is to speed up a later read of sequences. `tree` only sets the order: any operation
    that uses the returned `tree` runs after the loading.

    `at` has the shape `[time, ...]`, and each sequence's steps are adjacent in memory. The later
    read takes step 0 of every sequence, then step 1, and so on, so it keeps jumping and waiting for
    memory. This function instead goes through one whole sequence at a time, which the hardware
    loads quickly.

    Nothing is loaded on a GPU or TPU, for short sequences, or for arrays in which each `array[i]`
    is large.
    """
    narrow = [x for x in arrays if 0 < x.size * x.itemsize <= _NARROW_BYTES * len(x)]
    if not narrow or len(at) < _LONG_RUN:
        return tree

    def touch(tree: PyTree) -> PyTree:
        # The values read here are never used, because the reads only fill the cache. `after` and
        # the second `materialize` stop XLA from removing the reads. The first `materialize` stops
        # XLA from undoing the `moveaxis`, which makes the reads go one sequence at a time.
        by_run = materialize(jnp.moveaxis(at, 0, -1))
        firsts = [gather_in_range(x, by_run, (1,) * (x.ndim - 1)) for x in narrow]
        return after(tree, [materialize(first) for first in firsts])

    return jax.lax.platform_dependent(tree, cpu=touch, default=unchanged)


def put(
    array: jax.Array, at: _Where, values: jax.Array, how: Literal["set", "add", "max"] = "set"
) -> jax.Array:
    """Returns `array` with `values` written at the positions `at`, skipping negative positions.

    `how` says whether a value replaces the old value, is added to it, or replaces it only if
    larger.

    To skip a write, set its position to -1. Do not use `lax.cond` for that purpose, because under
    `vmap` it would copy the whole array.
    """
    at = at if isinstance(at, tuple) else (at,)
    values = values.reshape(at[0].size, *values.shape[at[0].ndim :])
    at = tuple(index.ravel() for index in at)
    if len(values) == 1:
        # When a write has only one position, XLA compiles it in a way that copies the whole array.
        # To avoid the copy, add a second write at position -1, which is skipped.
        at = tuple(jnp.pad(index, (0, 1), constant_values=-1) for index in at)
        values = jnp.concatenate([values, values])
    return scatter(array, at, values, how)


def put_columns(array: jax.Array, at: jax.Array, values: jax.Array) -> jax.Array:
    """Returns `array` with `values` written at `array[:, at]`, skipping negative positions."""
    if not values.size or not SCATTER_POSITIONS_ARE_SLOW:
        first = jnp.arange(len(array), dtype=jnp.int32)[:, None] * array.shape[1]
        address = jnp.where(at[None] >= 0, first + at[None], -1)
        return put(jax.lax.collapse(array, 0, 2), address, values).reshape(array.shape)
    values = values.swapaxes(0, 1)
    if len(values) == 1:
        at, values = jnp.pad(at, (0, 1), constant_values=-1), jnp.concatenate([values, values])
    # Each slice is addressed by the pair `(0, at[i])`, although `at[i]` alone would identify it.
    # Given only an index for axis 1, XLA would transpose the whole array to bring that axis first.
    corners = jnp.stack([jnp.zeros_like(at), at], axis=1)
    axes = jax.lax.ScatterDimensionNumbers(tuple(range(1, values.ndim)), (1,), (0, 1))
    return jax.lax.scatter(array, corners, values, axes, mode="drop")


def run_by_run(at: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Reorders the positions and values of a write, so that a CPU does the write quickly.

    `at` has the shape `[time, num_envs]`, and each environment's positions are consecutive in
    memory. Writing step 0 of every environment, then step 1, and so on, would keep jumping and
    waiting for memory. The returned arrays list all of one environment's steps before the next
    environment's.

    The order is left as it is where reordering would not help: on a GPU or TPU, and with few steps,
    few environments or large values.
    """
    is_narrow = values.size * values.dtype.itemsize <= _NARROW_BYTES * at.size
    if at.ndim != 2 or len(at) < _LONG_RUN or at.shape[1] <= _FEW_RUNS or not is_narrow:
        return at, values

    def by_time(*arrays: jax.Array) -> Any:
        return tuple(jax.lax.collapse(array, 0, 2) for array in arrays)

    def by_run(*arrays: jax.Array) -> Any:
        return by_time(*(array.swapaxes(0, 1) for array in arrays))

    return jax.lax.platform_dependent(at, values, cpu=by_run, default=by_time)


def put_largest(array: jax.Array, at: _Where, values: jax.Array) -> jax.Array:
    """Returns `array` with `values` written at `at`. If a position repeats, its largest value wins.

    An ordinary write does not define which of the repeated values wins, and on a GPU the winner
    varies from call to call. The values must not be negative. Negative positions are skipped.
    """
    return put(put(array, at, jnp.zeros_like(values)), at, values, "max")


def last_of_each(address: jax.Array) -> jax.Array:
    """Replaces repeated positions in `address` by -1, keeping only the last occurrence of each.

    For example, `[4, 7, 4]` becomes `[-1, 7, 4]`. `put` skips positions of -1, so each position is
    then written only once.

    If a write has repeated positions, JAX does not define which value wins. When a transition is
    updated twice in one call, it could then get one field from the first update and another field
    from the second.
    """
    rows = jnp.arange(address.size, dtype=jnp.int32)
    ordered, rows = jax.lax.sort((address.ravel(), rows), num_keys=2, is_stable=False)
    last = (ordered != jnp.roll(ordered, -1)).at[-1:].set(True)
    winners = ordered.at[rows].set(jnp.where(last, ordered, -1), unique_indices=True)
    return winners.reshape(address.shape)


# This calls `lax.gather` directly. `array[at]` would count negative positions from the end of the
# array, which costs an extra comparison for each position.
def gather_in_range(array: jax.Array, at: jax.Array, part: Shape) -> jax.Array:
    """Returns `array[at]`, or only the beginning of each `array[i]`, without checking bounds.

    Every position in `at` must be in range. `part` says how many elements to read along each axis
    after the first. For example, `part=(1, 1)` reads `array[at, :1, :1]`, and
    `part=array.shape[1:]` reads all of `array[at]`.
    """
    axes = jax.lax.GatherDimensionNumbers(tuple(range(at.ndim, at.ndim + len(part))), (0,), (0,))
    return jax.lax.gather(array, at[..., None], axes, (1, *part), mode="promise_in_bounds")
