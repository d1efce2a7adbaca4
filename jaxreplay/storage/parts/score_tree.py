"""The scores of a pool's items, in a tree that finds the lowest ones without reading them all.

The tree has the shape of the sum tree in `tree.py`, but each node holds the minimum of its
children. An empty slot has the score infinity, so it is never the one to be evicted.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.storage.parts.tree import Tree


class ScoreTree(Tree):
    EMPTY = math.inf

    @staticmethod
    def parents_of(sibling_groups: jax.Array) -> jax.Array:
        return sibling_groups.min(1)

    def lowest(self, count: int) -> tuple[jax.Array, jax.Array]:
        """Returns the slots and the scores of the `count` lowest leaves, ordered by slot.

        Among equal scores, a lower slot counts as lower. A tree with fewer leaves returns them all.
        The lowest `count` leaves all lie under the lowest `count` nodes of any level, so the search
        follows only those nodes down the tree.
        """
        child = np.arange(self.fan_out, dtype=np.int32)[None]
        node, values = _lowest_of(jnp.arange(len(self.top), dtype=jnp.int32), self.top, count)
        for height in reversed(range(len(self.levels))):
            children = node[:, None] * self.fan_out + child
            node, values = _lowest_of(children.ravel(), self.children(height, node).ravel(), count)
        return node, values


def _lowest_of(node: jax.Array, values: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    if len(values) <= count:
        return node, values
    # `top_k` prefers earlier entries in a tie, so the nodes must stay in order for the next level.
    chosen = jnp.sort(jax.lax.top_k(-values, count)[1])
    return node[chosen], values[chosen]


def as_stored(score: jax.Array) -> jax.Array:
    """Returns scores without their gradients, and with 0.0 in place of -0.0.

    `lax.top_k` ranks -0.0 below 0.0, although the two are equal in every other comparison.
    """
    return jax.lax.stop_gradient(jnp.where(score == 0, 0, score))
