"""The records that go into a buffer and come out of it."""

from __future__ import annotations

import jax
from flax import struct

from jaxreplay.aliases import ArrayOrNone, Leaf, PyTree


class Transition(struct.PyTreeNode):
    """One step of an environment: `action`, taken at `obs`, gave `reward` and led to `next_obs`.

    Attributes:
        obs: Any pytree of arrays. With a frame stack, a single frame.
        action: Any pytree of arrays.
        reward: A scalar, or an array for several agents or objectives.
        terminated: The episode ended and nothing is bootstrapped. Wins over `truncated`.
        truncated: The episode was cut short, and its value is bootstrapped from `next_obs`.
        next_obs: The true next observation: at an episode's end the final one, not the reset one.
        extras: Any pytree to keep with the step, such as log-probabilities.

    Example:
        >>> step = jrp.Transition(
        ...     obs=jnp.zeros(3), action=1, reward=0.5,
        ...     terminated=False, truncated=False, next_obs=jnp.ones(3))
        >>> step.replace(truncated=True).truncated
        True
    """

    obs: PyTree
    action: PyTree
    reward: Leaf
    terminated: Leaf
    truncated: Leaf
    next_obs: PyTree
    extras: PyTree = None


class Index(struct.PyTreeNode):
    """Names transitions, not slots: a pytree of arrays with the batch's shape.

    Once its transition is no longer held, an index is dead and reads as invalid. The
    fields are private; slice, reshape and join indices with `jax.tree.map`. `==` and `!=` say
    for each row whether two indices of one shape name the same transition, or both name none.
    """

    _env: jax.Array
    _slot: jax.Array
    _lap: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch that this index names."""
        return self._slot.shape

    def __eq__(self, other: object) -> jax.Array:  # type: ignore[override]
        if not isinstance(other, Index):
            return NotImplemented
        if self.shape != other.shape and self.shape and other.shape:
            raise ValueError(f"Indices of shapes {self.shape} and {other.shape} do not compare.")
        same_place = (self._env == other._env) & (self._lap == other._lap)
        return (self._slot == other._slot) & (same_place | (self._slot < 0))

    def __ne__(self, other: object) -> jax.Array:  # type: ignore[override]
        return ~(self == other) if isinstance(other, Index) else NotImplemented


class Draw(struct.PyTreeNode):
    """Which transitions a sampler chose. Every field has the batch's shape.

    Attributes:
        index: The chosen transitions.
        valid: False where there was nothing to draw.
        weight: The importance weight; 0 in invalid rows.
        probability: The chance that one draw picks this transition; 0 in invalid rows.
    """

    index: Index
    valid: jax.Array
    weight: jax.Array
    probability: jax.Array


class Batch(struct.PyTreeNode):
    """Transitions of up to n steps. Every leaf starts with the batch's shape.

    The learning target is `reward + discount * value(next_obs)`. Invalid rows hold zeros.

    Attributes:
        obs: The first step's observation, stacked if the buffer has a frame stack.
        action: The first step's action.
        reward: The discounted sum over `steps` steps.
        discount: `gamma ** steps`, or 0 after termination, in `reward`'s shape. None without gamma.
        terminated: The last step's flag.
        truncated: The last step's flag; also set if a break followed that step.
        steps: How many steps were read.
        next_obs: The observation after the last step.
        extras: The first step's extras.
        index: Names the first step.
        valid: False for a row that holds nothing.
        weight: As in `Draw`; None when read from a bare `Index`.
        probability: As in `Draw`; None when read from a bare `Index`.
    """

    obs: PyTree
    action: PyTree
    reward: jax.Array
    discount: ArrayOrNone
    terminated: jax.Array
    truncated: jax.Array
    steps: jax.Array
    next_obs: PyTree
    extras: PyTree
    index: Index
    valid: jax.Array
    weight: ArrayOrNone
    probability: ArrayOrNone


class Sequence(struct.PyTreeNode):
    """Windows of consecutive steps, time-major and so ready for `lax.scan` and the estimators.

    The fields from `obs` to `index` are per step, `[burn_in + length, *batch, ...]`, and invalid
    steps hold zeros. The other three have the batch's shape.

    Attributes:
        obs: Stacked if the buffer has a frame stack.
        action: As added.
        reward: As added.
        terminated: As added.
        truncated: As added; also set if a break followed the step.
        next_obs: The true next observation, also at an episode's end.
        extras: As added, or as last updated.
        is_first: The step begins an episode, so a recurrent state is reset before it.
        valid: False for a step that is not held, or is of an episode that was not asked for.
        index: Names each step; dead where it is invalid.
        start: The index that was asked for, which is at position `burn_in`.
        weight: As in `Draw`; None when read from a bare `Index`.
        probability: As in `Draw`; None when read from a bare `Index`.
    """

    obs: PyTree
    action: PyTree
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    next_obs: PyTree
    extras: PyTree
    is_first: jax.Array
    valid: jax.Array
    index: Index
    start: Index
    weight: ArrayOrNone
    probability: ArrayOrNone


class Items(struct.PyTreeNode):
    """Items of a ring, or transitions as they were added. Every leaf starts with `valid`'s shape.

    Attributes:
        data: The items, in the example's structure; zeros in invalid rows.
        index: Names each item.
        valid: False for a row that holds nothing.
        weight: As in `Draw`; None unless the items were drawn.
        probability: As in `Draw`; None unless the items were drawn.
    """

    data: PyTree
    index: Index
    valid: jax.Array
    weight: ArrayOrNone
    probability: ArrayOrNone


class Stats(struct.PyTreeNode):
    """What a buffer holds, and what has happened to it since `init`.

    The counts are kept in 64 bits and reported as floats, which cannot wrap around. In float32
    they are exact up to 2**24, and right to seven digits beyond.

    Attributes:
        sizes: Transitions held by each environment, int32 `[num_envs]` (`[1]` without `num_envs`).
        starts: How many of those may be drawn: all, unless `init` was given `starts`.
        overwritten: Transitions that made way for a newer one in a full environment.
        evicted: Transitions dropped early, since episodes were shorter than `min_episode_length`.
        breaks: Steps whose `obs` was not the previous `next_obs`, though no flag was set.
        refused: NaN or infinite priorities, writes with a traced integer out of its range,
            pushes to a full ring, and updates that reached the wrong shard.
    """

    sizes: jax.Array
    starts: jax.Array
    overwritten: jax.Array
    evicted: jax.Array
    breaks: jax.Array
    refused: jax.Array
