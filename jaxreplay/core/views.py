"""The views, such as `transitions` and `sequences`, which read data at an `Index`.

A view makes no random choices. A sampler, such as `draw`, chooses the index.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any, overload

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.aliases import AnyArray, ArrayLike, Integer, PyTree, Scalar
from jaxreplay.checks import arrays, scalars
from jaxreplay.checks.series import spread
from jaxreplay.core.validate import as_draw
from jaxreplay.records import Batch, Draw, Index, Items, ItemSequence, Location, Sequence
from jaxreplay.storage.read import BufferCursor, Cursor, Ranked
from jaxreplay.storage.store import (
    Buffer,
    Pool,
    Ring,
    Store,
    check_prioritized,
    check_store,
    compiled,
)
from jaxreplay.xla.indexing import select, unstack
from jaxreplay.xla.sharding import Partition

# These fields of a `Sequence` or an `ItemSequence` have one value for each whole sequence, and so
# have no time axis.
PER_SEQUENCE = ("start", "weight", "probability")
_MAX_LENGTH = 2**20


def transitions(
    buffer: Buffer,
    index: Draw | Index,
    *,
    n_step: Integer = 1,
    max_n_step: int | None = None,
    gamma: Scalar | None = None,
) -> Batch:
    """Reads the transition at each index, optionally combining `n_step` steps into one.

    An n-step transition has the first step's observation and action, the discounted sum of the
    steps' rewards, and the last step's `next_obs`. It covers fewer than `n_step` steps if it
    reaches the end of the episode, an unflagged reset, or the environment's newest transition. The
    result's `steps` field gives the number of steps that it covers.

    Args:
        buffer: A buffer from `init`.
        index: A `Draw` or an `Index`, of any shape. A `Draw`'s weights and probabilities are copied
            to the result.
        n_step: The largest number of steps to combine. It is static, unless you give `max_n_step`.
        max_n_step: A static upper bound on `n_step`. Give it to let `n_step` be traced, as in a
            schedule. A traced `n_step` is clipped to between 1 and `max_n_step`, and every call
            costs as much as reading `max_n_step` steps.
        gamma: The discount factor, a scalar in [0, 1]. It may be traced. It is required for more
            than one step. Without it, the result's `discount` is None.

    Returns:
        A `Batch` whose leaves start with the shape of `index`. Where `index` is invalid or stale
        (its transition is no longer stored), the row is zeros with `valid=False`.

    Example:
        >>> step = jrp.Transition(0, 0, 1.0, False, False, 1)
        >>> buffer = jrp.add(jrp.init(step, 8), step)
        >>> first = jrp.draw(buffer, jax.random.key(0), 1)
        >>> buffer = jrp.add(buffer, step.replace(obs=1, next_obs=2))
        >>> batch = jrp.transitions(buffer, first, n_step=3, gamma=0.5)
        >>> batch.steps.item(), batch.reward.item(), batch.discount.item(), batch.next_obs.item()
        (2, 1.5, 0.25, 2)
    """
    check_store(buffer, Buffer)
    horizon = check_horizon(buffer, n_step, max_n_step, gamma)
    return compiled_transitions(buffer, as_draw(index), horizon)


def read_transitions(buffer: Buffer, drawn: Draw, horizon: Horizon) -> Batch:
    """This is `transitions` without the checks and the jit."""
    start = BufferCursor.at(buffer, drawn.index)
    ahead = start.window(0, horizon.most)
    headers, (extras, index) = ahead.header(), start.extras(drawn.index)
    # `sum_steps` finds the end of an episode from `terminated` and `truncated` alone. That is
    # enough: if an environment was reset with neither flag set, `add` marked the step before the
    # reset as truncated.
    outcome = sum_steps(ahead.valid, headers, horizon)
    first = jax.tree.map(lambda leaf: leaf[0], headers)
    return Batch(
        obs=start.obs(first),
        action=start.action(),
        next_obs=start.obs(first, later=outcome["steps"]),
        extras=extras,
        index=index,
        valid=start.valid,
        **outcome,
        **start.weights(drawn),
    )


compiled_transitions = compiled(drawn=Partition.BATCH, returns=Partition.BATCH)(read_transitions)


class Horizon(struct.PyTreeNode):
    """The options of an n-step transition. `most` steps are read, and `n_step` of them are summed.

    `most` is static. `n_step` may be traced, and is None if all steps are summed.
    """

    most: int = struct.field(pytree_node=False)
    n_step: jax.Array | None = None
    gamma: jax.Array | None = None


def check_horizon(store: Store, n_step: Any, max_n_step: Any, gamma: Any) -> Horizon:
    most, n_step = scalars.horizon(n_step, max_n_step)
    if not store._has_episodes and (most > 1 or n_step is not None or gamma is not None):
        raise ValueError(
            f"A {type(store).__name__.lower()} has no rewards or episodes, so n_step, max_n_step "
            f"and gamma do not apply. Leave them out, or store transitions in a buffer from init."
        )
    if gamma is not None:
        gamma = scalars.scalar("gamma", gamma, maximum=1)
    elif most > 1:
        name = "n_step" if max_n_step is None else "max_n_step"
        raise ValueError(
            f"{name}={most} needs gamma to discount the rewards. Pass one, such as gamma=0.99."
        )
    # An n-step transition comes from one environment, so there is no point in reading more steps
    # than one environment can store.
    return Horizon(min(most, store._capacity_per_env), n_step, gamma)


def sum_steps(stored: jax.Array, steps: Any, horizon: Horizon) -> dict[str, Any]:
    """Combines `steps` into an n-step transition's `steps`, `reward`, `discount` and flags.

    The inputs are `[horizon.most, *batch, ...]`. The sum stops after `n_step` steps, at the end of
    the episode, or at the last step that is `stored`.
    """
    time = jax.lax.broadcasted_iota(jnp.int32, stored.shape, 0)
    last = jnp.where(steps.terminated | steps.truncated, time, len(stored)).min(0, keepdims=True)
    if horizon.n_step is not None:
        last = jnp.minimum(last, jnp.maximum(horizon.n_step, 1) - 1)
    taken = stored & (time <= last)
    count, terminated = taken.sum(0, dtype=jnp.int32), (taken & steps.terminated).any(0)
    ends = {"steps": count, "terminated": terminated, "truncated": (taken & steps.truncated).any(0)}
    if horizon.gamma is None:  # `gamma` is optional only for one step, which needs no sum.
        return {"reward": steps.reward[0], "discount": None, **ends}

    rewards, dtype = select(taken, steps.reward, 0), steps.reward.dtype
    # The gradient of `gamma**0` is NaN at gamma = 0, so that power is computed as `1**0`.
    exponent = jnp.arange(len(stored) + 1, dtype=dtype)
    powers = jnp.where(exponent == 0, 1, horizon.gamma.astype(dtype)) ** exponent
    discount = spread(jnp.where(terminated | (count == 0), 0, powers[count]), rewards[0])
    if steps.discount is not None:
        step_discounts = unstack(spread(select(taken, steps.discount, 1), rewards))
        # `factors[k]` is the product of the discounts of the steps before step k, and `product`
        # covers all steps. A Python loop computes them, because `jnp.cumprod` would launch extra
        # kernels on a GPU.
        *earlier, product = itertools.accumulate(
            step_discounts, operator.mul, initial=jnp.ones_like(discount)
        )
        factors = jnp.stack(earlier)
        # After a discount of 0, as when one agent dies, later rewards must not count. `where`
        # removes them, because multiplying by 0 would not remove a NaN.
        rewards, discount = factors * jnp.where(factors == 0, 0, rewards), product * discount
    reward = (spread(powers[:-1], rewards) * rewards).sum(0)
    return {"reward": reward, "discount": discount, **ends}


@overload
def sequences(
    buffer: Buffer,
    index: Draw | Index,
    length: int,
    *,
    burn_in: int = 0,
    cross_episodes: bool = False,
) -> Sequence: ...
@overload
def sequences(
    buffer: Ring,
    index: Draw | Index,
    length: int,
    *,
    burn_in: int = 0,
    cross_episodes: bool = False,
) -> ItemSequence: ...
def sequences(
    buffer: Buffer | Ring,
    index: Draw | Index,
    length: int,
    *,
    burn_in: int = 0,
    cross_episodes: bool = False,
) -> Sequence | ItemSequence:
    """Reads a sequence of consecutive steps at each index, with time as the first axis.

    Each sequence has `burn_in` steps before the index, followed by `length` steps that begin at the
    index. A step that is not stored is returned as zeros with `valid=False`. So is a step of
    another episode, unless you pass `cross_episodes=True`. To draw only complete sequences, make
    the buffer with a `Starts`. To draw and read in one call, use `sample_sequences`.

    Args:
        buffer: A buffer from `init`, or a ring from `init_ring`.
        index: A `Draw` or an `Index`, of any shape. A `Draw`'s weights and probabilities are copied
            to the result.
        length: The number of steps from the index on, including the step at the index. It is
            static.
        burn_in: The number of steps before the index, for warming up a recurrent state. It is
            static, and `burn_in + length` may be at most 2**20.
        cross_episodes: Whether a sequence continues into other episodes. The result's `is_first`
            marks where each episode begins. A ring has no episodes, so its sequences are limited
            only by what is stored.

    Returns:
        A `Sequence`, or an `ItemSequence` for a ring. Leaves that have a value for each step have
        the shape `[burn_in + length, *index.shape, ...]`.

    Example:
        >>> step = jrp.Transition(1, 0, 1.0, False, False, 2)
        >>> buffer = jrp.add(jrp.init(step, 8), step)
        >>> first = jrp.draw(buffer, jax.random.key(0), ())
        >>> buffer = jrp.add(buffer, step.replace(obs=2, terminated=True, next_obs=3))
        >>> buffer = jrp.add(buffer, step.replace(obs=7, next_obs=8))
        >>> window = jrp.sequences(buffer, first, 3)
        >>> window.obs.tolist(), window.valid.tolist()
        ([1, 2, 0], [True, True, False])
        >>> jrp.sequences(buffer, first, 3, cross_episodes=True).is_first.tolist()
        [True, False, True]
    """
    check_store(buffer, Buffer | Ring)
    drawn = as_draw(index)
    length, burn_in, cross_episodes = check_window(length, burn_in, cross_episodes)
    if isinstance(buffer, Ring):
        return _ring_sequences(buffer, drawn, length, burn_in)
    return Sequence(**_sequence_fields(buffer, drawn, length, burn_in, cross_episodes))


def check_window(length: Any, burn_in: Any, cross_episodes: Any) -> tuple[int, int, bool]:
    length = scalars.whole_number("length", length)
    burn_in = scalars.whole_number("burn_in", burn_in, minimum=0)
    if burn_in + length > _MAX_LENGTH:
        raise ValueError(
            f"burn_in + length is {burn_in + length:,}, which is past the limit of 2**20 steps. "
            "Read shorter sequences."
        )
    return length, burn_in, scalars.switch("cross_episodes", cross_episodes)


def read_sequences(
    buffer: Buffer, drawn: Draw, length: int, burn_in: int, cross_episodes: bool
) -> Sequence:
    """This is `sequences` for a `Buffer`, without the checks and the jit."""
    start = BufferCursor.at(buffer, drawn.index)
    window = start.window(burn_in, length, fused=True)
    headers = window.header()
    if not cross_episodes:
        # Mark the steps of other episodes as invalid. `time` is a step's offset from the drawn
        # step, and `step` counts from 0 at the start of each episode. Two steps that are k apart
        # are in the same episode exactly when the later one has `step >= k`. During burn-in (`time
        # < 0`), the later of the two is the drawn step.
        time = jax.lax.broadcasted_iota(jnp.int32, window.valid.shape, 0) - burn_in
        step = headers.step
        window = window.only(jnp.where(time < 0, step[burn_in][None] >= -time, step >= time))
    valid, (extras, index, first) = window.valid, window.extras(window.index(), drawn.index)
    return Sequence(
        obs=window.obs(headers),
        action=window.action(),
        reward=select(valid, headers.reward, 0),
        terminated=valid & headers.terminated,
        truncated=valid & headers.truncated,
        next_obs=window.obs(headers, later=1),
        extras=extras,
        is_first=valid & (headers.step == 0),
        valid=valid,
        index=index,
        start=first,
        discount=jax.tree.map(lambda each: select(valid, each, 0), headers.discount),
        **start.weights(drawn),
    )


def _partitions(record: type[Sequence | ItemSequence]) -> dict[str, PyTree]:
    """Says which axis of each field of `record` is divided among the shards."""
    names = record.__dataclass_fields__
    return {
        name: Partition.BATCH if name in PER_SEQUENCE else Partition.BATCH_AFTER_TIME
        for name in names
    }


@compiled(
    drawn=Partition.BATCH,
    returns=_partitions(Sequence),
    static=("length", "burn_in", "cross_episodes"),
)
def _sequence_fields(
    buffer: Buffer, drawn: Draw, length: int, burn_in: int, cross_episodes: bool
) -> dict[str, PyTree]:
    """Returns a `Sequence`'s fields as a dict, which has one structure even without a discount."""
    return {**vars(read_sequences(buffer, drawn, length, burn_in, cross_episodes))}


