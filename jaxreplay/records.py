"""The records that you pass to a buffer and get back from it, such as `Transition` and `Batch`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.aliases import ArrayLike, ArrayOrNone, Leaf, PyTree, Subscript
from jaxreplay.optional_discount import WithOptionalDiscount


class Transition(WithOptionalDiscount):
    """One step of an environment: `action`, taken at `obs`, gave `reward` and led to `next_obs`.

    The shapes below are those of a single step. `add` takes a leading `[num_envs]` axis on every
    leaf, and `extend` takes `[time, num_envs]`.

    Attributes:
        obs: The observation, which can be any pytree of arrays. For a buffer with a `FrameStack`,
            this is a single frame.
        action: The action, which can be any pytree of arrays.
        reward: A scalar, or an array for several agents or objectives.
        terminated: Whether the episode reached a terminal state, so that no value is bootstrapped.
            If both flags are set, the step counts as terminated.
        truncated: Whether the episode was cut short, for example by a time limit. The value of
            `next_obs` is still bootstrapped.
        next_obs: The observation that the action led to. At the end of an episode this must be the
            final observation, and not the first observation after the reset.
        extras: Any other pytree to store with the step, such as log-probabilities.
        discount: An optional factor that multiplies gamma for this step without ending the episode.
            For example, use 0 for an agent that died, or -1 when the turn passes to the opponent.
            It must be finite, and be a scalar or have the shape of `reward`. If the buffer's
            example has a discount then every step needs one, and otherwise no step may have one.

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


class MaskedTransition(Transition):
    """The `Transition` of an adapter whose environments spend some of their steps on a reset.

    `mask` is false for such a step. It is a leaf of the pytree, so that it stays with the step when
    the user adds extras or stacks steps, and no write can store the step by mistake.
    `replace(mask=None)` returns a plain `Transition`.
    """

    mask: Leaf = None

    def replace(self, **updates: Any) -> Any:
        fields = vars(self) | updates
        mask = fields.pop("mask")
        return Transition(**fields) if mask is None else MaskedTransition(**fields, mask=mask)


class Index(struct.PyTreeNode):
    """A batch of references to stored transitions, which you use to read or update them later.

    Each entry of an index, called a row, refers to one transition and not to a position in memory.
    When that transition is overwritten or removed, the row becomes stale. Reading at a stale row
    gives `valid=False`, and an update at a stale row is ignored. An invalid row, which refers to no
    transition at all, behaves in the same way.

    An `Index` is a pytree of private arrays that all have the batch's shape, so you can reshape and
    concatenate indices with `jax.tree.map`. `index[...]` selects rows as it does for an array, and
    gives an invalid index for a position that is out of range. `a == b` compares two indices of the
    same shape row by row. A row is equal if both refer to the same transition, or both are invalid.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, 3), jnp.array([5, 6, 7]))
        >>> jrp.items(ring, jrp.peek(ring).index[::-2]).data.tolist()
        [7, 5]
    """

    _env: jax.Array
    _slot: jax.Array  # the position in the environment's circular array, or -1 if invalid
    # How many times the environment's circular array had wrapped around when the transition was
    # written. If a newer transition overwrites the same position, its count is higher, which shows
    # that this index is out of date.
    _lap: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch of transitions that this index refers to."""
        return self._slot.shape

    def where(self, condition: ArrayLike, other: Draw | Index | None = None) -> Index:
        """Keeps the rows of this index where `condition` is true, and replaces the other rows.

        Without `other`, the replaced rows refer to no transition, so functions such as
        `update_priorities` ignore them. Use that to update only part of a batch.

        Args:
            condition: Booleans with the shape of this index, or a scalar.
            other: The `Index` or `Draw` that supplies the replaced rows. It must come from the same
                buffer, and have the shape of this index or the shape `()`.

        Returns:
            An `Index` with the same shape as this index.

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
        env, slot, generation = (
            jnp.asarray(x).at[rows] for x in (self._env, self._slot, self._lap)
        )
        # If `rows` asks for an entry that does not exist, set its `_slot` to -1, which marks it as
        # invalid. By default, JAX would silently return the nearest entry instead.
        return Index(env.get(), slot.get(mode="fill", fill_value=-1), generation.get())

    # Forbid `for x in index`. Python would call `__getitem__` with 0, 1, 2, ... until it raised
    # IndexError. It never does, so the loop would not end.
    __iter__ = None

    def __eq__(self, other: object) -> jax.Array:  # type: ignore[override]
        if not isinstance(other, Index):
            return NotImplemented
        if self.shape != other.shape and self.shape and other.shape:
            raise ValueError(
                f"Cannot compare indices of shapes {self.shape} and {other.shape}. They must have "
                f"the same shape, or one must have the shape ()."
            )
        same_place = (self._env == other._env) & (self._lap == other._lap)
        return (self._slot == other._slot) & (same_place | (self._slot < 0))

    def __ne__(self, other: object) -> jax.Array:  # type: ignore[override]
        return ~(self == other) if isinstance(other, Index) else NotImplemented


