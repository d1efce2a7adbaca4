"""The adapter for single and vectorized Gymnasium environments."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay.aliases import PyTree, Shape
from jaxreplay.checks.packages import require
from jaxreplay.envs import autoreset
from jaxreplay.envs.autoreset import (
    DISABLED,
    NEXT_STEP,
    SAME_STEP,
    check_supported,
    is_envpool,
    is_functional,
    steps_kept,
)
from jaxreplay.envs.step import Env, Step
from jaxreplay.records import MaskedTransition, Transition


class GymnasiumAdapter:
    """Steps a single or vectorized Gymnasium environment, and returns transitions for `add`.

    The adapter resets each environment whose episode has ended, so your loop does not have to, and
    the loop is the same for every autoreset mode. Call `step` and `reset` only on the adapter,
    because the adapter remembers the last observation.

    Args:
        env: An environment from `gymnasium.make` or `gymnasium.make_vec`, with any wrappers, or
            from `envpool.make_gymnasium`.
        autoreset_mode: How a vector environment resets: "NextStep", "SameStep" or "Disabled". The
            default is the mode that the environment declares. If it declares none, you must pass
            one. `step` raises ValueError if the environment turns out to use another mode.

    Attributes:
        env: The environment that was passed in.
        example: An example transition to pass to `init`. To store extras, pass
            `example.replace(extras=...)` instead.
        num_envs: The number of environments, to pass to `init`. It is None for a single
            environment, whose arrays have no environment axis.

    Example:
        >>> import gymnasium
        >>> env = jrp.envs.GymnasiumAdapter(gymnasium.make_vec("CartPole-v1", 2))
        >>> buffer = jrp.init(env.example, 1000, num_envs=env.num_envs)
        >>> obs = env.reset(seed=0)
        >>> step = env.step([0, 1])
        >>> int(jrp.size(jrp.add(buffer, step.transition, donate=True)))
        2
    """

    def __init__(self, env: Env, *, autoreset_mode: str | enum.Enum | None = None) -> None:
        gymnasium = require("gymnasium", "gymnasium")
        if not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
            raise TypeError(f"env must be from gymnasium.make or make_vec, got {env!r}.")
        self.env = env
        self.num_envs: int | None = None
        self._obs_space, self._action_space = env.observation_space, env.action_space
        self._mode = ""
        if isinstance(env, gymnasium.vector.VectorEnv):
            self.num_envs = env.num_envs
            self._obs_space = env.single_observation_space
            self._action_space = env.single_action_space
            self._mode = autoreset.find_mode(env, autoreset_mode)
            check_supported(env.unwrapped, self._mode)
        elif autoreset_mode is not None:
            raise ValueError(
                "autoreset_mode is only for vector environments, and env is a single environment. "
                "Leave out autoreset_mode."
            )
        obs = spec_of(self._obs_space)
        self.example = Transition(obs, spec_of(self._action_space), 0.0, False, False, obs)
        self._obs: PyTree = None
        # In Gymnasium's "NextStep" mode, the step after an episode's end only resets the
        # environment. This array is True for each environment whose next step will be such a reset.
        self._resetting = np.zeros(self.num_envs or (), bool)
        self._is_sync = isinstance(env.unwrapped, gymnasium.vector.SyncVectorEnv)
        self._is_async = isinstance(env.unwrapped, gymnasium.vector.AsyncVectorEnv)
        self._is_functional = is_functional(env.unwrapped)
        self._may_reuse_arrays = self._is_async
        self._game_starts: Any = None

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> PyTree:
        """Resets the environments, and returns their first observations.

        Args:
            seed: A seed, or a list with one seed for each environment of a vector environment.
            options: Options for the environment's own `reset`. For a vector environment,
                `{"reset_mask": mask}` resets only the environments where `mask` is True. The
                adapter raises ValueError if the environment resets the others too.

        Returns:
            The observations, with leaves of shape `[num_envs, ...]`. A single environment's
            observation has no leading axis.
        """
        arguments = {"seed": seed, "options": options and dict(options)}
        if self.num_envs is None or reset_mask(options).all():
            self._obs = self._copy(self.env.reset(**arguments)[0])
        elif self._obs is None:
            raise RuntimeError("Call the adapter's reset without a reset_mask first.")
        else:
            advice = "Call reset without a reset_mask, to reset all the environments"
            self._obs = self._reset_some(self._obs, advice, **arguments)
        # An environment whose episode just ended was due to reset itself in its next step.
        # Resetting it here cancels that, so clear its `_resetting` flag. The exceptions are
        # Gymnasium's JAX environments and an AsyncVectorEnv without shared memory, which still
        # reset in their next step.
        without_shared_memory = self._is_async and not self.env.unwrapped.shared_memory
        if not (self._is_functional or without_shared_memory):
            self._resetting = self._resetting & ~reset_mask(options)
        return self._copy(self._obs)

    def step(self, action: PyTree) -> Step:
        """Takes one step in every environment, and takes care of resetting ended episodes.

        Args:
            action: The actions, as lists or arrays of shape `[num_envs, ...]`, with no leading axis
                for a single environment. They are converted to the action space's dtype.

        Returns:
            A `Step` of NumPy arrays. Pass its `transition` to `add`, and its `obs` to the policy.
        """
        if self._obs is None:
            raise RuntimeError("Call the adapter's reset before its first step.")
        action = _as_action(self._action_space, action, self._resetting.shape)
        with self._protecting_steps():
            # `[()]` turns a 0-d array into a scalar, because some environments use the action as a
            # dict key and arrays are not hashable.
            raw_obs, *outcome, info = self.env.step(jax.tree.map(lambda x: x.copy()[()], action))
        obs, (reward, terminated, truncated) = self._copy(raw_obs), map(np.array, outcome)
        next_obs, ended = obs, np.logical_or(terminated, truncated)
        mask = ~self._was_reset_step(reward, ended, info)
        if self._mode == NEXT_STEP:
            self._resetting = ended
        if ended.any():
            next_obs, obs = self._next_obs_and_policy_obs(obs, raw_obs, ended, info)
        fields = self._obs, action, reward, terminated, truncated, next_obs
        may_only_reset = self._mode == NEXT_STEP
        transition = MaskedTransition(*fields, mask=mask) if may_only_reset else Transition(*fields)
        self._obs = obs
        return Step(self._copy(obs), transition, mask.copy(), info)

    def _reset_some(self, obs: PyTree, advice: str, **arguments: Any) -> PyTree:
        """Calls the environment's `reset` with a "reset_mask", and returns all the observations.

        `obs` is the observations before the reset. Many vector environments ignore the mask and
        reset everything. If the observation of an environment outside the mask changes, this method
        raises a ValueError that ends with `advice`.
        """
        mask = reset_mask(arguments["options"]).astype(bool)
        if mask.shape != (self.num_envs,):
            raise ValueError(f"reset_mask has shape {mask.shape}, expected ({self.num_envs},).")
        fresh = self._copy(self.env.reset(**arguments)[0])
        if is_envpool(self.env.unwrapped) and _count_rows(fresh) == mask.sum():
            # EnvPool returns observations only for the environments that it has reset.
            return self._with_rows(obs, mask, lambda row: _row_of(fresh, int(mask[:row].sum())))
        # An observation wrapper may add noise, so a changed observation proves nothing. That is no
        # loss around Gymnasium's two vector classes, which are known to follow the mask.
        if (self._is_sync or self._is_async) and autoreset.transforms_observations(self.env):
            return fresh
        if _count_rows(fresh) != self.num_envs or not all(
            autoreset.equal_leaves(*jax.tree.map(lambda leaf: leaf[~mask], (obs, fresh)))
        ):
            self._obs = None  # the remembered observations are out of date, so `step` must not run
            raise ValueError(
                f"env was asked to reset only environments {np.flatnonzero(mask).tolist()}, but "
                f"the observations of the others changed too, so env or one of its wrappers "
                f"ignores options['reset_mask']. {advice}."
            )
        return fresh

    def _protecting_steps(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the environment's automatic reset does not damage a step."""
        if self._is_sync and self._mode == SAME_STEP:
            return autoreset.steps_copied(self.env.unwrapped)
        if self._is_functional and self._resetting.any():
            return steps_kept(self.env.unwrapped)
        return contextlib.nullcontext()

    def _was_reset_step(self, reward: np.ndarray, ended: np.ndarray, info: Any) -> np.ndarray:
        """Returns True for each environment that only reset in this step, and ignored its action.

        In Gymnasium's "NextStep" mode, that happens in the step after an episode ends. Such a step
        is not a real transition and must not be stored.
        """
        resetting, last_starts = self._resetting, self._game_starts
        if self._mode != NEXT_STEP:
            return resetting
        # With life_loss_info=True, an Atari game (ALE) reports a lost life as an episode's end, but
        # then plays on without a reset. To tell whether a reset really happened, check whether the
        # frame at which the current game started has changed.
        self._game_starts = _game_starts(self.env.unwrapped, info)
        if not resetting.any():
            return resetting
        if last_starts is not None:
            return resetting & (self._game_starts != last_starts)
        # A step that only resets has a reward of 0 and does not end an episode. Anything else
        # suggests that the environment is not really in "NextStep" mode. The reward is not checked
        # if the environment has a wrapper, because a wrapper may change rewards. Nor is it checked
        # in EnvPool or in Gymnasium's JAX environments, some of which leave a reward there.
        inner = self.env.unwrapped
        trusted = self.env is not inner or self._is_functional or is_envpool(inner)
        rewarded = (reward != 0).reshape(len(ended), -1).any(1) & (not trusted)
        if (resetting & (ended | rewarded)).any():
            raise autoreset.wrong_mode_error(
                NEXT_STEP,
                "the step after an episode's end has a reward or a flag, so it was not a reset",
                "Pass autoreset_mode='SameStep' if env resets as an episode ends, or 'Disabled' if "
                "it never resets itself. If it does reset in that step and only leaves a reward "
                "there, wrap it in gymnasium.vector.VectorWrapper and pass 'NextStep'",
            )
        return resetting

    def _next_obs_and_policy_obs(
        self, obs: PyTree, raw_obs: Any, ended: np.ndarray, info: Any
    ) -> tuple[PyTree, PyTree]:
        """Returns the `next_obs` to store and the policy's next input when an episode ends.

        If the environment does not reset itself, this method resets it. Once an environment has
        been reset, the two results differ: `next_obs` is the old episode's final observation, and
        the policy gets the new episode's first observation.
        """
        if self.num_envs is None:
            return obs, self._copy(self.env.reset()[0])
        if self._mode == SAME_STEP:
            return self._with_rows(obs, ended, lambda row: self._final_obs(info, raw_obs, row)), obs
        for row in np.flatnonzero(ended).tolist():
            final = autoreset.final_observation(info, row)
            if final is not None and not all(self._equal_to_row(final, obs, row)):
                raise autoreset.wrong_mode_error(
                    self._mode,
                    "its info has a final observation, so it has already reset",
                    "Pass autoreset_mode='SameStep'",
                )
        if self._mode == DISABLED:
            advice = (
                "autoreset_mode='Disabled' needs that option. If env resets itself in the step "
                "after an episode's end, pass autoreset_mode='NextStep'"
            )
            fresh = self._reset_some(obs, advice, options={"reset_mask": ended.copy()})
            return obs, self._with_rows(obs, ended, lambda row: _row_of(fresh, row))
        return obs, obs

    def _final_obs(self, info: Any, raw_obs: Any, row: int) -> PyTree:
        """Returns a copy of the final observation that "SameStep" mode has put in `info`."""
        if (final := autoreset.final_observation(info, row)) is None:
            raise autoreset.wrong_mode_error(
                SAME_STEP,
                "an episode ended and info has no 'final_obs' for it",
                "If env resets one step later, pass autoreset_mode='NextStep'",
            )
        pairs = zip(*(jax.tree.leaves(self._view(x)) for x in (final, raw_obs)), strict=True)
        overwritten = any(np.may_share_memory(a, b) for a, b in pairs)
        # The `may_share_memory` check above cannot work for an AsyncVectorEnv, whose environments
        # run in other processes. There, the sign of overwriting is a final observation that equals
        # the first observation of the new episode. That can also be a coincidence, so test a new
        # copy of the environment to be sure. If it passes, the test is not repeated.
        if self._may_reuse_arrays and any(self._equal_to_row(final, raw_obs, row)):
            overwritten = autoreset.reset_overwrites(self.env.unwrapped.env_fns[row])
            self._may_reuse_arrays = overwritten
        if overwritten:
            raise ValueError(
                "env reuses one array for its observations, so its reset has overwritten the final "
                "observation. Make env return copies, or create it with autoreset_mode='NextStep'."
            )
        return self._copy(final)

    def _equal_to_row(self, single: Any, batch: Any, row: int) -> list[bool]:
        return autoreset.equal_leaves(self._view(single), _row_of(self._view(batch), row))

    def _copy(self, obs: Any) -> PyTree:
        return _copy_of(self._obs_space, obs)

    def _view(self, obs: Any) -> PyTree:
        return map_space(lambda _, leaf: np.asarray(leaf), self._obs_space, obs)

    def _with_rows(self, obs: PyTree, rows: np.ndarray, new: Callable[[int], PyTree]) -> PyTree:
        """Returns a copy of `obs` in which environment `i` has `new(i)` if `rows[i]` is True."""
        obs = self._copy(obs)
        for row in np.flatnonzero(rows).tolist():
            for leaf, value in zip(*map(jax.tree.leaves, (obs, new(row))), strict=True):
                leaf[row] = value
        return obs