@compiled(
    drawn=Partition.BATCH,
    returns=ItemSequence(**_partitions(ItemSequence)),
    static=("length", "burn_in"),
)
def _ring_sequences(ring: Ring, drawn: Draw, length: int, burn_in: int) -> ItemSequence:
    start = Cursor.at(ring, drawn.index)
    window = start.window(burn_in, length, fused=True)
    data, index, first = window.items(window.index(), drawn.index)
    return ItemSequence(data, window.valid, index, first, **start.weights(drawn))


def items(buffer: Buffer | Ring | Pool, index: Draw | Index) -> Items:
    """Reads the items or transitions at `index`, exactly as they were added.

    This is the usual way to read from a ring or pool. For a buffer, each item is a one-step
    `Transition` whose observations are single frames, even if the buffer has a frame stack.

    Args:
        buffer: A buffer, ring or pool.
        index: A `Draw` or an `Index`, of any shape. A `Draw`'s weights and probabilities are copied
            to the result.

    Returns:
        An `Items` record whose leaves start with the shape of `index`. Where `index` is invalid or
        stale (its item is no longer stored), the row is zeros with `valid=False`.

    Example:
        >>> ring = jrp.add(jrp.init_ring({"x": 0}, 8), {"x": 7})
        >>> jrp.items(ring, jrp.draw(ring, jax.random.key(0), 2)).data["x"].tolist()
        [7, 7]
    """
    check_store(buffer)
    return compiled_items(buffer, as_draw(index))


