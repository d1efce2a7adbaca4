"""The records that go into a buffer and come out of it."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.aliases import ArrayLike, ArrayOrNone, Leaf, PyTree, Subscript
from jaxreplay.optional_discount import WithOptionalDiscount


class Transition(WithOptionalDiscount):
    """One step of an environment: `action`, taken at `obs`, gave `reward` and led to `next_obs`.

    Attributes:
        obs: Any pytree of arrays. With a frame stack, a single frame.
        action: Any pytree of arrays.
        reward: A scalar, or an array for several agents or objectives.
        terminated: The episode ended and nothing is bootstrapped. Wins over `truncated`.
        truncated: The episode was cut short, and its value is bootstrapped from `next_obs`.
        next_obs: The true next observation: at an episode's end the final one, not the reset one.
        extras: Any pytree to keep with the step, such as log-probabilities.
        discount: Multiplies gamma for this step, and ends no episode: 0 for an agent that died, -1
            for a change of player. Finite, and a scalar or in `reward`'s shape. A buffer takes it
            in every step if its example has one, and otherwise in none.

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
    discount: Leaf = None


class Index(struct.PyTreeNode):
    """Names transitions, not slots: a pytree of arrays with the batch's shape.

    Once its transition is no longer held, an index is dead and reads as invalid. The fields are
    private. `index[...]` picks rows as an array's brackets do, and gives a dead one for a position
    out of range. Reshape and join indices with `jax.tree.map`. `==` and `!=` say for each row
    whether two indices of one shape name the same transition, or both name none.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, 3), jnp.array([5, 6, 7]))
        >>> jrp.items(ring, jrp.peek(ring).index[::-2]).data.tolist()
        [7, 5]
    """

    _env: jax.Array
    _slot: jax.Array
    _lap: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch that this index names."""
        return self._slot.shape

    def where(self, condition: ArrayLike, other: Draw | Index | None = None) -> Index:
        """Returns this index where `condition` is true, and elsewhere `other`, or a dead one.

        Each has this index's shape, or is a scalar. `other` must be of the same buffer.

        Example:
            >>> ring = jrp.extend(jrp.init_ring(0, 3), jnp.array([5, 6, 7]))
            >>> index, some = jrp.peek(ring).index, [True, False, False]
            >>> jrp.items(ring, index.where(some, index[2])).data.tolist()
            [5, 7, 7]
            >>> jrp.items(ring, index.where(some)).valid.tolist()
            [True, False, False]
        """
        if other is None:
            other = self.replace(_slot=jnp.full(self.shape, -1, jnp.int32))
        other = other.index if isinstance(other, Draw) else other
        if not isinstance(other, Index):
            raise TypeError(f"other must be an Index, a Draw or None, got {type(other).__name__}.")
        keep = jnp.asarray(condition).astype(bool)
        for name, shape in {"condition": keep.shape, "other": other.shape}.items():
            if shape not in (self.shape, ()):
                raise ValueError(f"{name} has shape {shape}, expected the index's {self.shape}.")
        return jax.tree.map(lambda ours, theirs: jnp.where(keep, ours, theirs), self, other)

    def __getitem__(self, rows: Subscript) -> Index:
        rows = jnp.asarray(rows, None if rows else int) if isinstance(rows, list) else rows
        env, slot, lap = (jnp.asarray(x).at[rows] for x in (self._env, self._slot, self._lap))
        # By default, JAX would give the nearest row for a position out of range.
        return Index(env.get(), slot.get(mode="fill", fill_value=-1), lap.get())

    # Python would otherwise iterate by `__getitem__`, and never reach an end.
    __iter__ = None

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

    The learning target is `batch.target(value(batch.next_obs))`. Invalid rows hold zeros.

    Attributes:
        obs: The first step's observation, stacked if the buffer has a frame stack.
        action: The first step's action.
        reward: The discounted sum over `steps` steps.
        discount: `gamma ** steps` times the steps' own discounts, or 0 after termination, in
            `reward`'s shape. None without gamma.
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

    def target(self, next_value: ArrayLike) -> jax.Array:
        """Returns `reward + discount * next_value`, for a `next_value` in `reward`'s shape.

        Where `discount` is 0 the value is dropped, even if it is NaN. The result has `reward`'s
        dtype, unless the value's is wider. For an ensemble, use `jax.vmap(batch.target)`.

        Example:
            >>> step = jrp.Transition(0, 0, 2.0, True, False, 1)
            >>> buffer = jrp.add(jrp.init(step, 8), step)
            >>> batch = jrp.sample(buffer, jax.random.key(0), 1, gamma=0.5)
            >>> batch.target(jnp.array([jnp.nan])).tolist()
            [2.0]
        """
        if self.discount is None:
            raise ValueError("This batch has no discount: pass gamma=0.99 when you read it.")
        value, reward = jnp.asarray(next_value), jnp.asarray(self.reward)
        if value.shape != reward.shape:
            raise ValueError(
                f"next_value has shape {value.shape}, expected reward's {reward.shape}. Squeeze a "
                f"critic's last axis, or use jax.vmap(batch.target) for an ensemble."
            )
        with jax.numpy_dtype_promotion("standard"):  # a critic may well run in bfloat16
            return reward + self.discount * jnp.where(self.discount == 0, 0, value)


class Sequence(WithOptionalDiscount):
    """Windows of consecutive steps, time-major and so ready for `lax.scan` and the estimators.

    `start`, `weight` and `probability` have the batch's shape. The other fields are per step,
    `[burn_in + length, *batch, ...]`, and invalid steps hold zeros.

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
        discount: As added, and so without gamma; None if the buffer's steps have none.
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
    discount: ArrayOrNone = None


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


class ItemSequence(struct.PyTreeNode):
    """Windows of a ring's consecutive items, time-major as in `Sequence`.

    Attributes:
        data: The example's structure, with leaves `[burn_in + length, *batch, ...]`.
        valid: `[burn_in + length, *batch]`; false, with zeros in `data`, for a step not held.
        index: Names each step; dead where it is invalid.
        start: The index that was asked for, which is at position `burn_in`.
        weight: As in `Draw`; None when read from a bare `Index`.
        probability: As in `Draw`; None when read from a bare `Index`.
    """

    data: PyTree
    valid: jax.Array
    index: Index
    start: Index
    weight: ArrayOrNone
    probability: ArrayOrNone


class Location(struct.PyTreeNode):
    """Where transitions are in their episodes and streams. Every field has the index's shape.

    Attributes:
        env: The number of its environment.
        step: Its number in its episode, from 0, even if the earlier steps are no longer held.
        remaining: How many later steps of that episode are held.
        age: How many newer transitions its environment holds.
        finished: The episode has ended, by a flag or a break.
        valid: False for a dead index, where the other fields are 0.
    """

    env: jax.Array
    step: jax.Array
    remaining: jax.Array
    age: jax.Array
    finished: jax.Array
    valid: jax.Array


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
        refused: NaN or infinite priorities and discounts, writes with a traced integer out of its
            range, pushes to a full ring, and updates that reached the wrong shard.
    """

    sizes: jax.Array
    starts: jax.Array
    overwritten: jax.Array
    evicted: jax.Array
    breaks: jax.Array
    refused: jax.Array
