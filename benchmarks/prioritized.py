"""Add, sample with weights and update priorities, beside flashbax's prioritised buffer."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import flashbax
import jax
import jax.numpy as jnp

import jaxreplay as jrp
from benchmarks import flashbax_peer, workload
from benchmarks.timing import Result, Timer, race, time_cycles
from jaxreplay.xla import materialize

N_STEP, ALPHA, BETA = 3, 0.6, 0.4
# flashbax has two update routines, which it names after devices. Both run anywhere.
ROUTINES = {"scan": "cpu", "bincount": "gpu"}


def td_error(reward: jax.Array, obs: jax.Array) -> jax.Array:
    return jnp.abs(reward - obs[:, 0]) + 1e-6


def ours(data: jrp.Transition) -> Timer:
    def cycle(buffer: jrp.Buffer, step: jrp.Transition, key: jax.Array) -> tuple[Any, Any]:
        buffer = jrp.add(buffer, step)
        batch = jrp.sample(
            buffer, key, workload.BATCH_SIZE, n_step=N_STEP, gamma=workload.GAMMA, beta=BETA
        )
        return jrp.update_priorities(buffer, batch.index, td_error(batch.reward, batch.obs)), batch

    return time_cycles(cycle, workload.full_buffer(data, priority=jrp.Prioritized(ALPHA)), data)


def theirs(data: jrp.Transition, routine: str, ordered: bool) -> Timer:
    buffer = flashbax.make_prioritised_trajectory_buffer(
        **flashbax_peer.options(N_STEP + 1), priority_exponent=ALPHA
    )
    state = flashbax_peer.full_state(buffer, data)
    buffer = dataclasses.replace(
        buffer, add=functools.partial(buffer.add, device=ROUTINES[routine])
    )

    def cycle(state: Any, step: jrp.Transition, key: jax.Array) -> tuple[Any, Any]:
        state = flashbax_peer.add(buffer, state, step)
        sample = buffer.sample(state, key)
        batch = flashbax_peer.n_step_batch(sample.experience, N_STEP)
        weight = sample.probabilities**-BETA
        weight, priority = weight / weight.max(), td_error(batch["reward"], batch["obs"])
        if ordered:  # the update now depends on the tree's last read, so XLA need not copy it
            weight, priority = materialize(jnp.stack([weight, priority]))
        state = buffer.set_priorities(state, sample.indices, priority, device=ROUTINES[routine])
        return state, (batch, weight)

    return time_cycles(cycle, state, data)


def run() -> Iterator[Result]:
    data = workload.steps()
    peers = {
        name: {routine: theirs(data, routine, ordered) for routine in ROUTINES}
        for name, ordered in [("flashbax as usual", False), ("flashbax, tree copy avoided", True)]
    }
    yield from race("Prioritized, n = 3", ours(data), peers)
