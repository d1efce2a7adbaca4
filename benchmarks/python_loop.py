"""Add and sample from a plain Python loop over NumPy steps, beside cpprb, SB3 and TorchRL.

Where a function takes `priorities`, `[steps, batch]`, None means uniform replay.
"""

import dataclasses
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxreplay as jrp
from benchmarks import loop_peers, workload
from benchmarks.loop_peers import LoopCycle, unstack
from benchmarks.results import Result
from benchmarks.timing import Timer, race
from benchmarks.workload import ALPHA, BATCH_SIZE, BETA, CAPACITY, NUM_ENVS, STEPS


def time_loop(cycle: LoopCycle, prepare: Callable[[], None] = lambda: None) -> Timer:
    """Calls `prepare` before the clock starts, and waits for what the last cycle returns."""

    def timer() -> float:
        prepare()
        start = time.perf_counter()
        for t in range(STEPS):
            pending = cycle(t)
        jax.block_until_ready(pending)
        return (time.perf_counter() - start) / STEPS

    return timer


def steps() -> jrp.Transition:
    return jax.tree.map(np.array, workload.steps())


def _start(data: jrp.Transition, priorities: np.ndarray | None) -> tuple[Any, Any, Any]:
    """A full buffer, `sample` with its options, and each step's priorities as JAX arrays."""
    if priorities is None:
        sample = functools.partial(jrp.sample, batch_size=BATCH_SIZE)
        return workload.full_buffer(data), sample, [None] * STEPS
    buffer = workload.full_buffer(data, priority=jrp.Prioritized(ALPHA))
    sample = functools.partial(jrp.sample, batch_size=BATCH_SIZE, beta=BETA)
    return buffer, sample, jax.device_put(list(priorities))


def ours(data: jrp.Transition, priorities: np.ndarray | None = None) -> Timer:
    buffer, sample, errors = _start(data, priorities)
    each, seeds = unstack(data), itertools.count()
    keys: list[jax.Array] = []

    def cycle(t: int) -> jrp.Buffer:
        nonlocal buffer, keys
        if t == 0:  # timed, as the peers' random numbers are
            keys = list(jax.random.split(jax.random.key(next(seeds)), STEPS))
        buffer = jrp.add(buffer, each[t], donate=True)
        batch = sample(buffer, keys[t])
        batch.obs.block_until_ready()
        if priorities is not None:
            buffer = jrp.update_priorities(buffer, batch.index, errors[t], donate=True)
        return buffer

    return time_loop(cycle)


def ours_in_one_call(data: jrp.Transition, priorities: np.ndarray | None = None) -> Timer:
    buffer, sample, errors = _start(data, priorities)
    each, state = unstack(data), (buffer, jax.random.key(0))

    @functools.partial(jax.jit, donate_argnums=0)
    def whole_cycle(state: Any, step: jrp.Transition, error: Any) -> tuple[Any, jrp.Batch]:
        buffer, (key, next_key) = jrp.add(state[0], step), jax.random.split(state[1])
        batch = sample(buffer, key)
        if error is not None:
            buffer = jrp.update_priorities(buffer, batch.index, error)
        return (buffer, next_key), batch

    def cycle(t: int) -> Any:
        nonlocal state
        state, batch = whole_cycle(state, each[t], errors[t])
        batch.obs.block_until_ready()
        return state

    return time_loop(cycle)


def floor(data: jrp.Transition) -> Timer:
    """NumPy slice assignment, and fancy indexing with ready-made indices."""
    items, rng = unstack(workload.item(data)), np.random.default_rng(0)
    arrays = {name: np.ones((CAPACITY, *x.shape[1:]), x.dtype) for name, x in items[0].items()}
    cursors = itertools.cycle(range(0, CAPACITY, NUM_ENVS))
    indices: list[tuple[np.ndarray, np.ndarray]] = []

    def prepare() -> None:
        indices[:] = [(x, x + 1) for x in rng.integers(CAPACITY - 1, size=(STEPS, BATCH_SIZE))]

    def cycle(t: int) -> list[np.ndarray]:
        cursor, (rows, following) = next(cursors), indices[t]
        for name, array in arrays.items():
            array[cursor : cursor + NUM_ENVS] = items[t][name]
        # `take` is the faster spelling of `array[rows]`.
        return [arrays["obs"].take(following, 0), *(x.take(rows, 0) for x in arrays.values())]

    return time_loop(cycle, prepare)


def theirs(data: jrp.Transition, priorities: np.ndarray | None) -> dict[str, dict[str, Timer]]:
    peers = {"cpprb": {"NumPy arrays": loop_peers.with_cpprb(data, priorities)}}
    if priorities is None:
        peers["Stable-Baselines3"] = {
            "default": loop_peers.stable_baselines(data, time_limits=True),
            "observations stored once": loop_peers.stable_baselines(data, time_limits=False),
        }
    if priorities is not None and (reason := loop_peers.torchrl_lacks_tree()):
        print(f"Skipped TorchRL's prioritized buffer: {reason}.", file=sys.stderr)
    else:
        peers["TorchRL"] = {
            name: loop_peers.with_torchrl(data, priorities, tensordicts)
            for name, tensordicts in [("TensorDict", True), ("plain tensors", False)]
        }
    return jax.tree.map(time_loop, peers)


def run() -> Iterator[Result]:
    data = steps()
    random = np.random.default_rng(0).exponential(size=(STEPS, BATCH_SIZE)).astype(np.float32)
    for kind, priorities in [("uniform", None), ("prioritized", random)]:
        peers, floors = theirs(data, priorities), [floor(data)]
        for form, make in [("separate calls", ours), ("one `jit`", ours_in_one_call)]:
            results = race(f"Python loop, {kind}, {form}", make(data, priorities), peers, floors)
            for rank, result in enumerate(sorted(results, key=lambda result: result.theirs)):
                yield dataclasses.replace(result, charted=rank == 0)