def peek(buffer: Buffer | Ring | Pool, count: int | None = None, *, skip: Integer = 0) -> Items:
    """Reads each environment's oldest items or transitions in order, without removing them.

    The result's `data` has the layout that `extend` takes, so you can add it to another buffer.
    A pool's items have no order in time, so for a pool `peek` lists them in an arbitrary order.

    Args:
        buffer: A buffer, ring or pool.
        count: The number of items to read from each environment. It is static. The default is the
            capacity per environment, which reads everything.
        skip: The number of oldest items to skip, for reading a large buffer in parts. It may be
            traced.

    Returns:
        An `Items` record with leaves `[count, num_envs, ...]`, or `[count, ...]` if the buffer was
        made without `num_envs`. Rows after an environment's newest item have `valid=False`.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, capacity=3), jnp.array([5, 6]))
        >>> stored = jrp.peek(ring)
        >>> stored.data.tolist(), stored.valid.tolist()
        ([5, 6, 0], [True, True, False])
    """
    check_store(buffer)
    count = buffer._capacity_per_env if count is None else check_count(buffer, count)
    return _peek(buffer, count, scalars.counter("skip", skip))


def check_count(store: Store, count: Any) -> int:
    count, capacity_per_env = scalars.whole_number("count", count), store._capacity_per_env
    if count > capacity_per_env:
        raise ValueError(
            f"count is {count}, but each environment holds only {capacity_per_env} items. Pass "
            f"a count of at most {capacity_per_env}."
        )
    return count


