"""The adapter for gymnax environments."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.aliases import Key, PyTree
from jaxreplay.checks import scalars
from jaxreplay.checks.packages import require
from jaxreplay.envs.step import Env, Step, own_copy
from jaxreplay.records import Transition


class GymnaxAdapter:
    """Steps copies of a gymnax environment, and returns transitions for `add`.

    `reset` and `step` are pure functions, so they work inside `jit` and `scan`.

    Args:
        env: An environment from `gymnax.make`. It needs gymnax 1.0 or later.
        params: The environment's parameters. The default is `env.default_params`.
        num_envs: The number of copies of the environment to step. None means one copy, whose arrays
            have no environment axis.

    Attributes:
        example: An example transition to pass to `init`. To store extras, pass
            `example.replace(extras=...)` instead.
        num_envs: The number of environments, to pass to `init`. It is None for a single
            environment, whose arrays have no environment axis.

    Example:
        >>> import gymnax
        >>> env = jrp.envs.GymnaxAdapter(*gymnax.make("CartPole-v1"), num_envs=2)
        >>> buffer = jrp.init(env.example, 1000, num_envs=env.num_envs)
        >>> obs, state = env.reset(jax.random.key(0))
        >>> state, step = env.step(jax.random.key(1), state, jnp.array([0, 1]))
        >>> int(jrp.size(jrp.add(buffer, step.transition)))
        2
    """

    def __init__(self, env: Env, params: PyTree = None, *, num_envs: int | None = None) -> None:
        gymnax = require("gymnax", "gymnax")
        if not hasattr(env, "default_params"):
            raise TypeError(
                f"env must be a gymnax environment, got {env!r}. Create the adapter with "
                f"GymnaxAdapter(*gymnax.make(name))."
            )
        self.env, self.params = env, env.default_params if params is None else params
        self.num_envs = scalars.num_envs(num_envs)

        def one_step(key: Key) -> Step:
            action = env.action_space(self.params).sample(key)
            return self._step_one(key, self._reset_one(key)[1], action)[1]

        self.example = jax.eval_shape(one_step, jax.random.key(0)).transition
        if not isinstance(env, gymnax.environments.environment.Environment):
            _check_wrapper(one_step(jax.random.key(0)))

    def reset(self, key: Key) -> tuple[PyTree, PyTree]:
        """Starts a new episode in every environment.

        Args:
            key: One PRNG key.

        Returns:
            A pair `(obs, state)`. `obs` is the first observations, with leaves of shape
            `[num_envs, ...]`. `state` is the value to pass to `step`.
        """
        if self.num_envs is None:
            return self._reset_one(key)
        return jax.vmap(self._reset_one)(jax.random.split(key, self.num_envs))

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
        if self.num_envs is None:
            return self._step_one(key, state, action)
        return jax.vmap(self._step_one)(jax.random.split(key, self.num_envs), state, action)

    def _reset_one(self, key: Key) -> tuple[PyTree, PyTree]:
        obs, inner = self.env.reset(key, self.params)
        return own_copy(obs), (obs, inner)

    def _step_one(self, key: Key, state: PyTree, action: PyTree) -> tuple[PyTree, Step]:
        last_obs, inner = state
        outcome = self.env.step(key, inner, action, self.params)
        if len(outcome) != 6 or "final_observation" not in outcome[-1]:
            raise TypeError(
                f"env.step returned {len(outcome)} values, but it must return six, as in gymnax "
                f"1.0, and its info must contain 'final_observation'. Otherwise the automatic "
                f"reset loses the final observation. Use JaxAdapter with a step function that does "
                f"not reset, which is usually env.step_env."
            )
        obs, inner, reward, terminated, truncated, info = outcome
        final_obs = info["final_observation"]
        transition = Transition(last_obs, action, reward, terminated, truncated, final_obs)
        return (obs, inner), Step(own_copy(obs), transition, jnp.array(True), info)


def _check_wrapper(step: Step) -> None:
    """Raises ValueError if a gymnax wrapper changes `obs` but not `info["final_observation"]`.

    The adapter stores `info["final_observation"]` as `next_obs`, so such a wrapper would make `obs`
    and `next_obs` inconsistent. `step` is a trial step. Unless it ended an episode, the two
    observations must be equal.
    """
    if any(map(scalars.is_traced, jax.tree.leaves(step))):
        return
    obs, final = map(jax.tree.leaves, (step.obs, step.transition.next_obs))
    ended = step.transition.terminated or step.transition.truncated
    alike = [x.shape for x in obs] == [x.shape for x in final]
    if not (alike and (ended or all(map(_close, obs, final)))):
        raise ValueError(
            "env's wrapper changes the observation, but not info['final_observation']. Make the "
            "wrapper change both, or use JaxAdapter with a step function that does not reset."
        )


def _close(a: jax.Array, b: jax.Array) -> bool:
    return np.allclose(a, b, equal_nan=True)
