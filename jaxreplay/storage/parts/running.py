"""Cumulative operations along the time axis, which let many steps be added without a loop.

Arrays have the shape `[time, num_envs]`. The functions take a shortcut if there is only one step,
because XLA would launch kernels even for the cumulative sum of a single value.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.runtime.indexing import select
from jaxreplay.runtime.running_flags import count_true, last_true


def is_all_true(flags: jax.Array | np.ndarray) -> bool:
    """Whether every flag is known to be true at trace time, which allows cheaper code."""
    return isinstance(flags, np.ndarray) and bool(flags.all())


def count(flags: jax.Array) -> jax.Array:
    """Returns the number of true flags up to and including each step."""
    if is_all_true(flags):
        return jax.lax.broadcasted_iota(jnp.int32, flags.shape, 0) + 1
    return flags.astype(jnp.int32) if len(flags) == 1 else count_true(flags)


def count_from(flags: jax.Array) -> jax.Array:
    """Returns the number of true flags at or after each step."""
    through = count(flags)
    return through[-1:] - through + _ones(flags)


def largest(values: jax.Array) -> jax.Array:
    """Returns the largest value up to and including each step."""
    return values if len(values) == 1 else jax.lax.cummax(values)


def previous(values: jax.Array, first: jax.Array) -> jax.Array:
    """Returns the values shifted one step later in time, with `first` at step 0."""
    return first[None] if len(values) == 1 else jnp.concatenate([first[None], values[:-1]])


def count_since(
    restarts: jax.Array, flags: jax.Array, first: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For each step, counts the earlier true `flags` since the last step where `restarts` was true.

    The result is `found` and the final `counter` of this loop:

        counter = first
        for t in range(time):
            found[t] = counter = 0 if restarts[t] else counter
            counter += flags[t]
    """
    through = count(flags)
    earlier = through - _ones(flags)
    if is_all_true(flags):  # `earlier` is then just each step's number
        origin = last_true(restarts, -first[None])
    else:
        origin = largest(jnp.where(restarts, earlier, -first[None]))
    return earlier - origin, (through - origin)[-1]


def latest(values: PyTree, used: jax.Array, first: PyTree) -> tuple[PyTree, PyTree]:
    """For each step, finds the value of the most recent earlier step at which `used` was true.

    The result is `found` and the final `value` of this loop:

        value = first
        for t in range(time):
            found[t] = value
            value = values[t] if used[t] else value
    """
    if len(used) == 1:
        last = jax.tree.map(lambda new, old: select(used[0], new[0], old), values, first)
        return jax.tree.map(lambda old: old[None], first), last
    if is_all_true(used):
        return jax.tree.map(previous, values, first), jax.tree.map(lambda new: new[-1], values)
    env, last_used = jax.lax.broadcasted_iota(jnp.int32, used.shape, 1), last_true(used, -1)

    def at(time: jax.Array) -> PyTree:
        return jax.tree.map(
            lambda new, old: select(time >= 0, new[time, env[: len(time)]], old[None]),
            values,
            first,
        )

    found = at(previous(last_used, jnp.full_like(last_used[0], -1)))
    return found, jax.tree.map(lambda leaf: leaf[0], at(last_used[-1:]))


def _ones(flags: jax.Array) -> jax.Array | int:
    return 1 if is_all_true(flags) else flags.astype(jnp.int32)
