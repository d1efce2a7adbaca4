"""Priorities: the masses they stand for, and the largest seen so far."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.prioritized import Prioritized
from jaxreplay.storage.tree import SumTree

# 2**31 masses of this size still have a finite sum in float32.
MAX_MASS = 2.0**96


class Priorities(struct.PyTreeNode):
    """A slot that holds no transition always has mass 0."""

    tree: SumTree
    largest: jax.Array  # [num_envs]; the largest priority seen is their maximum
    options: jax.Array  # [num_envs, 3]: alpha, epsilon and floor, the same in every row

    @classmethod
    def allocate(cls, options: Prioritized, num_envs: int, length: int) -> Self:
        values = options.alpha, options.epsilon, options.floor
        row = jnp.stack([jnp.asarray(value).astype(jnp.float32) for value in values])
        tree = SumTree.zeros(num_envs, length, jnp.float32)
        return cls(tree, jnp.ones(num_envs, jnp.float32), jnp.tile(row, (num_envs, 1)))

    def mass(self, priority: jax.Array) -> jax.Array:
        alpha, epsilon, floor = self.options[0]
        mass = jnp.maximum(jnp.abs(priority) + epsilon, floor) ** alpha
        # Traced options cannot be checked, and a NaN from them would spread through the tree.
        return jnp.where(mass > 0, jnp.minimum(mass, MAX_MASS), 0)

    def or_default(self, priority: jax.Array | None) -> jax.Array:
        """A priority for each environment's new transition: the one given, if it is finite."""
        default = jnp.broadcast_to(self.largest.max(), self.largest.shape)
        return default if priority is None else jnp.where(jnp.isfinite(priority), priority, default)

    def seen(self, priority: jax.Array, where: jax.Array) -> Self:
        largest = jnp.where(where, jnp.abs(priority), 0).max(initial=0)
        return self.replace(largest=jnp.maximum(self.largest, largest))

    def set_masses(
        self, env: jax.Array, slot: jax.Array, mass: jax.Array, where: jax.Array
    ) -> Self:
        return self.replace(tree=self.tree.set(env, slot, mass, where))

    def cleared(self) -> Self:
        return self.replace(tree=self.tree.cleared(), largest=jnp.ones_like(self.largest))
