"""The adapter for any environment that is written as pure JAX `reset` and `step` functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.aliases import Key, PyTree
from jaxreplay.checks import arrays, overflow, pytrees, scalars
from jaxreplay.checks.pytrees import path_name
from jaxreplay.envs.step import Step
from jaxreplay.records import Transition


class AdapterState(NamedTuple):
    """The state that `JaxAdapter` passes from one step to the next.

    Every leaf has a leading axis of length `num_envs`, unless `num_envs` is None.
    """

    obs: PyTree
    env_state: PyTree
    steps: jax.Array  # the number of steps taken in the current episode
    episodes: jax.Array  # the number of episodes that have ended


class JaxAdapter:
    """Steps copies of any pure JAX environment, and returns transitions for `add`.

    You provide the `reset` and `step` functions of one environment. When an episode ends, the
    adapter puts the final observation in the transition and resets that environment with a new PRNG
    key. The adapter's methods are pure functions, so they work inside `jit`, `scan` and `vmap`.

    Args:
        reset: A function `reset(key) -> obs, state` for one environment.
        step: A function `step(key, state, action) -> obs, state, reward, terminated, truncated,
            info` for one environment. It must not reset the environment. `terminated` and
            `truncated` must each be a single value.
        action: An example action for one environment, made of arrays or `jax.ShapeDtypeStruct`s.
        num_envs: The number of copies of the environment to step. None means one copy, whose arrays
            have no environment axis.
        max_episode_steps: If given, each episode is truncated after this many steps.
        env_time_limit: Set this to the environment's own time limit, if `step` reports that limit
            as `terminated`. An episode that `step` ends after this many steps or more is then
            `truncated` instead. Unlike `max_episode_steps`, this option does not itself end an
            episode. A real termination on such a step becomes a truncation too, so if your `step`
            can tell the two apart, return the right flags from it instead.
        reset_pool: Set this if resets are expensive. By default, every step computes a reset for
            every environment, and uses it only if the episode ended. With `reset_pool=k`, a step
            computes k resets if any episode ended, and none otherwise. If more than k episodes end
            in the same step, some of the new episodes start from the same state.
        stagger: Whether to spread the environments' time limits over time. Environments that start
            together would otherwise all reach their limit in the same step, again and again. With
            `stagger=True`, the first episode of environment `i` is truncated after
            `ceil(limit * (i + 1) / num_envs)` steps, and later episodes get the full limit. The
            limit is `max_episode_steps` or `env_time_limit`, whichever is lower. You must pass at
            least one of the two, and `num_envs`.

    Attributes:
        example: An example transition to pass to `init`. To store extras, pass
            `example.replace(extras=...)` instead.
        num_envs: The number of environments, to pass to `init`. It is None for a single
            environment, whose arrays have no environment axis.

    Example:
        >>> def step(key, x, action):
        ...     return x + action, x + action, 1.0, x + action > 9, False, {}
        >>> env = jrp.envs.JaxAdapter(lambda key: (0, 0), step, action=0, max_episode_steps=1)
        >>> obs, state = env.reset(jax.random.key(0))
        >>> state, taken = env.step(jax.random.key(1), state, 3)
        >>> int(taken.obs), int(taken.transition.next_obs), bool(taken.transition.truncated)
        (0, 3, True)
    """

    def __init__(
        self,
        reset: Callable[[Key], tuple[PyTree, PyTree]],
        step: Callable[[Key, PyTree, PyTree], tuple[Any, ...]],
        *,
        action: PyTree,
        num_envs: int | None = None,
        max_episode_steps: int | None = None,
        env_time_limit: int | None = None,
        reset_pool: int | None = None,
        stagger: bool = False,
    ) -> None:
        def optional(name: str, value: int | None) -> int | None:
            return None if value is None else scalars.whole_number(name, value)

        self.num_envs = scalars.num_envs(num_envs)
        self._limit = optional("max_episode_steps", max_episode_steps)
        self._env_limit = optional("env_time_limit", env_time_limit)
        self._pool = optional("reset_pool", reset_pool)
        self._first_limits = self._staggered() if scalars.switch("stagger", stagger) else None
        self._env_reset, self._env_step = reset, step
        self._action = arrays.describe("action", action)
        self._actions = pytrees.PytreeChecker("action", self._action)

        def first_step(key: Key, action: PyTree) -> PyTree:
            start = _check_returned("reset", reset(key), "obs, state")
            return start, self._raw_step(key, start[1], action)[:3]

        start, (obs, state, reward) = jax.eval_shape(first_step, jax.random.key(0), self._action)
        self._spec = _common_spec(
            {"obs": start[0], "state": start[1]}, {"obs": obs, "state": state}
        )
        if not isinstance(reward, jax.ShapeDtypeStruct):
            raise TypeError(
                f"step must return the reward as one array, got {reward}. With several agents, "
                f"stack the agents' rewards."
            )
        obs = self._spec["obs"]
        self.example = Transition(obs, self._action, reward, False, False, obs)
        self._reset, self._step = jax.jit(self._reset_all), jax.jit(self._step_all)

    def reset(self, key: Key) -> tuple[PyTree, PyTree]:
        """Starts a new episode in every environment.

        Args:
            key: One PRNG key.

        Returns:
            A pair `(obs, state)`. `obs` is the first observations, with leaves of shape
            `[num_envs, ...]`. `state` is the value to pass to `step`. Your environment's own state
            is `state.env_state`.
        """
        return self._reset(scalars.prng_key(key))

    def step(self, key: Key, state: PyTree, action: PyTree) -> tuple[PyTree, Step]:
        """Takes one step in every environment, and resets the environments whose episode ended.

        Args:
            key: One PRNG key.
            state: The state from `reset` or from the previous `step`.
            action: The actions, with leaves of shape `[num_envs, ...]`. If `num_envs` is None,
                there is no leading axis.

        Returns:
            A pair `(state, step)`, with the next state and a `Step`.
        """
        if not isinstance(state, AdapterState):
            raise TypeError(
                f"state must be from the adapter's reset or step, got {type(state)}. Unpack their "
                f"results as in `obs, state = env.reset(key)` and `state, step = env.step(...)`."
            )
        axes = arrays.Axes.of({"num_envs": self.num_envs})
        return self._step(scalars.prng_key(key), state, self._actions.conform(action, axes))

    def _staggered(self) -> np.ndarray:
        """Returns the time limit of each environment's first episode, for `stagger=True`."""
        limits = [x for x in (self._limit, self._env_limit) if x is not None]
        if not limits or self.num_envs is None:
            missing = "num_envs" if limits else "max_episode_steps or env_time_limit"
            raise ValueError(
                f"stagger=True spreads the time limits of several environments, so it needs "
                f"{missing}."
            )
        shares = min(*limits, scalars.INT32_MAX) * np.arange(1, self.num_envs + 1, dtype=np.int64)
        return (-(-shares // self.num_envs)).astype(np.int32)

    def _reset_all(self, key: Key) -> tuple[PyTree, AdapterState]:
        obs, env_state = self._map_over_envs(self._reset_one, key)
        zeros = jnp.zeros(() if self.num_envs is None else self.num_envs, jnp.int32)
        return obs, AdapterState(obs, env_state, zeros, zeros)

    def _step_all(self, key: Key, state: AdapterState, action: PyTree) -> tuple[AdapterState, Step]:
        step_key, reset_key = jax.random.split(key)
        action = overflow.cast(action, self._action)
        after, reward, terminated, truncated, info = self._map_over_envs(
            self._step_one, step_key, state.env_state, action
        )
        steps = state.steps + 1
        if self._env_limit is not None:
            timed_out = terminated & (steps >= min(self._env_limit, scalars.INT32_MAX))
            terminated, truncated = terminated & ~timed_out, truncated | timed_out
        if self._limit is not None:
            truncated |= steps >= min(self._limit, scalars.INT32_MAX)
        if self._first_limits is not None:
            truncated |= (state.episodes == 0) & (steps >= self._first_limits)
        ended = terminated | truncated
        # Mix the number of finished episodes into the key. Otherwise a caller who passes the same
        # key at every step would get the same start state at every reset.
        reset_key = jax.random.fold_in(reset_key, state.episodes.sum())
        obs, env_state = self._restart(reset_key, ended, after)
        transition = Transition(state.obs, action, reward, terminated, truncated, after[0])
        episodes = state.episodes + ended.astype(jnp.int32)
        state = AdapterState(obs, env_state, jnp.where(ended, 0, steps), episodes)
        return state, Step(obs, transition, jnp.ones_like(ended), info)

    def _restart(self, key: Key, ended: jax.Array, running: PyTree) -> PyTree:
        """Resets the environments where `ended` is True, and returns `(obs, env_state)` for all."""
        if self._pool is None:
            return where_ended(ended, self._map_over_envs(self._reset_one, key), running)
        count = min(self._pool, self.num_envs or 1)

        def from_pool() -> PyTree:
            pool = jax.vmap(self._reset_one)(jax.random.split(key, count))
            pool_index = jnp.cumsum(ended, dtype=jnp.int32).reshape(ended.shape) % count
            return where_ended(ended, jax.tree.map(lambda leaf: leaf[pool_index], pool), running)

        return jax.lax.cond(ended.any(), from_pool, lambda: running)

    def _map_over_envs(self, function: Callable[..., Any], key: Key, *args: PyTree) -> Any:
        """Calls a single-environment function for every environment, each with its own key."""
        if self.num_envs is None:
            return function(key, *args)
        return jax.vmap(function)(jax.random.split(key, self.num_envs), *args)

    def _reset_one(self, key: Key) -> tuple[PyTree, PyTree]:
        return self._cast_to_spec(*self._env_reset(key))

    def _step_one(self, key: Key, state: PyTree, action: PyTree) -> tuple[Any, ...]:
        obs, state, *outcome = self._raw_step(key, state, action)
        return self._cast_to_spec(obs, state), *outcome

    def _raw_step(self, key: Key, state: PyTree, action: PyTree) -> tuple[Any, ...]:
        # Many environments modify their state dict in place. This identity `tree.map` builds new
        # dicts around the same arrays, so that the caller's state is not changed.
        own = jax.tree.map(lambda leaf: leaf, state)
        obs, state, reward, terminated, truncated, info = _check_returned(
            "step",
            self._env_step(key, own, action),
            "obs, state, reward, terminated, truncated, info",
        )
        flags = _as_flag("terminated", terminated), _as_flag("truncated", truncated)
        reward, info = jax.tree.map(jnp.asarray, (reward, info))
        return obs, state, reward, *flags, info

    def _cast_to_spec(self, obs: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        def convert(leaf: Any, spec: jax.ShapeDtypeStruct) -> jax.Array:
            return leaf if scalars.is_key(spec.dtype) else jnp.asarray(leaf, spec.dtype)

        converted = jax.tree.map(convert, {"obs": obs, "state": state}, self._spec)
        return converted["obs"], converted["state"]


def where_ended(ended: jax.Array, fresh: PyTree, running: PyTree) -> PyTree:
    """Applies `jnp.where(ended, fresh, running)` to each array in two pytrees."""

    def choose(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(ended, range(ended.ndim, old.ndim)), new, old)

    return jax.tree.map(choose, fresh, running)


def _check_returned(function: str, values: Any, expected: str) -> tuple[Any, ...]:
    """Returns `values` as a tuple, if it has as many as `expected`, such as "obs, state", names."""
    if not isinstance(values, tuple | list) or len(values) != len(expected.split(",")):
        came = f"{len(values)} values" if isinstance(values, tuple) else type(values).__name__
        raise TypeError(f"{function} must return ({expected}), got {came}.")
    return tuple(values)


def _as_flag(name: str, value: Any) -> jax.Array:
    if len(leaves := jax.tree.leaves(value)) != 1 or jnp.size(leaves[0]) != 1:
        raise ValueError(
            f"step must return {name} as one flag for the whole environment, got shapes "
            f"{jax.tree.map(jnp.shape, value)}. With several agents, return one flag that is set "
            f"when all agents are done."
        )
    return jnp.asarray(leaves[0]).astype(bool).reshape(())


def _common_spec(from_reset: PyTree, from_step: PyTree) -> PyTree:
    """Returns the shapes and dtypes to which the results of both `reset` and `step` are converted.

    Both must have the same dtypes, so that a reset state can replace a running one. The dtypes
    often differ, as when `reset` returns the integer 0 and `step` returns a float. In that case
    JAX's type promotion picks a common dtype, here the float.
    """
    pytrees.check_structure("step's result", from_step, "reset's", from_reset)

    def common(path: Any, first: Any, later: Any) -> jax.ShapeDtypeStruct:
        if first.shape != later.shape:
            raise ValueError(
                f"{path_name(path)} has shape {first.shape} from reset, but {later.shape} from "
                f"step. Make both functions return the same shapes."
            )
        if first.dtype == later.dtype:
            return jax.ShapeDtypeStruct(later.shape, later.dtype)
        with jax.numpy_dtype_promotion("standard"):
            return jax.ShapeDtypeStruct(later.shape, jnp.result_type(first, later))

    return jax.tree_util.tree_map_with_path(common, from_reset, from_step)