def read_items(store: Store, drawn: Draw, fused: bool = False) -> Items:
    """This is `items` without the checks and the jit."""
    at = Cursor.at(store, drawn.index, fused=fused)
    return Items(at.as_added(), drawn.index, at.valid, **at.weights(drawn))


def read_oldest(store: Store, count: int, skip: jax.Array | int) -> Items:
    """This is `peek` without the checks and the jit."""
    stored, skip = Ranked(store, drawable=False), jnp.asarray(skip).astype(jnp.int32)
    row, env = jnp.indices((count, len(stored.sizes)), jnp.int32)
    # Result `row` is an environment's item number `row + skip`, counting from the oldest. It is
    # valid if the environment has such an item. The test avoids that sum, which could overflow.
    valid = (row >= -skip) & (row < stored.sizes[env] - skip)
    index = stored.index(env, jnp.where(valid, row + skip, 0), valid)
    if store.num_envs is None:
        index = jax.tree.map(lambda leaf: leaf[:, 0], index)
    return read_items(store, as_draw(index), fused=isinstance(store, Ring))


@compiled(drawn=Partition.BATCH, returns=Partition.BATCH)
def compiled_items(store: Store, drawn: Draw) -> Items:
    return read_items(store, drawn)


_peek = compiled(returns=Partition.ENVS_AFTER_TIME, static=("count",))(read_oldest)


