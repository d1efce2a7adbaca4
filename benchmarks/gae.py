"""`compute_gae`, beside rlax."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import rlax

import jaxreplay as jrp
from benchmarks.timing import Result, race, time_calls

GAMMA, LAM = 0.99, 0.95


@jax.jit
def ours(*series: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jrp.compute_gae(*series, gamma=GAMMA, lam=LAM)


@jax.jit
def theirs(reward: jax.Array, values: jax.Array, done: jax.Array) -> tuple[jax.Array, jax.Array]:
    """rlax's form has one flag and one array of values, so it cannot bootstrap at a time limit."""
    estimate = jax.vmap(rlax.truncated_generalized_advantage_estimation, (1, 1, None, 1), 1)
    advantage = estimate(reward, jnp.where(done, 0.0, GAMMA), LAM, values)
    return advantage, advantage + values[:-1]


def run() -> Iterator[Result]:
    for time, envs, calls in [(128, 1024, 200), (1024, 4096, 10)]:
        keys = jax.random.split(jax.random.key(0), 3)
        reward = jax.random.normal(keys[0], (time, envs))
        values = jax.random.normal(keys[1], (time + 1, envs))
        terminated, truncated = jax.random.bernoulli(keys[2], 1 / 400, (2, time, envs))
        series = reward, values[:-1], values[1:], terminated, truncated
        peer = time_calls(theirs, reward, values, terminated | truncated, calls=calls)
        yield from race(
            f"`compute_gae`, {time} x {envs}",
            time_calls(ours, *series, calls=calls),
            {"rlax": {"vmapped, time-major": peer}},
        )