def reset_mask(options: Mapping[str, Any] | None) -> np.ndarray:
    """Returns a boolean mask of the environments that Gymnasium's `reset(options=options)` resets.

    If `options` has no "reset_mask", all environments are reset, and the result is a single True.
    """
    return np.asarray((options or {}).get("reset_mask", True))


def _count_rows(batch: PyTree) -> int:
    return len(jax.tree.leaves(batch)[0])


def _row_of(batch: PyTree, row: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[row], batch)


def _game_starts(env: Any, info: Any) -> np.ndarray | None:
    """Returns the frame number at which each Atari environment started its current game.

    The number changes only when the game is really reset. Returns None if `env` is not an Atari
    (ALE) environment.
    """
    if not hasattr(env, "ale"):
        return None
    infos = [info] if isinstance(info, Mapping) else info
    return np.ravel([each["frame_number"] - each["episode_frame_number"] for each in infos])


@functools.cache
def _spaces() -> Any:
    """Returns the `gymnasium.spaces` module. It is cached because every step uses it."""
    return require("gymnasium.spaces", "gymnasium")


def map_space(function: Callable[..., Any], space: Any, *values: Any) -> PyTree:
    """Maps `function(simple_space, *parts)` over a nested Gymnasium space, like `jax.tree.map`."""
    spaces = _spaces()
    if isinstance(space, spaces.Dict):
        return {k: map_space(function, x, *(v[k] for v in values)) for k, x in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map_space(function, x, *(v[k] for v in values)) for k, x in enumerate(space))
    if not isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ):
        raise TypeError(
            f"{space} has no fixed shape, so a buffer cannot store it. Use Box, Discrete, "
            f"MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
        )
    return function(space, *values)


