"""ALE's vector environment."""

from __future__ import annotations

import jax

from jaxreplay.aliases import PyTree
from jaxreplay.checks.packages import require
from jaxreplay.envs.gymnasium import GymnasiumAdapter
from jaxreplay.envs.step import Env, Step
from jaxreplay.options import FrameStack


class AleAdapter(GymnasiumAdapter):
    """Steps an `ale_py.AtariVectorEnv`. The policy sees stacks, and transitions hold single frames.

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

    def step(self, action: PyTree) -> Step:
        """As `GymnasiumAdapter.step`."""
        step = super().step(action)
        frames = {"obs": step.transition.obs[:, -1], "next_obs": step.transition.next_obs[:, -1]}
        return step._replace(transition=step.transition.replace(**frames))
