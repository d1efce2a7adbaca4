"""The code that a flashbax user writes around a trajectory buffer to get n-step batches.

This is the cheapest of the common ways to use flashbax. Each step stores one observation and one
`done` flag, and the next observation is read from the following step. An episode's final
observation is lost, so this code cannot bootstrap at a time limit.
"""

import dataclasses
import functools
from typing import Any

import flashbax
import jax
import jax.numpy as jnp

import jaxreplay as jrp
from benchmarks import workload
from jaxreplay.xla.barriers import materialize

# flashbax has two routines for updating priorities, and selects one by a device's name. Both run on
# any device. On an accelerator, "scan" launches kernels for every priority and is far too slow, so
# only "bincount" is timed there.
_DEVICES = {"scan": "cpu", "bincount": "gpu"}
ROUTINES = [*_DEVICES] if jax.default_backend() == "cpu" else ["bincount"]
# Maps the name of each flashbax variant to whether it calls `in_order`, which stops XLA from
# copying flashbax's sum tree.
FORMS = {"flashbax as usual": False, "flashbax, tree copy avoided": True}


def options(
    sequence_length: int,
    batch_size: int = workload.BATCH_SIZE,
    capacity: int = workload.CAPACITY,
    num_envs: int = workload.NUM_ENVS,
) -> dict[str, int]:
    return {
        "add_batch_size": num_envs,
        "sample_batch_size": batch_size,
        "sample_sequence_length": sequence_length,
        "period": 1,
        "min_length_time_axis": sequence_length,
        "max_length_time_axis": capacity // num_envs,
    }


def prioritised_buffer(options: dict[str, int], routine: str, library: Any = flashbax) -> Any:
    """Returns a prioritised trajectory buffer that updates its priorities with `routine`."""
    buffer = library.make_prioritised_trajectory_buffer(**options, priority_exponent=workload.ALPHA)
    # flashbax's factory ignores a `device` that the machine lacks, so bind the device afterwards.
    return dataclasses.replace(
        buffer,
        add=functools.partial(buffer.add, device=_DEVICES[routine]),
        set_priorities=functools.partial(buffer.set_priorities, device=_DEVICES[routine]),
    )


def add(buffer: Any, state: Any, step: jrp.Transition) -> Any:
    return buffer.add(state, jax.tree.map(lambda x: x[:, None], workload.item(step)))


def full_state(buffer: Any, data: jrp.Transition, capacity: int = workload.CAPACITY) -> Any:
    return filled_with(buffer, workload.item(data), capacity)


def filled_with(buffer: Any, steps: Any, capacity: int = workload.CAPACITY) -> Any:
    """Returns a flashbax state that is filled with `steps`, a pytree of `[time, num_envs, ...]`."""
    items = jax.tree.map(lambda x: x.swapaxes(0, 1), steps)
    state = jax.jit(buffer.init)(jax.tree.map(lambda x: x[0, 0], items))
    extend = jax.jit(buffer.add, donate_argnums=0)
    for _ in workload.fills(steps, capacity):
        state = extend(state, items)
    return state


def n_step_batch(window: dict[str, jax.Array], n_step: int) -> dict[str, jax.Array]:
    """Turns sequences of shape `[batch, n_step + 1, ...]` into a batch of n-step transitions."""
    reward, discount = 0.0, 1.0
    for k in range(n_step):
        reward += discount * window["reward"][:, k]
        discount *= jnp.where(window["done"][:, k], 0.0, workload.GAMMA)
    return {
        "obs": window["obs"][:, 0],
        "action": window["action"][:, 0],
        "reward": reward,
        "discount": discount,
        "next_obs": window["obs"][:, n_step],
    }


def stacked_batch(window: dict[str, jax.Array], n_step: int, stack: int) -> dict[str, jax.Array]:
    """Turns sequences of frames into a batch of n-step transitions with stacked observations.

    The sequences have the shape `[batch, stack + n_step, ...]`. In a stack, any frame from an
    earlier episode is replaced by zeros.
    """

    def stack_from(first: int) -> jax.Array:
        frames = window["obs"][:, first : first + stack]
        done = window["done"][:, first : first + stack].at[:, -1].set(False)
        # A frame belongs to an earlier episode if any step before the newest frame, from that frame
        # on, ended an episode.
        earlier = jnp.stack([done[:, k:].any(1) for k in range(stack)], 1)
        return jnp.where(jnp.expand_dims(earlier, range(2, frames.ndim)), 0, frames)

    batch = n_step_batch(jax.tree.map(lambda x: x[:, stack - 1 :], window), n_step)
    return batch | {"obs": stack_from(0), "next_obs": stack_from(n_step)}


def weights(sample: Any) -> jax.Array:
    """Returns the normalized importance weights of a sample from a prioritised buffer."""
    # Rounding errors accumulate in flashbax's sum tree, so flashbax sometimes draws an item whose
    # probability is 0.
    weight = jnp.where(sample.probabilities > 0, sample.probabilities**-workload.BETA, 0.0)
    return weight / weight.max()


def in_order(weight: jax.Array, priority: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns both arguments, but makes XLA compute the weights before it uses the priorities.

    The weights are the last values read from the sum tree. Once XLA knows that this read comes
    before the priority update, it updates the tree in place instead of copying the tree.
    """
    weight, priority = materialize(jnp.stack([weight, priority]))
    return weight, priority
