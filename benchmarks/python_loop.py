"""Add and sample from a plain Python loop over NumPy steps, beside Stable-Baselines3 and cpprb."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import cpprb
import gymnasium
import jax
import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

import jaxreplay as jrp
from benchmarks import workload
from benchmarks.results import Result
from benchmarks.timing import Timer, race


def time_loop(cycle: Callable[[jrp.Transition], Any], steps: list[jrp.Transition]) -> Timer:
    def timer() -> float:
        start = time.perf_counter()
        for step in steps:
            cycle(step)
        return (time.perf_counter() - start) / len(steps)

    return timer


def ours(data: jrp.Transition, steps: list[jrp.Transition]) -> Timer:
    buffer, seeds = workload.full_buffer(data), itertools.count()
    keys: list[jax.Array] = []

    def cycle(step: jrp.Transition) -> None:
        nonlocal buffer, keys
        keys = keys or list(jax.random.split(jax.random.key(next(seeds)), len(steps)))
        buffer = jrp.add(buffer, step, donate=True)
        jrp.sample(buffer, keys.pop(), workload.BATCH_SIZE).obs.block_until_ready()

    return time_loop(cycle, steps)


def ours_in_one_call(data: jrp.Transition, steps: list[jrp.Transition]) -> Timer:
    state = workload.full_buffer(data), jax.random.key(0)

    @functools.partial(jax.jit, donate_argnums=0)
    def add_and_sample(state: Any, step: jrp.Transition) -> tuple[Any, jrp.Batch]:
        buffer, (key, next_key) = jrp.add(state[0], step), jax.random.split(state[1])
        return (buffer, next_key), jrp.sample(buffer, key, workload.BATCH_SIZE)

    def cycle(step: jrp.Transition) -> None:
        nonlocal state
        state, batch = add_and_sample(state, step)
        batch.obs.block_until_ready()

    return time_loop(cycle, steps)


def stable_baselines(steps: list[jrp.Transition], time_limits: bool) -> Timer:
    obs, action = (
        gymnasium.spaces.Box(-9, 9, (n,)) for n in (workload.OBS_SIZE, workload.ACTION_SIZE)
    )
    options = {"handle_timeout_termination": time_limits, "optimize_memory_usage": not time_limits}
    buffer = ReplayBuffer(workload.CAPACITY, obs, action, "cpu", workload.NUM_ENVS, **options)
    # Its environments hand these over ready-made.
    ready = {
        id(step): (
            step.terminated | step.truncated,
            [{"TimeLimit.truncated": x} for x in step.truncated],
        )
        for step in steps
    }

    def add(step: jrp.Transition) -> None:
        buffer.add(step.obs, step.next_obs, step.action, step.reward, *ready[id(step)])

    for step in steps * workload.FILLS:
        add(step)
    return time_loop(lambda step: (add(step), buffer.sample(workload.BATCH_SIZE)), steps)


def with_cpprb(steps: list[jrp.Transition]) -> Timer:
    obs, action = {"shape": workload.OBS_SIZE}, {"shape": workload.ACTION_SIZE}
    fields = {"obs": obs, "next_obs": obs, "act": action, "rew": {}, "done": {}}
    buffer = cpprb.ReplayBuffer(workload.CAPACITY, fields)

    def add(step: jrp.Transition) -> None:
        buffer.add(
            obs=step.obs,
            next_obs=step.next_obs,
            act=step.action,
            rew=step.reward,
            done=step.terminated,
        )

    for step in steps * workload.FILLS:
        add(step)
    return time_loop(lambda step: (add(step), buffer.sample(workload.BATCH_SIZE)), steps)


def run() -> Iterator[Result]:
    data = workload.steps()
    on_host = jax.tree.map(np.array, data)
    steps = [jax.tree.map(lambda x, t=t: x[t], on_host) for t in range(workload.STEPS)]
    peers = {
        "Stable-Baselines3": {
            "default": stable_baselines(steps, time_limits=True),
            "observations stored once": stable_baselines(steps, time_limits=False),
        },
        "cpprb": {"ReplayBuffer": with_cpprb(steps)},
    }
    yield from race("Python loop, `add` then `sample`", ours(data, steps), peers)
    yield from race("Python loop, both in one `jit`", ours_in_one_call(data, steps), peers)
