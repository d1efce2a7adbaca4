"""The stream of transitions that every replay benchmark adds."""

import jax
import jax.numpy as jnp

import jaxreplay as jrp

CAPACITY = 2**20
NUM_ENVS = 16
BATCH_SIZE = 256
OBS_SIZE, ACTION_SIZE = 17, 6
GAMMA = 0.99
STEPS = 1024  # cycles in one timed scan
FILLS = CAPACITY // (NUM_ENVS * STEPS)  # times that `steps()` goes into a buffer


def steps() -> jrp.Transition:
    """`[STEPS, NUM_ENVS]` random transitions, in episodes of about 200 steps."""
    keys = jax.random.split(jax.random.key(0), 6)
    shape = (STEPS, NUM_ENVS)
    terminated = jax.random.bernoulli(keys[0], 1 / 400, shape)
    truncated = jax.random.bernoulli(keys[1], 1 / 400, shape).at[-1].set(True)
    obs, final_obs = jax.random.normal(keys[2], (2, *shape, OBS_SIZE))
    return jrp.Transition(
        obs=obs,
        action=jax.random.normal(keys[3], (*shape, ACTION_SIZE)),
        reward=jax.random.normal(keys[4], shape),
        terminated=terminated,
        truncated=truncated,
        next_obs=jnp.where((terminated | truncated)[..., None], final_obs, jnp.roll(obs, -1, 0)),
    )


def full_buffer(data: jrp.Transition, **options: object) -> jrp.Buffer:
    example = jax.tree.map(lambda x: x[0, 0], data)
    buffer = jrp.init(example, CAPACITY, num_envs=NUM_ENVS, **options)
    for _ in range(FILLS):
        buffer = jrp.extend(buffer, data, donate=True)
    return buffer