def priorities(buffer: Buffer | Ring | Pool, index: Draw | Index) -> jax.Array:
    """Returns the current priorities of the transitions at `index`.

    The buffer stores only the scaled priority, `max(abs(priority) + epsilon, floor) ** alpha`. This
    function inverts that formula to float32 precision, so some information is lost. A negative
    priority reads as positive. A priority that was raised to meet `floor` reads as the raised
    value. With `alpha=0`, every priority reads as 1. Even so, passing the result to
    `update_priorities` leaves the sampling probabilities unchanged.

    Args:
        buffer: A buffer, ring or pool that was made with `priority=Prioritized(...)`.
        index: A `Draw` or an `Index`, of any shape.

    Returns:
        A float32 array with the shape of `index`. It is 0 where `index` is invalid or stale.

    Example:
        >>> ring = jrp.init_ring(0, 3, priority=jrp.Prioritized(alpha=0.5, epsilon=0.0))
        >>> ring = jrp.extend(ring, jnp.arange(2), priority=jnp.array([4.0, -9.0]))
        >>> jrp.priorities(ring, jrp.peek(ring).index).round(3).tolist()
        [4.0, 9.0, 0.0]
    """
    check_store(buffer)
    check_prioritized(buffer, "read")
    return _priorities(buffer, as_draw(index).index)


@compiled(index=Partition.BATCH, returns=Partition.BATCH)
def _priorities(store: Store, index: Index) -> jax.Array:
    return Cursor.at(store, index).priority()


def locate(buffer: Buffer | Ring, index: Draw | Index) -> Location:
    """Returns each transition's environment, its position in its episode, and its age.

    The fields `remaining` and `finished` need a search that takes O(log capacity) time for each
    row. Under `jax.jit`, the search runs only if you use one of those two fields.

    Args:
        buffer: A buffer from `init`, or a ring from `init_ring`. In a ring, the stored items of one
            environment count as one unfinished episode, so `step` is 0 for the oldest stored item.
        index: A `Draw` or an `Index`, of any shape.

    Returns:
        A `Location` whose fields have the shape of `index`. Where `index` is invalid or stale,
        `valid` is False and the other fields are 0.

    Example:
        >>> t, zeros = jnp.arange(6), jnp.zeros(6, int)
        >>> buffer = jrp.init(jrp.Transition(0, 0, 0.0, False, False, 0), 6)
        >>> buffer = jrp.extend(buffer, jrp.Transition(t, zeros, zeros, t == 3, zeros, t + 1))
        >>> where = jrp.locate(buffer, jrp.peek(buffer).index)
        >>> where.step.tolist(), where.remaining.tolist()
        ([0, 1, 2, 3, 0, 1], [3, 2, 1, 0, 1, 0])
        >>> where.age.tolist(), where.finished.tolist()
        ([5, 4, 3, 2, 1, 0], [True, True, True, True, False, False])
    """
    check_store(buffer, Buffer | Ring)
    return _locate(buffer, as_draw(index).index)


