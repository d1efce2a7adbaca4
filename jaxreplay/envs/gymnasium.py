"""Gymnasium's environments, single or vectorized."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.checks.packages import require
from jaxreplay.envs import autoreset
from jaxreplay.envs.autoreset import DISABLED, NEXT_STEP, SAME_STEP
from jaxreplay.envs.spaces import as_action, copy_of, map_space, spec_of
from jaxreplay.envs.step import Env, Step
from jaxreplay.records import Transition


class GymnasiumAdapter:
    """Steps a Gymnasium environment, or a vector environment in any autoreset mode.

    It resets whatever has ended, so your loop never has to. Step and reset only through it.

    Args:
        env: From `gymnasium.make` or `make_vec`, with any wrappers.
        autoreset_mode: How a vector environment resets: "NextStep", "SameStep" or "Disabled". By
            default what it declares; if nothing, there is a warning. A step that shows another
            mode raises.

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

    def __init__(self, env: Env, *, autoreset_mode: str | enum.Enum | None = None) -> None:
        gymnasium = require("gymnasium", "gymnasium")
        if not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
            raise TypeError(f"env must be from gymnasium.make or make_vec, got {env!r}.")
        self.env = env
        self.num_envs: int | None = None
        self._obs_space, self._action_space = env.observation_space, env.action_space
        self._mode, self._declared = "", True
        if isinstance(env, gymnasium.vector.VectorEnv):
            self.num_envs = env.num_envs
            self._obs_space = env.single_observation_space
            self._action_space = env.single_action_space
            self._mode, self._declared = autoreset.find_mode(env, autoreset_mode)
            if getattr(env.unwrapped, "batch_size", env.num_envs) != env.num_envs:
                raise ValueError("env must step all of its environments at once: drop batch_size.")
        elif autoreset_mode is not None:
            raise ValueError("autoreset_mode is for vector environments, and env is a single one.")
        obs = spec_of(self._obs_space)
        self.example = Transition(obs, spec_of(self._action_space), 0.0, False, False, obs)
        self._obs: PyTree = None
        self._resetting = np.zeros(self.num_envs or (), bool)  # on their next step
        self._is_sync = isinstance(env.unwrapped, gymnasium.vector.SyncVectorEnv)
        self._is_async = isinstance(env.unwrapped, gymnasium.vector.AsyncVectorEnv)
        self._may_reuse_arrays = self._is_async
        self._game_starts: Any = None

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> PyTree:
        """Resets the environments, and returns their observations."""
        self._obs = self._copy(self.env.reset(seed=seed, options=options and dict(options))[0])
        # Without shared memory, a worker that has just ended resets once more on its next step.
        if not self._is_async or self.env.unwrapped.shared_memory:
            self._resetting = self._resetting & ~reset_mask(options)
        return self._copy(self._obs)

    def step(self, action: PyTree) -> Step:
        """Takes one step. `action` may be of lists or arrays, with leaves `[num_envs, ...]`."""
        if self._obs is None:
            raise RuntimeError("Call the adapter's reset before its first step.")
        action = as_action(self._action_space, action, self._resetting.shape)
        copies = self._is_sync and self._mode == SAME_STEP
        with autoreset.steps_copied(self.env.unwrapped) if copies else contextlib.nullcontext():
            # Scalars go in as scalars, since some environments look actions up in a dict.
            own_obs, *outcome, info = self.env.step(jax.tree.map(lambda x: x.copy()[()], action))
        obs, (reward, terminated, truncated) = self._copy(own_obs), map(np.array, outcome)
        next_obs, ended = obs, np.logical_or(terminated, truncated)
        mask = ~self._spent_on_reset(reward, ended, info)
        if self._mode == NEXT_STEP:
            self._resetting = ended
        if ended.any():
            next_obs, obs = self._final_and_fresh(obs, own_obs, ended, info)
        transition = Transition(self._obs, action, reward, terminated, truncated, next_obs)
        self._obs = obs
        return Step(self._copy(obs), transition, mask, info)

    def _spent_on_reset(self, reward: np.ndarray, ended: np.ndarray, info: Any) -> np.ndarray:
        resetting, last_starts = self._resetting, self._game_starts
        if self._mode != NEXT_STEP:
            return resetting
        # With life_loss_info, ALE ends an episode and plays on. Its frame counts show which it did.
        self._game_starts = _game_starts(self.env.unwrapped, info)
        if not resetting.any():
            return resetting
        if last_starts is not None:
            return resetting & (self._game_starts != last_starts)
        # A reset has no reward, but a wrapper may give it one.
        trusted = self._declared and self.env is not self.env.unwrapped
        rewarded = (reward != 0).reshape(len(ended), -1).any(1) & (not trusted)
        if (resetting & (ended | rewarded)).any():
            raise autoreset.contradiction(
                NEXT_STEP,
                "the step after an episode's end has a reward or a flag, and so was no reset",
                "Pass autoreset_mode='SameStep' or 'Disabled'",
            )
        return resetting

    def _final_and_fresh(
        self, obs: PyTree, own_obs: Any, ended: np.ndarray, info: Any
    ) -> tuple[PyTree, PyTree]:
        """For a step in which episodes ended: where it led, and what the policy acts on next."""
        if self.num_envs is None:
            return obs, self._copy(self.env.reset()[0])
        if self._mode == SAME_STEP:
            return self._with_rows(obs, ended, lambda row: self._final(info, own_obs, row)), obs
        for row in np.flatnonzero(ended).tolist():
            final = autoreset.final_observation(info, row)
            if final is not None and not all(self._equal_to_row(final, obs, row)):
                raise autoreset.contradiction(
                    self._mode,
                    "its info has a final observation, and so it has reset already",
                    "Pass autoreset_mode='SameStep'",
                )
        if self._mode == DISABLED:
            fresh = self._copy(self.env.reset(options={"reset_mask": ended.copy()})[0])
            return obs, self._with_rows(obs, ended, lambda row: _row_of(fresh, row))
        return obs, obs

    def _final(self, info: Any, own_obs: Any, row: int) -> PyTree:
        if (final := autoreset.final_observation(info, row)) is None:
            raise autoreset.contradiction(
                SAME_STEP,
                "an episode ended and info has no 'final_obs' for it",
                "If it resets a step later, pass autoreset_mode='NextStep'",
            )
        pairs = zip(*(jax.tree.leaves(self._view(x)) for x in (final, own_obs)), strict=True)
        overwritten = any(np.may_share_memory(a, b) for a, b in pairs)
        # An episode can also end where the next begins, so a worker's twin is tried, once.
        if self._may_reuse_arrays and any(self._equal_to_row(final, own_obs, row)):
            overwritten = autoreset.reset_overwrites(self.env.unwrapped.env_fns[row])
            self._may_reuse_arrays = overwritten
        if overwritten:
            raise ValueError(
                "env reuses one array for its observations, so its reset has overwritten the final "
                "one. Have it return copies, or make it with autoreset_mode='NextStep'."
            )
        return self._copy(final)

    def _equal_to_row(self, single: Any, batch: Any, row: int) -> list[bool]:
        return autoreset.equal_leaves(self._view(single), _row_of(self._view(batch), row))

    def _copy(self, obs: Any) -> PyTree:
        return copy_of(self._obs_space, obs)

    def _view(self, obs: Any) -> PyTree:
        return map_space(lambda _, leaf: np.asarray(leaf), self._obs_space, obs)

    def _with_rows(self, obs: PyTree, rows: np.ndarray, new: Callable[[int], PyTree]) -> PyTree:
        obs = self._copy(obs)
        for row in np.flatnonzero(rows).tolist():
            for leaf, value in zip(*map(jax.tree.leaves, (obs, new(row))), strict=True):
                leaf[row] = value
        return obs


def reset_mask(options: Mapping[str, Any] | None) -> np.ndarray:
    """Which environments a reset with these options is for."""
    return np.asarray((options or {}).get("reset_mask", True))


def _row_of(batch: PyTree, row: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[row], batch)


def _game_starts(env: Any, info: Any) -> np.ndarray | None:
    """For ALE's vector environment: the frame at which each one's game was last reset."""
    if not hasattr(env, "ale"):
        return None
    infos = [info] if isinstance(info, Mapping) else info
    return np.ravel([each["frame_number"] - each["episode_frame_number"] for each in infos])