class Draw(struct.PyTreeNode):
    """The transitions that a sampler such as `draw` chose, with their importance weights.

    Pass a `Draw` to a function such as `transitions` or `sequences` to read the data. Every field
    has the batch's shape.

    Attributes:
        index: An `Index` that refers to the chosen transitions.
        valid: False in rows for which there was nothing to sample.
        weight: The importance weight, to multiply the row's loss by. It is 0 in invalid rows.
        probability: The probability that a single draw picks this transition, or 0 in invalid rows.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, 8), jnp.array([5, 6]))
        >>> drawn = jrp.draw(ring, jax.random.key(0), 3)
        >>> drawn.index.shape, drawn.probability.tolist()
        ((3,), [0.5, 0.5, 0.5])
    """

    index: Index
    valid: jax.Array
    weight: jax.Array
    probability: jax.Array


class Batch(struct.PyTreeNode):
    """A batch of one-step or n-step transitions, as `sample` and `transitions` return it.

    Every array has the shape `[*batch, ...]`. One entry of the batch is called a row, and covers up
    to `n_step` consecutive steps. Rows with `valid=False` contain zeros. The TD target is
    `batch.target(value(batch.next_obs))`.

    Attributes:
        obs: The observation at the first step. It is a stack if the buffer has a `FrameStack`.
        action: The action at the first step.
        reward: The discounted sum of the rewards of all the steps in the row.
        discount: The factor for the value of `next_obs`, with the shape of `reward`. It is 0 if the
            episode terminated. Otherwise it is `gamma ** steps`, times any `Transition.discount` of
            those steps. It is None if you did not pass `gamma`.
        terminated: Whether the row's last step terminated the episode.
        truncated: Whether the row's last step was truncated. It is also true if the environment was
            reset after that step without either flag being set.
        steps: The number of steps in the row. It is less than `n_step` if the row reached the end
            of its episode or the newest stored step.
        next_obs: The observation after the last step.
        extras: The extras of the first step.
        index: An `Index` that refers to the first step, for calls such as `update_priorities`.
        valid: False in rows that contain no transition, as when the buffer is empty.
        weight: The importance weight, to multiply the row's loss by. It is 0 in invalid rows. It is
            None if you read at an `Index` instead of a `Draw`.
        probability: The probability that a single draw picks this transition. It is None if you
            read at an `Index` instead of a `Draw`.

    Example:
        >>> step = jrp.Transition(jnp.zeros(3), 0, 1.0, False, False, jnp.ones(3))
        >>> batch = jrp.sample(jrp.add(jrp.init(step, 8), step), jax.random.key(0), 2, gamma=0.5)
        >>> batch.obs.shape, batch.reward.tolist(), batch.discount.tolist()
        ((2, 3), [1.0, 1.0], [0.5, 0.5])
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
        """Returns the TD target, `reward + discount * next_value`.

        Where `discount` is 0, `next_value` is ignored even if it is NaN. The batch must have been
        read with `gamma`.

        Args:
            next_value: The value of `next_obs`, with exactly the shape of `reward`. For the values
                of an ensemble, use `jax.vmap(batch.target)`.

        Returns:
            An array with the shape of `reward`. It has the dtype of `reward`, unless the dtype of
            `next_value` is wider.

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
        # Allow mixed dtypes even in JAX's strict mode, because `next_value` may be bfloat16.
        with jax.numpy_dtype_promotion("standard"):
            return reward + self.discount * jnp.where(self.discount == 0, 0, value)