@compiled(index=Partition.BATCH, returns=Partition.BATCH)
def _locate(store: Store, index: Index) -> Location:
    at = Cursor.at(store, index)
    remaining = at.remaining()
    finished = at.moved(remaining).ends_episode()
    return Location(at.env(), at.step(), remaining, at.age(), finished, at.valid)


def shift(
    buffer: Buffer | Ring, index: Draw | Index, steps: ArrayLike, *, clip: bool = False
) -> Index:
    """Returns the index of the transition that comes `steps` steps later in the same episode.

    Negative steps move backwards. If the target step is outside the episode or is not stored, the
    result is an invalid index, which views read as zeros with `valid=False`. Shifting an invalid or
    stale index always gives an invalid index.

    Args:
        buffer: A buffer from `init`, or a ring from `init_ring`. In a ring, all items of one
            environment count as one episode.
        index: The transitions to start from, as a `Draw` or an `Index` of any shape.
        steps: How far to move: one integer, or an integer array with as many axes as `index`. It
            may be traced. Axes of length 1 are broadcast, so `index[None]` with steps of shape
            `[k, 1]` gives a result of shape `[k, batch_size]`. A scalar index takes steps of any
            shape.
        clip: Whether to stop at the episode's first or last stored step, instead of returning an
            invalid index. Clipping takes O(log capacity) time for each row.

    Returns:
        An `Index` whose shape is the shapes of `index` and `steps` broadcast together.

    Example:
        >>> t, zeros = jnp.arange(6), jnp.zeros(6, int)
        >>> buffer = jrp.init(jrp.Transition(0, 0, 0.0, False, False, 0), 6)
        >>> buffer = jrp.extend(buffer, jrp.Transition(t, zeros, zeros, t == 3, zeros, t + 1))
        >>> second, steps = jrp.peek(buffer).index[1], [-2, -1, 2, 3]
        >>> jrp.transitions(buffer, jrp.shift(buffer, second, steps)).valid.tolist()
        [False, True, True, False]
        >>> jrp.transitions(buffer, jrp.shift(buffer, second, steps, clip=True)).obs.tolist()
        [0, 0, 3, 3]
    """
    check_store(buffer, Buffer | Ring)
    index, steps = as_draw(index).index, _check_steps(steps)
    sizes = zip(index.shape, steps.shape, strict=False)
    compatible = len(index.shape) == steps.ndim and all(a == b or 1 in (a, b) for a, b in sizes)
    if index.shape and steps.shape and not compatible:
        raise ValueError(
            f"steps has shape {steps.shape}, expected () or the index's {index.shape}. To shift "
            "each row by several amounts, give index and steps the same number of axes, as in "
            "index[None] and steps[:, None]."
        )
    shape = jnp.broadcast_shapes(index.shape, steps.shape)
    index, steps = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape), (index, steps))
    return _shift(buffer, index, steps, scalars.switch("clip", clip))


def _check_steps(steps: Any) -> AnyArray:
    """Checks that `steps` holds integers, and clips them to the range of int32."""
    array = arrays.as_array("steps", steps)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"steps must be integers, got dtype {array.dtype}. Round them, and convert them with "
            f".astype(int)."
        )
    return scalars.saturated(array)


@compiled(index=Partition.BATCH, steps=Partition.BATCH, returns=Partition.BATCH, static=("clip",))
def _shift(store: Store, index: Index, steps: jax.Array, clip: bool) -> Index:
    at = Cursor.at(store, index)
    if clip:
        return at.moved(jnp.clip(steps, -at.preceding(), at.remaining())).index()
    return at.only(at.reaches(steps)).moved(steps).index()
