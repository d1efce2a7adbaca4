"""Timing contenders side by side."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

ROUNDS = 15

# Runs the work once more and returns the seconds that one unit of it took.
Timer = Callable[[], float]


@dataclasses.dataclass(frozen=True)
class Result:
    work: str
    peer: str
    ours: float  # median seconds
    theirs: float
    speedups: list[float]  # one for each round


def race(work: str, ours: Timer, peers: Mapping[str, Mapping[str, Timer]]) -> list[Result]:
    """Times all in turn, round after round, and compares with each peer's fastest variant."""
    timers = [ours, *(timer for variants in peers.values() for timer in variants.values())]
    for timer in timers * 2:  # compiles, and touches the memory
        timer()
    seconds: dict[Timer, list[float]] = {timer: [] for timer in timers}
    for _ in range(ROUNDS):
        for timer in timers:
            seconds[timer].append(timer())
    median = {timer: statistics.median(times) for timer, times in seconds.items()}
    results = []
    for peer, variants in peers.items():
        name, best = min(variants.items(), key=lambda item: median[item[1]])
        speedups = [b / a for a, b in zip(seconds[ours], seconds[best], strict=True)]
        results.append(Result(work, f"{peer} ({name})", median[ours], median[best], speedups))
    return results


def time_calls(function: Callable[..., Any], *args: Any, calls: int) -> Timer:
    """Times a compiled function, waiting for all of its results each time."""

    def timer() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            jax.block_until_ready(function(*args))
        return (time.perf_counter() - start) / calls

    return timer


def time_cycles(cycle: Callable[..., tuple[Any, Any]], state: Any, inputs: Any) -> Timer:
    """Times `state, batch = cycle(state, x, key)` over `inputs`, in one donated scan.

    Each batch is folded whole into the carry, so all of it must be computed in every step.
    Every run has new keys, so that it does not find the last run's rows in the cache.
    """
    first = jax.tree.map(lambda x: x[0], inputs)
    shapes = jax.eval_shape(cycle, state, first, jax.random.key(0))[1]
    carry = state, jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes)
    steps = len(jax.tree.leaves(inputs)[0])
    seeds = itertools.count()

    def step(carry: Any, x: Any) -> tuple[Any, None]:
        state, batch = cycle(carry[0], *x)
        return (state, jax.tree.map(jnp.maximum, carry[1], batch)), None

    run = jax.jit(lambda carry, xs: jax.lax.scan(step, carry, xs)[0], donate_argnums=0)

    def timer() -> float:
        nonlocal carry
        keys = jax.random.split(jax.random.key(next(seeds)), steps).block_until_ready()
        start = time.perf_counter()
        carry = jax.block_until_ready(run(carry, (inputs, keys)))
        return (time.perf_counter() - start) / steps

    return timer
