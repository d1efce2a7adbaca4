"""ALE's vector environment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.checks.packages import require
from jaxreplay.envs import autoreset
from jaxreplay.envs.gymnasium import GymnasiumAdapter, reset_mask
from jaxreplay.envs.step import Env, Step
from jaxreplay.options import FrameStack

_WHOLE = "GymnasiumAdapter takes any stacks, and stores them whole."


class AleAdapter(GymnasiumAdapter):
    """Steps an `ale_py.AtariVectorEnv`. The policy sees stacks, and transitions hold single frames.

    It raises if the buffer could not rebuild the stacks: at the first life lost under
    `life_loss_info`, and under a wrapper that changes their padding or their older frames.

    Attributes:
        frame_stack: For `init`; the buffer then returns the very stacks that the policy saw.

    Example:
        >>> import ale_py
        >>> env = jrp.envs.AleAdapter(ale_py.AtariVectorEnv("pong", num_envs=2))
        >>> buffer = jrp.init(env.example, 100, num_envs=env.num_envs, frame_stack=env.frame_stack)
        >>> obs = env.reset(seed=0)
        >>> obs, transition, mask, info = env.step([0, 1])
        >>> obs.shape, transition.obs.shape
        ((2, 4, 84, 84), (2, 84, 84))
    """

    def __init__(self, env: Env) -> None:
        ale = require("ale_py", "atari")
        if not isinstance(getattr(env, "unwrapped", None), ale.AtariVectorEnv):
            raise TypeError(
                f"env must be an ale_py.AtariVectorEnv, got {env!r}. For a single Atari "
                f"environment, use GymnasiumAdapter."
            )
        super().__init__(env)
        size, *shape = self.example.obs.shape
        frame = jax.ShapeDtypeStruct(shape, self.example.obs.dtype)
        self.example = self.example.replace(obs=frame, next_obs=frame)
        self.frame_stack = FrameStack(size)
        self._begins = np.ones(env.num_envs, bool)  # whose next transition is an episode's first
        if autoreset.transforms_observations(env):  # tried now, so that it is refused at once
            self.reset()
            self.step(np.zeros_like(env.action_space.sample()))
            self._obs = None

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> PyTree:
        """As `GymnasiumAdapter.reset`."""
        seeds: Any = seed
        if isinstance(seed, list | tuple):  # ALE takes an array, with -1 for no seed
            seeds = np.array([-1 if each is None else each for each in seed])
        obs = super().reset(seed=seeds, options=options)
        self._begins = self._begins | reset_mask(options)
        return obs

    def step(self, action: PyTree) -> Step:
        """As `GymnasiumAdapter.step`."""
        step = super().step(action)
        stacks, taken = step.transition, step.mask
        self._check(stacks.obs, stacks.next_obs, taken)
        self._begins = (self._begins & ~taken) | stacks.terminated | stacks.truncated
        frames = stacks.replace(obs=stacks.obs[:, -1], next_obs=stacks.next_obs[:, -1])
        return step._replace(transition=frames)

    def _check(self, before: np.ndarray, after: np.ndarray, taken: np.ndarray) -> None:
        is_wrapped = self.env is not self.env.unwrapped
        if before[self._begins & taken, :-1].any():
            raise ValueError(
                f"An episode began with a stack that is not padded with zeros, so the buffer's "
                f"stacks would differ from the policy's. The cause is life_loss_info=True, for "
                f"which episodic_life=True is the way{', or a wrapper' * is_wrapped}. {_WHOLE}"
            )
        if is_wrapped and not np.array_equal(before[taken, 1:], after[taken, :-1]):
            raise ValueError(f"env's wrapper changes the older frames of its stacks. {_WHOLE}")
