"""Gymnasium's environments, single or vectorized."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.checks.packages import require
from jaxreplay.envs.spaces import copy_of, spec_of
from jaxreplay.envs.step import Env, Step
from jaxreplay.records import Transition


class GymnasiumAdapter:
    """Steps a Gymnasium environment, or a vector environment in any autoreset mode.

    It resets whatever has ended, so your loop never has to. Step and reset only through it.

    Attributes:
        env: The environment.
        example: For `init`. To store extras, use `example.replace(extras=...)`.
        num_envs: For `init`: None for a single environment.

    Example:
        >>> import gymnasium
        >>> env = jrp.envs.GymnasiumAdapter(gymnasium.make_vec("CartPole-v1", 2))
        >>> buffer = jrp.init(env.example, 1000, num_envs=env.num_envs)
        >>> obs = env.reset(seed=0)
        >>> obs, transition, mask, info = env.step([0, 1])
        >>> int(jrp.size(jrp.add(buffer, transition, mask=mask, donate=True)))
        2
    """

    def __init__(self, env: Env) -> None:
        gymnasium = require("gymnasium", "gymnasium")
        if not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
            raise TypeError(f"env must be from gymnasium.make or make_vec, got {env!r}.")
        self.env = env
        self.num_envs: int | None = None
        self._obs_space, self._action_space = env.observation_space, env.action_space
        self._mode = "Single"
        if isinstance(env, gymnasium.vector.VectorEnv):
            self.num_envs = env.num_envs
            self._obs_space = env.single_observation_space
            self._action_space = env.single_action_space
            # Some versions share one metadata dict between environments, so it comes second.
            mode = getattr(env.unwrapped, "autoreset_mode", None)
            mode = mode or env.metadata.get("autoreset_mode", "NextStep")
            self._mode = gymnasium.vector.AutoresetMode(mode).value
            if getattr(env.unwrapped, "batch_size", env.num_envs) != env.num_envs:
                raise ValueError("env must step all of its environments at once: drop batch_size.")
        obs = spec_of(self._obs_space)
        self.example = Transition(obs, spec_of(self._action_space), 0.0, False, False, obs)
        self._obs: PyTree = None
        self._resetting = np.zeros(self.num_envs or (), bool)

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> PyTree:
        """Resets the environments, and returns their observations."""
        self._obs = self._copy(self.env.reset(seed=seed, options=options and dict(options))[0])
        self._resetting = self._resetting & ~np.asarray((options or {}).get("reset_mask", True))
        return self._copy(self._obs)

    def step(self, action: PyTree) -> Step:
        """Takes one step. `action` may be of NumPy or JAX arrays, with leaves `[num_envs, ...]`."""
        if self._obs is None:
            raise RuntimeError("Call the adapter's reset before its first step.")
        action = copy_of(self._action_space, action)
        # Scalars go in as scalars, since some environments look actions up in a dict.
        obs, *outcome, info = self.env.step(jax.tree.map(lambda x: x.copy()[()], action))
        obs, (reward, terminated, truncated) = self._copy(obs), map(np.array, outcome)
        next_obs, mask, ended = obs, ~self._resetting, np.logical_or(terminated, truncated)
        if self._mode == "NextStep":
            self._resetting = ended
        elif ended.any() and self._mode == "SameStep":
            next_obs = self._with_rows(obs, ended, lambda row: self._copy(info["final_obs"][row]))
        elif ended.any() and self._mode == "Disabled":
            fresh = self._copy(self.env.reset(options={"reset_mask": ended.copy()})[0])
            obs = self._with_rows(obs, ended, lambda row: jax.tree.map(lambda x: x[row], fresh))
        elif ended.any():
            obs = self._copy(self.env.reset()[0])
        transition = Transition(self._obs, action, reward, terminated, truncated, next_obs)
        self._obs = obs
        return Step(self._copy(obs), transition, mask, info)

    def _copy(self, obs: Any) -> PyTree:
        return copy_of(self._obs_space, obs)

    def _with_rows(self, obs: PyTree, rows: np.ndarray, replacement: Any) -> PyTree:
        obs = self._copy(obs)
        for row in np.flatnonzero(rows):
            for leaf, new in zip(*map(jax.tree.leaves, (obs, replacement(row))), strict=True):
                leaf[row] = new
        return obs
