"""The adapter for Brax environments."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.aliases import Key, PyTree
from jaxreplay.checks import scalars
from jaxreplay.checks.packages import require
from jaxreplay.envs.pure import where_ended
from jaxreplay.envs.step import Env, Step, own_copy
from jaxreplay.records import Transition

# With `fresh_resets=True`, the state of an ended episode is replaced by a newly reset state. These
# entries of the state's `info` are not replaced, because they describe the step that was just
# taken.
_STEP_INFO_KEYS = ("final_obs", "steps", "truncation", "episode_done", "episode_metrics")


class BraxAdapter:
    """Steps a Brax environment, and returns transitions with the true final observations.

    Brax's own automatic reset overwrites the last observation of an episode, and this adapter
    preserves that observation. `reset` and `step` are pure functions, so they work inside `jit` and
    `scan`.

    Args:
        env: An environment from `brax.envs.create`, which sets the time limit, or from
            `brax.envs.training.wrap`.
        num_envs: The number of copies of the environment to step. The default is the `batch_size`
            that was passed to `brax.envs.create`.
        fresh_resets: If True, each episode starts from a newly sampled state, at the cost of
            computing a reset in every step. If False, all episodes of one environment start from
            the same state, as they do in Brax.

    Attributes:
        example: An example transition to pass to `init`. To store extras, pass
            `example.replace(extras=...)` instead.
        num_envs: The number of environments, to pass to `init`. It is None for a single
            environment, whose arrays have no environment axis.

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
                "env has another wrapper around its AutoResetWrapper, so the adapter cannot "
                "recover final observations. Pass auto_reset=False to brax.envs.create, and the "
                "adapter will do the resets."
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
        """Starts a new episode in every environment.

        Args:
            key: One PRNG key.

        Returns:
            A pair `(obs, state)`. `obs` is the first observations, with leaves of shape
            `[num_envs, ...]`. `state` is the value to pass to `step`. It is Brax's own `State`.
        """
        # Brax expects an old-style key, the uint32 array that `jax.random.PRNGKey` returns, and
        # infers the batch size from its shape. The user's key may be of another kind, so use it to
        # draw the bits of an old-style key.
        legacy = jax.random.PRNGKey(0)
        key = jax.random.bits(scalars.prng_key(key), legacy.shape, legacy.dtype)
        if self.num_envs is not None and self._batch_size is None:
            key = jax.random.split(key, self.num_envs)
        state = self._reset(key)
        return own_copy(state.obs), state

    def step(self, key: Key, state: PyTree, action: jax.Array) -> tuple[PyTree, Step]:
        """Takes one step in every environment, and resets the environments whose episode ended.

        Args:
            key: One PRNG key. It is used only if `fresh_resets` is True.
            state: The state from `reset` or from the previous `step`.
            action: The actions, with leaves of shape `[num_envs, ...]`. If `num_envs` is None,
                there is no leading axis.

        Returns:
            A pair `(state, step)`, with the next state and a `Step`. The step's `info` is Brax's
            `metrics`.
        """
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
                info=after.info | {k: x for k, x in fresh.info.items() if k not in _STEP_INFO_KEYS},
            )
            after = where_ended(done, fresh, after)
        return after, Step(own_copy(after.obs), transition, jnp.ones_like(done), after.metrics)


def _count_envs(num_envs: Any, batch_size: int | None, batched: bool) -> int | None:
    """Returns the number of environments, from the user's `num_envs` or Brax's `batch_size`."""
    if num_envs is None:
        if batched and batch_size is None:
            raise ValueError("env is vectorized but has no batch_size. Pass num_envs.")
        return batch_size
    if batch_size not in (None, num_envs):
        raise ValueError(
            f"num_envs is {num_envs}, but env has batch_size {batch_size}. Leave out num_envs, or "
            f"make the two equal."
        )
    return scalars.num_envs(num_envs)


def _keeping_final_obs(brax: Any, env: Any) -> Any:
    """Wraps a Brax environment so that it also saves each observation as `info["final_obs"]`.

    When an episode ends, Brax's automatic reset overwrites `state.obs`. The copy in `info`
    survives, so the adapter can use it as the transition's `next_obs`.
    """

    def keep(state: Any) -> Any:
        return state.replace(info={**state.info, "final_obs": state.obs})

    class KeepFinalObs(brax.Wrapper):  # type: ignore[misc]
        def reset(self, rng: jax.Array) -> Any:
            return keep(self.env.reset(rng))

        def step(self, state: Any, action: jax.Array) -> Any:
            return keep(self.env.step(state, action))

    return KeepFinalObs(env)
