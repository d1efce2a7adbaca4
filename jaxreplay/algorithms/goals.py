"""Goal-conditioned learning: `future` chooses goals, and `relabel` gives them to a batch."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

from jaxreplay.aliases import ArrayLike, Integer, Key, PyTree, Scalar
from jaxreplay.checks import arrays, overflow, pytrees, scalars
from jaxreplay.core.nstep import Horizon, check_horizon, read_transitions, sum_steps
from jaxreplay.core.samplers import deal_rows
from jaxreplay.core.sequences import read_sequences
from jaxreplay.core.validate import as_draw
from jaxreplay.records import Batch, Draw, Index, Transition
from jaxreplay.storage.read import Cursor
from jaxreplay.storage.store import Buffer, check_store, compiled
from jaxreplay.xla.indexing import select
from jaxreplay.xla.random import expand, hashed_below, open_fraction, set_apart
from jaxreplay.xla.sharding import Partition

_STRATEGIES = ("uniform", "final", "geometric")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Hindsight:
    """Four functions that tell `relabel` how goals work in your task.

    Write each function for a single observation or step, without a batch axis.

    Attributes:
        achieved_goal: `achieved_goal(obs)` returns the goal that an observation has reached, such
            as the robot's current position. A goal can be any pytree.
        set_goal: `set_goal(obs, goal)` returns the observation with its desired goal replaced.
        reward: `reward(step)` returns the reward of a `Transition` whose `obs` and `next_obs`
            contain the new goal. The step's other fields have their stored values.
        terminated: `terminated(step)` returns whether the same relabelled step ends the episode. If
            reaching a goal does not end an episode in your task, return `step.terminated`.

    Example:
        >>> task = jrp.Hindsight(
        ...     achieved_goal=lambda obs: obs["at"],
        ...     set_goal=lambda obs, goal: {**obs, "goal": goal},
        ...     reward=lambda step: jnp.where(step.next_obs["at"] == step.obs["goal"], 0.0, -1.0),
        ...     terminated=lambda step: step.terminated)
        >>> task.set_goal({"at": 0, "goal": 9}, task.achieved_goal({"at": 3, "goal": 9}))
        {'at': 0, 'goal': 3}
    """

    achieved_goal: Callable[[PyTree], PyTree]
    set_goal: Callable[[PyTree, PyTree], PyTree]
    reward: Callable[[Transition], ArrayLike]
    terminated: Callable[[Transition], ArrayLike]

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not callable(value):
                raise TypeError(f"Hindsight's {name} must be a function, got {value!r}.")


def future(
    buffer: Buffer,
    key: Key,
    index: Draw | Index,
    *,
    strategy: Literal["uniform", "final", "geometric"] = "uniform",
    gamma: Scalar | None = None,
) -> Index:
    """Chooses, for each index, the same transition or a later one in the same episode.

    Use this function to pick goals for goal-conditioned learning: the goal is the chosen
    transition's `next_obs`. If the episode is still running, its newest stored transition counts as
    its last.

    Args:
        buffer: A buffer from `init`.
        key: One PRNG key.
        index: The transitions to start from, as a `Draw` or an `Index` of any shape.
        strategy: How to choose. `"uniform"` gives the same probability to the starting transition
            and to every later one in its episode. `"final"` takes the episode's last transition.
            `"geometric"` takes the transition `k` steps later with a probability proportional to
            `gamma**k`.
        gamma: The decay of the `"geometric"` strategy, a scalar in [0, 1]. It may be traced.

    Returns:
        An `Index` with the shape of `index`. Where `index` is invalid or stale (its transition is
        no longer stored), the result is invalid.

    Example:
        >>> step, key = jrp.Transition(0, 0, 0.0, False, False, 1), jax.random.key(0)
        >>> buffer = jrp.add(jrp.init(step, 8), step)
        >>> first = jrp.draw(buffer, key, ())
        >>> buffer = jrp.add(buffer, step.replace(obs=1, next_obs=2))
        >>> int(jrp.transitions(buffer, jrp.future(buffer, key, first, strategy="final")).next_obs)
        2
    """
    check_store(buffer, Buffer)
    if strategy not in _STRATEGIES:
        raise ValueError(f"strategy must be one of {_STRATEGIES}, got {strategy!r}.")
    if strategy == "geometric" and gamma is None:
        raise ValueError('strategy="geometric" needs gamma. Pass one, such as gamma=0.99.')
    if gamma is not None:
        if strategy != "geometric":
            raise ValueError(
                f'gamma is used only by strategy="geometric", but the strategy is {strategy!r}. '
                "Leave out gamma, or change the strategy."
            )
        gamma = scalars.scalar("gamma", gamma, maximum=1)
    return _future(buffer, scalars.prng_key(key), as_draw(index).index, gamma, strategy)


def _choose_future(
    buffer: Buffer, key: Key, index: Index, gamma: jax.Array | None, strategy: str
) -> Index:
    """This is `future` without the checks and the jit."""
    key = buffer._shard_axis().own_key(set_apart(key, "future"))
    start = Cursor.at(buffer, index)
    later = remaining = start.remaining()
    if strategy != "final":
        row = jnp.arange(remaining.size, dtype=jnp.uint32).reshape(index.shape)
        later = hashed_below(key, row, remaining + 1)
    if gamma is not None:
        later = jnp.where(gamma < 1, _geometric(key, remaining, gamma.astype(jnp.float32)), later)
    return start.moved(later).index()


_future = compiled(index=Partition.BATCH, returns=Partition.BATCH, static=("strategy",))(
    _choose_future
)


def _geometric(key: Key, last: jax.Array, gamma: jax.Array) -> jax.Array:
    """Draws an integer `k` from 0 to `last`, with a probability proportional to `gamma**k`.

    The probability of a result below `k` is `(1 - gamma**k) / (1 - gamma**(last + 1))`. The code
    sets that expression equal to a uniform random number, solves for `k`, and rounds down.
    """
    fraction = open_fraction(expand(jax.random.bits(key, (2,), jnp.uint32), last.size))
    decay = jnp.log(gamma)
    reach = fraction.reshape(last.shape) * jnp.expm1((last + 1).astype(jnp.float32) * decay)
    return jnp.clip((jnp.log1p(reach) / decay).astype(jnp.int32), 0, last)


def relabel(
    buffer: Buffer,
    key: Key,
    index: Draw | Index,
    hindsight: Hindsight,
    *,
    share: Scalar = 0.8,
    goal: Draw | Index | None = None,
    n_step: Integer = 1,
    max_n_step: int | None = None,
    gamma: Scalar | None = None,
) -> Batch:
    """Reads a batch of transitions and gives some a new goal, for hindsight experience replay.

    Each transition in the batch is called a row. In a relabelled row, the reward and the
    `terminated` flag of every step are recomputed for the new goal. An n-step transition stops at
    the first step that terminates under the new goal. A step that terminated under the original
    goal, but does not under the new goal, is returned as truncated. The other rows are what
    `transitions` would return. The buffer does not change.

    Args:
        buffer: A buffer from `init`.
        key: One PRNG key, which chooses the rows to relabel and their goals.
        index: The transitions to read, as a `Draw` or an `Index` of any shape. The weights and
            probabilities of a `Draw` are passed on to the batch.
        hindsight: A `Hindsight`, which defines goals, rewards and termination for your task.
        share: The fraction of rows to relabel along the last axis of `index`. It lies in [0, 1] and
            may be traced. A fractional number of rows is rounded up or down at random.
        goal: The transitions to take the new goals from, as a `Draw` or an `Index` with the shape
            of `index`. A row's new goal is `hindsight.achieved_goal(next_obs)` of its `goal`
            transition. By default, that transition is chosen uniformly from the rest of the row's
            episode, as `future` does. A row is not relabelled if its `goal` transition is not
            stored.
        n_step: The largest number of steps to combine into each transition. It is static unless you
            pass `max_n_step`.
        max_n_step: A static upper bound on `n_step`, which allows `n_step` to be traced.
        gamma: The discount factor. You must pass it to read more than one step.

    Returns:
        A `Batch` whose leaves have the shape `[*index.shape, ...]`.

    Example:
        >>> task = jrp.Hindsight(
        ...     achieved_goal=lambda obs: obs["at"],
        ...     set_goal=lambda obs, goal: {**obs, "goal": goal},
        ...     reward=lambda step: jnp.where(step.next_obs["at"] == step.obs["goal"], 0.0, -1.0),
        ...     terminated=lambda step: step.next_obs["at"] == step.obs["goal"])
        >>> miss = jrp.Transition({"at": 0, "goal": 9}, 0, -1.0, False, False, {"at": 1, "goal": 9})
        >>> buffer, key = jrp.add(jrp.init(miss, 8), miss), jax.random.key(0)
        >>> batch = jrp.relabel(buffer, key, jrp.draw(buffer, key, 2), task, share=0.5, gamma=0.5)
        >>> sorted(zip(batch.obs["goal"].tolist(), batch.reward.tolist(), batch.discount.tolist()))
        [(1, 0.0, 0.0), (9, -1.0, 0.5)]
    """
    check_store(buffer, Buffer)
    key, drawn = scalars.prng_key(key), as_draw(index)
    if not isinstance(hindsight, Hindsight):
        raise TypeError(f"hindsight must be a Hindsight, got {type(hindsight).__name__}.")
    goal = None if goal is None else as_draw(goal, "goal").index
    if goal is not None and goal.shape != drawn.index.shape:
        raise ValueError(f"goal has shape {goal.shape}, expected index's {drawn.index.shape}.")
    horizon = check_horizon(buffer, n_step, max_n_step, gamma)
    share = scalars.scalar("share", share, maximum=1)
    return _relabel(buffer, key, drawn, hindsight, share, goal, horizon)


@compiled(drawn=Partition.BATCH, goal=Partition.BATCH, returns=Partition.BATCH)
def _relabel(
    buffer: Buffer,
    key: Key,
    drawn: Draw,
    hindsight: Hindsight,
    share: jax.Array,
    goal: Index | None,
    horizon: Horizon,
) -> Batch:
    shape, share = drawn.index.shape, share.astype(jnp.float32)
    rows_key, goal_key = jax.random.split(buffer._shard_axis().own_key(key))
    if goal is None:
        goal = _choose_future(buffer, goal_key, drawn.index, None, "uniform")
    reached = read_transitions(buffer, as_draw(goal), Horizon(max_steps=1))
    window = read_sequences(buffer, drawn, horizon.max_steps, 0, False)
    stored = Transition(**{name: getattr(window, name) for name in Transition.__dataclass_fields__})

    # Only a fraction `share` of the batch gets a new goal, but shapes must be static under `jit`.
    # So relabel the whole batch here, and use `picked` below to choose between new and stored
    # steps.
    relabel_rows, rows = jax.vmap(functools.partial(_relabel_step, hindsight)), math.prod(shape)
    relabelled = jax.vmap(relabel_rows, (0, None))(
        jax.tree.map(lambda x: x.reshape(len(x), rows, *x.shape[1 + len(shape) :]), stored),
        jax.tree.map(lambda x: x.reshape(rows, *x.shape[len(shape) :]), reached.next_obs),
    )
    picked = deal_rows(rows_key, shape, jnp.stack([share, 1 - share])) == 0
    changed = window.valid & (picked & reached.valid)[None]
    steps = jax.tree.map(
        lambda new, old: select(changed, new.reshape(old.shape), old), relabelled, stored
    )

    outcome = sum_steps(window.valid, steps, horizon)
    first, last = jax.tree.map(lambda x: x[0], steps), jnp.maximum(outcome["steps"] - 1, 0)
    return Batch(
        obs=first.obs,
        action=first.action,
        next_obs=jax.tree.map(lambda x: _at_step(x, last), steps.next_obs),
        extras=first.extras,
        index=window.start,
        valid=window.valid[0],
        weight=window.weight,
        probability=window.probability,
        **outcome,
    )


def _relabel_step(hindsight: Hindsight, step: Transition, reached: PyTree) -> Transition:
    """Returns `step` with the goal that `reached` achieved, and that goal's reward and flags."""

    def conform(name: str, value: PyTree, stored: PyTree) -> PyTree:
        spec = arrays.describe(name, stored)
        return overflow.cast(pytrees.conform(name, value, spec, arrays.Axes(hints=False)), spec)

    goal = hindsight.achieved_goal(reached)
    # The user's `set_goal` may modify a dict in place. The identity `jax.tree.map` gives it new
    # dicts with the same arrays, so that `step` is not changed.
    obs, next_obs = (
        conform("set_goal(obs, goal)", hindsight.set_goal(jax.tree.map(lambda x: x, o), goal), o)
        for o in (step.obs, step.next_obs)
    )
    step = step.replace(obs=obs, next_obs=next_obs)
    flag = arrays.flags("terminated(step)", hindsight.terminated(step))
    terminated = conform("terminated(step)", flag, step.terminated)
    return step.replace(
        reward=conform("reward(step)", hindsight.reward(step), step.reward),
        terminated=terminated,
        truncated=step.truncated | (step.terminated & ~terminated),
    )


def _at_step(values: jax.Array, step: jax.Array) -> jax.Array:
    """Returns `values[step[i], i]` for each `i` of a batch."""
    step = jnp.expand_dims(step[None], range(step.ndim + 1, values.ndim))
    return jnp.take_along_axis(values, step, axis=0)[0]
