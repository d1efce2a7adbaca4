"""What a flashbax user writes around its trajectory buffers.

This is the cheapest usual form: each observation is stored once, with one `done` flag, and the
next observation is taken from the following row. It cannot bootstrap at a time limit.
"""

from typing import Any

import jax
import jax.numpy as jnp

import jaxreplay as jrp
from benchmarks import workload


def options(sequence_length: int, batch_size: int = workload.BATCH_SIZE) -> dict[str, int]:
    return {
        "add_batch_size": workload.NUM_ENVS,
        "sample_batch_size": batch_size,
        "sample_sequence_length": sequence_length,
        "period": 1,
        "min_length_time_axis": sequence_length,
        "max_length_time_axis": workload.CAPACITY // workload.NUM_ENVS,
    }


def item(step: jrp.Transition) -> dict[str, jax.Array]:
    done = step.terminated | step.truncated
    return {"obs": step.obs, "action": step.action, "reward": step.reward, "done": done}


def add(buffer: Any, state: Any, step: jrp.Transition) -> Any:
    return buffer.add(state, jax.tree.map(lambda x: x[:, None], item(step)))


def full_state(buffer: Any, data: jrp.Transition) -> Any:
    items = jax.tree.map(lambda x: x.swapaxes(0, 1), item(data))
    state = buffer.init(jax.tree.map(lambda x: x[0, 0], items))
    state = jax.tree.map(jnp.copy, state)  # leaves that share an array cannot be donated
    extend = jax.jit(buffer.add, donate_argnums=0)
    for _ in range(workload.FILLS):
        state = extend(state, items)
    return state


def n_step_batch(window: dict[str, jax.Array], n_step: int) -> dict[str, jax.Array]:
    """Folds `[batch, n_step + 1]` windows into transitions."""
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
