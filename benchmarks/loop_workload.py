"""The data and the learner for the Python-loop benchmark.

The loop adds a few steps of NumPy data, samples one batch, and passes it to a jitted learner.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jrp
from benchmarks import workload
from benchmarks.workload import GAMMA

STEPS_PER_UPDATE, STACK = 4, 4


@dataclasses.dataclass(frozen=True)
class Loop:
    name: str
    num_envs: int = 1
    prioritized: bool = False
    # If given, observations are stacks of frames of this shape.
    frame: tuple[int, ...] | None = None
    capacity: int = workload.CAPACITY
    updates: int = 256  # the number of learner updates in one timed run

    @functools.cached_property
    def data(self) -> jrp.Transition:
        """The steps to add, as NumPy arrays `[time, num_envs, ...]`. Frames are not stacked."""
        steps = workload.steps(self.updates * STEPS_PER_UPDATE, self.num_envs, self.frame)
        return jax.tree.map(np.array, steps)

    @functools.cached_property
    def stacked_data(self) -> jrp.Transition:
        """The steps of `data` with their frames stacked, as an Atari environment returns them."""
        if self.frame is None:
            return self.data
        buffer = workload.full_buffer(self.data, self.data.reward.size, **self.options)
        batch = jrp.transitions(buffer, jrp.peek(buffer).index)
        return self.data.replace(obs=np.array(batch.obs), next_obs=np.array(batch.next_obs))

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments to pass to `jrp.init`."""
        return {
            "priority": jrp.Prioritized(workload.ALPHA) if self.prioritized else None,
            "frame_stack": self.frame and jrp.FrameStack(STACK),
            "min_episode_length": self.frame and 16,
        }

    def first_params(self) -> jax.Array:
        return jnp.zeros(_features(self.stacked_data.obs[0]).shape[1] + self.data.action[0, 0].size)


def unstack(data: Any) -> list[Any]:
    return [jax.tree.map(lambda x, t=t: x[t], data) for t in range(len(jax.tree.leaves(data)[0]))]


def learn(
    params: jax.Array,
    obs: jax.Array,
    action: jax.Array,
    reward: jax.Array,
    terminated: jax.Array,
    next_obs: jax.Array,
    weight: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Does one TD update of a linear critic, and returns the new parameters and the priorities.

    This is about the cheapest learner that still reads the whole batch, so the benchmark's time is
    mostly the time of the replay buffer.
    """
    obs, action, next_obs = map(_features, (obs, action, next_obs))
    of_obs, of_action = jnp.split(params, [obs.shape[1]])
    target = reward.ravel() + GAMMA * (1 - terminated.ravel()) * (next_obs @ of_obs)
    error = target - obs @ of_obs - action @ of_action
    step = (error if weight is None else weight.ravel() * error) / (len(error) * len(params))
    return params + jnp.concatenate([step @ obs, step @ action]), jnp.abs(error)


def _features(values: jax.Array) -> jax.Array:
    """Returns a flat vector of features for each row of a batch.

    A stack of frames is max-pooled to one row of pixels, because converting every pixel to a float
    would take far longer than the replay work that is being measured.
    """
    if values.dtype == jnp.uint8:
        return values.reshape(len(values), -1, values.shape[-1]).max(1) / 255
    return values.reshape(len(values), -1)
