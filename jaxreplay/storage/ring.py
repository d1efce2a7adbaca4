"""Rings of arrays, `[num_envs, length + 1, ...]`, and arithmetic on their slots.

The last slot, `length`, is blank: it is never written. Invalid rows and zero padding are read from
it, which spares a pass over the batch. Nothing here overflows int32, whatever the length.
"""

import jax
import jax.numpy as jnp

from jaxreplay.records import PyTree


def forward(slot: jax.Array, steps: jax.Array | int, length: int) -> jax.Array:
    """The slot `steps` later, for `0 <= steps <= length`."""
    return backward(slot, length - steps, length)


def backward(slot: jax.Array, steps: jax.Array | int, length: int) -> jax.Array:
    """The slot `steps` earlier, for `0 <= steps <= length`."""
    slot = slot - steps
    return jnp.where(slot < 0, slot + length, slot)


def allocate(spec: PyTree, num_envs: int, length: int) -> PyTree:
    return jax.tree.map(lambda s: jnp.zeros((num_envs, length + 1, *s.shape), s.dtype), spec)


def item_spec(rings: PyTree) -> PyTree:
    return jax.tree.map(lambda ring: jax.ShapeDtypeStruct(ring.shape[2:], ring.dtype), rings)


def read(rings: PyTree, env: jax.Array, slot: jax.Array) -> PyTree:
    """Reads at `slot`, which may have more trailing axes than `env`."""
    env = jnp.expand_dims(env, range(env.ndim, slot.ndim))
    return jax.tree.map(
        lambda ring: ring.at[env, slot].get(mode="promise_in_bounds", wrap_negative_indices=False),
        rings,
    )


def write(rings: PyTree, slot: jax.Array, items: PyTree, where: jax.Array) -> PyTree:
    """Writes one item per environment, in those that `where` picks."""
    env = jnp.arange(len(slot), dtype=jnp.int32)
    # Dropping an out-of-range write stays in place under vmap, where lax.cond would copy.
    slot = jnp.where(where, slot, -1)
    return jax.tree.map(
        lambda ring, item: ring.at[env, slot].set(
            item, mode="drop", wrap_negative_indices=False, unique_indices=True
        ),
        rings,
        items,
    )
