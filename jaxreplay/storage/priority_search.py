"""Samples transitions in proportion to their priorities, by walking down the sum tree.

The tree stores *scaled priorities*, which are the priorities raised to the power `alpha`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.records import Index
from jaxreplay.runtime.barriers import materialize_on_accelerator, materialize_on_cpu
from jaxreplay.runtime.indexing import gather_in_range, unstack
from jaxreplay.runtime.mapped import vary_with
from jaxreplay.storage.parts.tree import running_sums
from jaxreplay.storage.store import Store


class PrioritySearch:
    """Samples transitions by priority from the sum tree of a prioritized buffer or ring.

    Each sample is drawn from one *group* of transitions. With `per_env=True`, each environment is a
    separate group. Otherwise there is one group, which contains all transitions.
    """

    def __init__(self, store: Store, per_env: bool) -> None:
        assert store._priorities is not None
        self._streams, self._tree = store._streams, store._priorities.tree
        self.groups = store._streams.num_envs if per_env else 1
        self._upper_levels = self._tree.upper_levels(self.groups)
        self.depth = len(self._upper_levels) + len(self._tree.levels)
        # The sum of `priority ** alpha` for each environment if `per_env`, or else one overall sum.
        self.totals = running_sums(self._upper_levels[0])[-1]

    def find(
        self, group: jax.Array, low: jax.Array, high: jax.Array, fractions: jax.Array
    ) -> tuple[Index, jax.Array]:
        """Draws a batch of transitions, each from its own slice of the total priority.

        Imagine the scaled priorities (`priority ** alpha`) laid end to end on a line from 0 to 1.
        Sample i picks a uniform point between `low[i]` and `high[i]`, and gets the transition at
        that point. With `per_env`, the line covers only environment `group[i]`. Otherwise `group`
        is 0.

        `fractions` has the shape `[levels of the tree, batch]`, and holds uniform random numbers
        between 0 and 1. The other arrays are `[batch]`.

        Returns the transitions' `Index` and scaled priorities. A scaled priority is 0 only if there
        was nothing to draw.
        """
        tree, at = self._tree, _Interval(group, self.totals[group], low, high)
        levels = [*map(self._upper_level_reader, self._upper_levels)]
        levels += [functools.partial(tree.children, x) for x in reversed(range(len(tree.levels)))]
        # The upper levels have zero padding after each environment's nodes, and the stored levels
        # have none. Between the two, the padding of all earlier environments is subtracted.
        padding = (self._upper_levels[-1].size - len(tree.top)) // self.groups
        last_upper = len(self._upper_levels) - 1

        def step(depth: Any, at: _Interval, children: jax.Array, fraction: jax.Array) -> _Interval:
            at = _descend(at, children, fraction)
            if self.groups == 1:
                return at
            return at._replace(node=at.node - jnp.where(depth == last_upper, group * padding, 0))

        if tree.is_laid_out_for_cpu:
            # A loop is compiled once for all levels, and is as fast on a CPU. On a GPU it would
            # launch more kernels.
            def next_level(at: _Interval, xs: Any) -> tuple[_Interval, None]:
                depth, fraction = xs
                return step(depth, at, jax.lax.switch(depth, levels, at.node), fraction), None

            xs = jnp.arange(self.depth, dtype=jnp.int32), fractions
            at = jax.lax.scan(next_level, vary_with(at, (at, fractions)), xs)[0]
        else:
            for depth, (read, fraction) in enumerate(zip(levels, fractions, strict=True)):
                at = step(depth, at, read(at.node), fraction)
                # Storing the result stops XLA from repeating this search in every lower level.
                at = materialize_on_accelerator(jax.tree.map(materialize_on_cpu, at))
        env, slot = at.node // tree.leaves_per_env, at.node % tree.leaves_per_env
        return self._streams.index(env, slot, at.scaled_priority > 0), at.scaled_priority

    @staticmethod
    def _upper_level_reader(level: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """Returns a function that looks up the children of each sample's node in `level`."""
        if len(level) == 1:  # every sample is at the same node
            return lambda node: vary_with(level.repeat(len(node), 0), node)
        return functools.partial(gather_in_range, level, part=level.shape[1:])


class _Interval(NamedTuple):
    """Tracks how far each sample has got on its way down the sum tree.

    `node` is the current node, and `scaled_priority` is the sum of the leaves below it. The sample
    must come from the part of that sum between the fractions `low` and `high`.
    """

    node: jax.Array
    scaled_priority: jax.Array
    low: jax.Array
    high: jax.Array


def _descend(at: _Interval, scaled_priorities: jax.Array, fraction: jax.Array) -> _Interval:
    """Moves each sample one level down the sum tree, from its current node to a random child.

    The child is the one that contains a uniform random point between `at.low` and `at.high`.

    `scaled_priorities` holds the children's sums, with the shape `[batch, number of children]`.

        the node     | child 0 |    child 1    | child 2 |
        at                low [----x------] high              x is the random point
        the result             |[---------]    |              the overlap, as fractions of child 1

    Given the chosen child, the point is equally likely to be anywhere in the overlap. The next
    level can therefore draw a fresh point in the overlap without changing any probability. A fresh
    point is needed because one float32 is too coarse to choose among millions of transitions.
    """
    ends, fan_out = running_sums(scaled_priorities), scaled_priorities.shape[1]
    # A fraction of a tiny sum would underflow to zero, so tiny sums are scaled up. Multiplying by a
    # power of two is exact and keeps all ratios.
    scale = jnp.where(ends[-1] < 2.0**-32, jnp.float32(2.0**64), 1)
    ends = [end * scale for end in ends]
    starts = [jnp.zeros_like(at.low), *ends[:-1]]
    low, high = at.low * ends[-1], at.high * ends[-1]
    # The random point is `low + past_low`, but that sum is never computed. If `high - low` is tiny
    # compared with `low`, float32 would round the sum to `low` and lose the randomness.
    past_low = fraction * (high - low)
    # Choose the last child that starts at or before the point and has a nonzero sum. Rounding can
    # then never select an empty child.
    child = jnp.zeros_like(at.node)
    for k in range(1, fan_out):
        child = jnp.where((ends[k] > starts[k]) & (starts[k] - low <= past_low), k, child)
    # `materialize_on_cpu` computes `node` once. Otherwise XLA would search for the child again for
    # each of the other results. Without `by_scatter`, a prioritized step takes a quarter longer.
    node = materialize_on_cpu(at.node * fan_out + child, by_scatter=True)

    def of_child(values: Sequence[jax.Array]) -> jax.Array:
        # `node & (fan_out - 1)` equals `child`. It is derived from `node`, which XLA has already
        # stored, because using `child` here would make XLA search for the child again.
        return jax.lax.select_n(node & (fan_out - 1), *values)

    start = of_child(starts)
    width = jnp.maximum(of_child(ends) - start, jnp.finfo(jnp.float32).tiny)
    low, high = (jnp.clip((x - start) / width, 0, 1) for x in (low, high))
    scaled_priority = of_child(unstack(scaled_priorities, axis=1))
    return _Interval(node, scaled_priority, low, high)
