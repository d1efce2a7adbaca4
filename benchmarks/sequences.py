"""Times an add and a sample of 32 complete sequences of 80 steps, against flashbax."""

from collections.abc import Iterator
from typing import Any

import flashbax
import jax
import jax.numpy as jnp

import jaxreplay as jrp
from benchmarks import flashbax_peer, floors, workload
from benchmarks.results import Result
from benchmarks.timing import Cycles, race

BATCH_SIZE, LENGTH = 32, 80


def ours(data: jrp.Transition, uses_next_obs: bool = True) -> Cycles:
    def cycle(buffer: jrp.Buffer, step: jrp.Transition, key: jax.Array) -> tuple[Any, Any]:
        buffer = jrp.add(buffer, step)
        chosen = jrp.draw(buffer, key, BATCH_SIZE)
        batch = jrp.sequences(buffer, chosen, LENGTH, cross_episodes=True)
        return buffer, batch if uses_next_obs else batch.replace(next_obs=None)

    starts = jrp.Starts(LENGTH, cross_episodes=True)
    return Cycles(cycle, workload.full_buffer(data, starts=starts), data)


def theirs(data: jrp.Transition, same_fields: bool) -> Cycles:
    buffer = flashbax.make_trajectory_buffer(**flashbax_peer.options(LENGTH + 1, BATCH_SIZE))

    def cycle(state: Any, step: jrp.Transition, key: jax.Array) -> tuple[Any, Any]:
        state = flashbax_peer.add(buffer, state, step)
        window = buffer.sample(state, key).experience
        if same_fields:
            window = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), window)
            window = jax.tree.map(lambda x: x[:-1], window) | {"next_obs": window["obs"][1:]}
        return state, window

    return Cycles(cycle, flashbax_peer.full_state(buffer, data), data)


def run() -> Iterator[Result]:
    data = workload.steps()
    items = workload.item(data)
    peers = {
        "flashbax, time-major with next_obs": {"trajectory buffer": theirs(data, True)},
        "flashbax, raw windows": {"trajectory buffer": theirs(data, False)},
    }
    reads = dict.fromkeys(["action", "reward", "done"], range(LENGTH))
    reads["obs"] = [*range(LENGTH), *range(1, LENGTH + 1)]
    work = f"Sequences, {BATCH_SIZE} x {LENGTH}"
    yield from race(work, ours(data), peers, floors.cycles(items, reads, BATCH_SIZE))
    del peers["flashbax, time-major with next_obs"]
    floor = floors.cycles(items, reads | {"obs": range(LENGTH)}, BATCH_SIZE)
    yield from race(f"{work}, `next_obs` unused", ours(data, uses_next_obs=False), peers, floor)