def spec_of(space: Any) -> PyTree:
    """Returns the shapes and dtypes of a Gymnasium space, as a pytree of `ShapeDtypeStruct`s."""
    return map_space(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), space)


def _as_action(space: Any, action: Any, envs: Shape) -> PyTree:
    """Returns a copy of `action`, converted to the dtypes of the Gymnasium action space `space`.

    Some environments reject any other dtype. `envs` is the batch shape that the action must have:
    `(num_envs,)`, or `()` for a single environment.
    """

    def convert(leaf_space: Any, value: Any) -> np.ndarray:
        array, expected = np.array(value), envs + leaf_space.shape
        if array.shape != expected:
            raise ValueError(f"action has shape {array.shape}, expected {expected}.")
        converted = array.astype(leaf_space.dtype)
        if converted.dtype.kind != "f" and (converted != array).any():
            raise ValueError(
                f"action contains {array}, which the dtype of {leaf_space} cannot represent. Pass "
                f"actions that belong to the action space."
            )
        return converted

    return map_space(convert, space, action)


def _copy_of(space: Any, value: Any) -> PyTree:
    """Returns a NumPy copy of `value`, an observation or a batch of observations from `space`.

    The copy is needed because an environment may overwrite its own arrays in a later step.
    """
    return map_space(lambda _, leaf: np.array(leaf), space, value)