class Sequence(WithOptionalDiscount):
    """A batch of sequences of consecutive steps, as `sample_sequences` and `sequences` return it.

    Time is the first axis, so you can pass the fields to `lax.scan` or `compute_gae`. `start`,
    `weight` and `probability` have one entry for each sequence, with the shape `[*batch]`. The
    other fields have the shape `[burn_in + length, *batch, ...]`, and contain zeros at invalid
    steps.

    Attributes:
        obs: Each step's observation. It is a stack if the buffer has a `FrameStack`.
        action: Each step's action.
        reward: Each step's own reward, without discounting.
        terminated: Whether the step terminated its episode.
        truncated: Whether the step was truncated. It is also true if the environment was reset
            after the step without either flag being set.
        next_obs: The observation after each step. At an episode's end it is the final observation.
        extras: Each step's extras, including any changes by `update_extras`.
        is_first: Whether the step begins an episode. Reset a recurrent state before such a step.
        valid: False for a step that is not stored. Unless you pass `cross_episodes=True`, it is
            also false for a step of another episode.
        index: An `Index` that refers to each step. It is invalid where `valid` is false.
        start: An `Index` that refers to each sequence's first step after the burn-in, which is the
            step that was sampled. Pass it to `update_priorities`.
        weight: The sequence's importance weight, or None if you read at an `Index`, not a `Draw`.
        probability: The probability that a single draw picks this sequence, or None if you read at
            an `Index`.
        discount: Each step's `Transition.discount`, which does not include gamma. It is None if the
            buffer stores no discounts.

    Example:
        >>> step = jrp.Transition(jnp.zeros(3), 0, 1.0, False, False, jnp.ones(3))
        >>> buffer = jrp.add(jrp.init(step, 8), step)
        >>> sequence = jrp.sample_sequences(buffer, jax.random.key(0), 4, length=2)
        >>> sequence.obs.shape, sequence.valid[:, 0].tolist()
        ((2, 4, 3), [True, False])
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
    """A batch of stored data, in the same form in which you added it.

    An item is the pytree that you added to a ring, or the `Transition` that you added to a buffer.
    `items`, `peek` and `pop` return `Items`, and so does `sample` for a ring. Every leaf has the
    shape `[*valid.shape, ...]`.

    Attributes:
        data: The items, with the structure of the example. Invalid rows contain zeros.
        index: An `Index` that refers to each item.
        valid: False in rows that contain no item.
        weight: The importance weight, if the items were sampled at random. It is None after `peek`,
            `pop`, or a read at an `Index`.
        probability: The probability that a single draw picks this item. It is None whenever
            `weight` is None.

    Example:
        >>> items = jrp.peek(jrp.extend(jrp.init_ring(0, 3), jnp.array([5, 6])))
        >>> items.data.tolist(), items.valid.tolist()
        ([5, 6, 0], [True, True, False])
    """

    data: PyTree
    index: Index
    valid: jax.Array
    weight: ArrayOrNone
    probability: ArrayOrNone


class ItemSequence(struct.PyTreeNode):
    """A batch of sequences of consecutive items from a ring, with time as the first axis.

    `sample_sequences` and `sequences` return this for a ring. `start`, `weight` and `probability`
    have the shape `[*batch]`.

    Attributes:
        data: The items, with the structure of the example. Each leaf has the shape
            `[burn_in + length, *batch, ...]`, and contains zeros at invalid steps.
        valid: Booleans of shape `[burn_in + length, *batch]`, false for a step that is not stored.
        index: An `Index` that refers to each step. It is invalid where `valid` is false.
        start: An `Index` that refers to each sequence's first step after the burn-in, which is the
            step that was sampled. Pass it to `update_priorities`.
        weight: The sequence's importance weight, or None if you read at an `Index`, not a `Draw`.
        probability: The probability that a single draw picks this sequence, or None if you read at
            an `Index`.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, 3), jnp.array([5, 6, 7]))
        >>> sequence = jrp.sequences(ring, jrp.peek(ring).index[1], 3)
        >>> sequence.data.tolist(), sequence.valid.tolist()
        ([6, 7, 0], [True, True, False])
    """

    data: PyTree
    valid: jax.Array
    index: Index
    start: Index
    weight: ArrayOrNone
    probability: ArrayOrNone


class Location(struct.PyTreeNode):
    """The position of transitions in their environments and episodes, as `locate` returns it.

    Every field has the shape of the index that you passed to `locate`.

    Attributes:
        env: The number of the environment that the transition came from.
        step: The transition's step number in its episode, counted from 0. Earlier steps count even
            if they have been overwritten.
        remaining: The number of later steps of the same episode that are stored.
        age: The number of newer transitions that are stored for the same environment.
        finished: Whether the episode has ended, by termination, by truncation, or by a reset for
            which neither flag was set. It is false in a part of an episode that `resize` cut short.
        valid: False if the index refers to no stored transition, for example because the transition
            was overwritten. The other fields are then 0.

    Example:
        >>> t, zeros = jnp.arange(3), jnp.zeros(3, int)
        >>> buffer = jrp.init(jrp.Transition(0, 0, 0.0, False, False, 0), 3)
        >>> buffer = jrp.extend(buffer, jrp.Transition(t, zeros, zeros, zeros, zeros, t + 1))
        >>> location = jrp.locate(buffer, jrp.peek(buffer).index)
        >>> location.step.tolist(), location.remaining.tolist()
        ([0, 1, 2], [2, 1, 0])
    """

    env: jax.Array
    step: jax.Array
    remaining: jax.Array
    age: jax.Array
    finished: jax.Array
    valid: jax.Array


class Stats(struct.PyTreeNode):
    """The current sizes of a buffer, ring or pool, and counts of events since it was created.

    `stats` returns this record. The four event counts are scalars that cover all environments. They
    are kept in 64 bits and are reported as floats, so they cannot overflow. In float32 they are
    exact up to 2**24, and have seven correct digits beyond that.

    Attributes:
        sizes: The number of transitions that each environment stores, as int32 with the shape
            `[num_envs]`. Without `num_envs`, the shape is `[1]`.
        starts: The number of transitions in each environment that the buffer's `Starts` allows to
            be sampled. It equals `sizes` if the buffer has no `Starts`.
        overwritten: The number of transitions that a newer one replaced in a full environment.
        evicted: The number of transitions that were removed early to make space for observations,
            because episodes were shorter than `min_episode_length`. For a pool, it is the number
            of new items that the pool's rule dropped instead of storing them.
        breaks: The number of unflagged resets. An unflagged reset is a step whose `obs` differs
            from the previous `next_obs`, although the previous step did not end its episode.
        refused: The number of inputs that were rejected. These are NaN or infinite priorities and
            discounts, NaN scores, steps added under `jit` with an integer that does not fit its
            stored dtype, and pushes to a full ring. In a buffer that is divided among devices, an
            update is also rejected if it reaches a device that does not store its transition.

    Example:
        >>> stats = jrp.stats(jrp.extend(jrp.init_ring(0, capacity=3), jnp.arange(5)))
        >>> stats.sizes.tolist(), int(stats.overwritten)
        ([3], 2)
    """

    sizes: jax.Array
    starts: jax.Array
    overwritten: jax.Array
    evicted: jax.Array
    breaks: jax.Array
    refused: jax.Array
