"""Brax's environments."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.aliases import Key, PyTree
from jaxreplay.checks import scalars
from jaxreplay.checks.packages import require
from jaxreplay.envs.pure import where_ended
from jaxreplay.envs.step import Env, Step
from jaxreplay.records import Transition

# The entries of a state's `info` that describe the step just taken, and so outlast a reset.
_OF_THE_STEP = ("final_obs", "steps", "truncation", "episode_done", "episode_metrics")


class BraxAdapter:
    """Steps a Brax environment and keeps its final observations. Pure, like `GymnaxAdapter`.

    Args:
        env: From `brax.envs.create`, which sets the time limit, or `brax.envs.training.wrap`.
        num_envs: How many copies to step; by default `create`'s `batch_size`.
        fresh_resets: Start each episode from a new reset, which every step then computes. Brax
            itself starts all episodes of an environment from the state that it first had.

    Attributes:
        example: For `init`. To store extras, use `example.replace(extras=...)`.
        num_envs: For `init`. None is one environment, with no axis for it.

    Example:
        >>> import brax.envs
        >>> env = jrp.envs.BraxAdapter(brax.envs.create("fast", episode_length=1), num_envs=2)
        >>> obs, state = env.reset(jax.random.key(0))
        >>> state, step = env.step(jax.random.key(1), state, jnp.ones((2, 1)))
        >>> bool(step.obs.any()), bool(step.transition.next_obs.any())
        (False, True)
    """

    def __init__(
        self, env: Env, *, num_envs: int | None = None, fresh_resets: bool = False
    ) -> None:
        self._fresh_resets = scalars.switch("fresh_resets", fresh_resets)
        brax = require("brax.envs", "brax")
        if not isinstance(env, brax.Env):
            raise TypeError(
                f"env must be a Brax environment, from brax.envs.create, got {env!r}. For MuJoCo "
                f"Playground and others, use JaxAdapter."
            )
        if isinstance(env, brax.training.AutoResetWrapper):
            env = env.env
        layers = [env]
        while isinstance(layers[-1], brax.Wrapper):
            layers.append(layers[-1].env)
        if any(isinstance(layer, brax.training.AutoResetWrapper) for layer in layers):
            raise ValueError(
                "env's AutoResetWrapper lies under another wrapper, where it loses the final "
                "observation. Pass auto_reset=False to brax.envs.create: the adapter resets."
            )
        mapping = brax.training.VmapWrapper | brax.training.DomainRandomizationVmapWrapper
        batched = [layer for layer in layers if isinstance(layer, mapping)]
        self._batch_size = vars(batched[0]).get("batch_size") if batched else None
        self.num_envs = _count_envs(num_envs, self._batch_size, bool(batched))

        self.env = brax.training.AutoResetWrapper(_keeping_final_obs(brax, env))
        self._reset, self._step = self.env.reset, self.env.step
        if self.num_envs is not None and not batched:
            self._reset, self._step = jax.vmap(self._reset), jax.vmap(self._step)
        self._reset, self._step = jax.jit(self._reset), jax.jit(self._step)

        dims = int(self.num_envs is not None)
        obs = jax.eval_shape(self.reset, jax.random.key(0))[0]
        obs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[dims:], x.dtype), obs)
        self.example = Transition(obs, jnp.zeros(env.action_size), 0.0, False, False, obs)

    def reset(self, key: Key) -> tuple[PyTree, PyTree]:
        """Returns the first observations, and the state for `step`, which is Brax's own."""
        # Brax tells a batch from the shape of a legacy key, which is of the default generator.
        legacy = jax.random.PRNGKey(0)
        key = jax.random.bits(scalars.prng_key(key), legacy.shape, legacy.dtype)
        if self.num_envs is not None and self._batch_size is None:
            key = jax.random.split(key, self.num_envs)
        state = self._reset(key)
        return state.obs, state

    def step(self, key: Key, state: PyTree, action: jax.Array) -> tuple[PyTree, Step]:
        """Returns the next state, and the step. `key` is used only for `fresh_resets`."""
        after = self._step(state, action)
        done = after.done.astype(bool)
        truncated = after.info.get("truncation", jnp.zeros_like(done)).astype(bool)
        final_obs = after.info["final_obs"]
        transition = Transition(
            state.obs, action, after.reward, done & ~truncated, truncated, final_obs
        )
        if self._fresh_resets:
            fresh = self.reset(key)[1]
            fresh = fresh.replace(
                reward=after.reward,
                done=after.done,
                metrics=after.metrics,
                info=after.info | {k: x for k, x in fresh.info.items() if k not in _OF_THE_STEP},
            )
            after = where_ended(done, fresh, after)
        return after, Step(after.obs, transition, jnp.ones_like(done), after.metrics)


def _count_envs(num_envs: Any, batch_size: int | None, batched: bool) -> int | None:
    if num_envs is None:
        if batched and batch_size is None:
            raise ValueError("env is vectorized but has no batch_size: pass num_envs.")
        return batch_size
    if batch_size not in (None, num_envs):
        raise ValueError(f"num_envs is {num_envs}, but env has batch_size {batch_size}.")
    return scalars.whole_number("num_envs", num_envs)


def _keeping_final_obs(brax: Any, env: Any) -> Any:
    def keep(state: Any) -> Any:
        return state.replace(info={**state.info, "final_obs": state.obs})

    class KeepFinalObs(brax.Wrapper):  # type: ignore[misc]
        def reset(self, rng: jax.Array) -> Any:
            return keep(self.env.reset(rng))

        def step(self, state: Any, action: jax.Array) -> Any:
            return keep(self.env.step(state, action))

    return KeepFinalObs(env)
