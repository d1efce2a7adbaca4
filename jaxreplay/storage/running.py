"""What a loop over `[time, num_envs]` steps would carry along, computed for all steps at once."""

import jax
import jax.numpy as jnp

from jaxreplay.records import PyTree
from jaxreplay.xla import select


def count(flags: jax.Array) -> jax.Array:
    """How many flags are set up to each step, itself included."""
    ones = flags.astype(jnp.int32)
    return ones if len(ones) == 1 else jax.lax.cumsum(ones)


def remaining(flags: jax.Array) -> jax.Array:
    """How many flags are set from each step on, itself included."""
    through = count(flags)
    return through[-1:] - through + flags.astype(jnp.int32)


def largest(values: jax.Array) -> jax.Array:
    return values if len(values) == 1 else jax.lax.cummax(values)


def before(values: jax.Array, first: jax.Array) -> jax.Array:
    """Each step's previous value."""
    return first[None] if len(values) == 1 else jnp.concatenate([first[None], values[:-1]])


def count_since(
    restarts: jax.Array, flags: jax.Array, first: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A counter of flags that starts at `first`, and is zeroed as a step of `restarts` begins.

    Returns what each step finds in it, and its final value.
    """
    through = count(flags)
    earlier = through - flags.astype(jnp.int32)
    origin = largest(jnp.where(restarts, earlier, -first[None]))
    return earlier - origin, (through - origin)[-1]


def latest(values: PyTree, where: jax.Array, first: PyTree) -> tuple[PyTree, PyTree]:
    """A variable that starts as `first`, and takes each step's `values` if `where`.

    Returns what each step finds in it, and its final value.
    """
    if len(where) == 1:
        last = jax.tree.map(lambda new, old: select(where[0], new[0], old), values, first)
        return jax.tree.map(lambda old: old[None], first), last
    time, env = jnp.indices(where.shape, jnp.int32)
    source = largest(jnp.where(where, time, -1))

    def at(time: jax.Array) -> PyTree:
        return jax.tree.map(
            lambda new, old: select(time >= 0, new[time, env[: len(time)]], old[None]),
            values,
            first,
        )

    found = at(before(source, jnp.full_like(source[0], -1)))
    return found, jax.tree.map(lambda leaf: leaf[0], at(source[-1:]))
