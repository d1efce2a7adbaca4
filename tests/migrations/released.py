"""Builds the buffers and other objects that each release saved in `release-<version>.zip`.

This module uses only public names, so older releases can import it too. To write the archive for a
new release, run `python -m tests.migrations.released FILE`. Never change an existing archive.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as orbax

import jaxreplay as jrp
from jaxreplay.compat import flashbax as fbx

PRIORITY = jrp.Prioritized(alpha=1.0, epsilon=0.5)
RESERVOIR_CAPACITY = 52


def steps(start, stop):
    """Returns the steps from `start` to `stop` for two environments.

    Both environments have terminations and truncations, and the second also has unflagged resets.
    """
    t, env = np.meshgrid(np.arange(start, stop), [0, 1], indexing="ij")
    terminated, truncated = (t + env) % 7 == 6, (t + 2 * env) % 11 == 10
    jumps = terminated | truncated | ((t % 13 == 4) & (env == 1))
    obs = (100 * env + t)[..., None] + np.arange(3, dtype=np.float32) / 4
    next_obs = obs + np.where(jumps, 0.5, 1)[..., None]
    return jrp.Transition(obs, 100 * env + t, t / 2, terminated, truncated, next_obs)


def rich_steps(start, stop):
    plain = steps(start, stop)

    def observation(obs):
        frame = (2 * obs[..., None] + np.arange(2)).astype(np.int32).astype(np.uint8)
        return {"frame": frame, "speed": obs[..., 0].astype(jnp.bfloat16)}

    extras = {"logp": -plain.reward, "legal": [plain.obs % 2 < 1]}
    return plain.replace(
        obs=observation(plain.obs), next_obs=observation(plain.next_obs), extras=extras
    )


def ring_items(start, stop):
    number = steps(start, stop).action
    return {
        "number": number,
        "float8": (number % 8).astype(jnp.float8_e4m3fn),
        "int4": np.stack([number % 16 - 8] * 3, -1).astype(jnp.int4),
    }


def _filled(init, data, capacity, **options):
    store = init(jax.tree.map(lambda x: x[0, 0], data), capacity, num_envs=2, **options)
    priority = steps(0, 50).action % 5 if "priority" in options else None
    return jrp.extend(store, data, priority=priority)


def plain():
    return _filled(jrp.init, steps(0, 50), 16)


def rich():
    options = {"frame_stack": jrp.FrameStack(3), "starts": jrp.Starts(2), "min_episode_length": 9}
    return _filled(jrp.init, rich_steps(0, 50), 72, priority=PRIORITY, **options)


def rich_from_a_gpu():
    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
        return rich()


def ring():
    return _filled(jrp.init_ring, ring_items(0, 50), 40, priority=PRIORITY)


def normalizer():
    return jrp.Normalizer.init({"x": np.zeros(2)}).update({"x": np.array([[1, 10], [3, 30]])})


def discounted_steps(start, stop):
    plain = steps(start, stop)
    return plain.replace(discount=plain.action % 3 - 1.0)


def episodes():
    return _filled(jrp.init, discounted_steps(0, 50), 40, starts=jrp.Starts(episodes=True))


def windows():
    starts = jrp.Starts(3, period=2)
    return _filled(jrp.init_ring, ring_items(0, 50), 40, priority=PRIORITY, starts=starts)


def differentiable():
    return _filled(jrp.init, discounted_steps(0, 50), 16, differentiable=True)


def pool_items(start, stop):
    return {"number": np.arange(start, stop), "obs": steps(start, stop).obs[:, 0]}


def insert(pool, items):
    """Inserts items into a pool from `best_items` or from `reservoir`."""
    if pool.capacity == RESERVOIR_CAPACITY:
        return jrp.insert(pool, items, jax.random.key(0))
    return jrp.insert(pool, items, score=items["number"] * 7 % 11 - 5, priority=items["number"] % 5)


def _filled_pool(capacity, **options):
    items = pool_items(0, 50)
    return insert(jrp.init_pool(jax.tree.map(lambda x: x[0], items), capacity, **options), items)


def best_items():
    return _filled_pool(20, evict=jrp.LowestScore(), priority=PRIORITY)


def reservoir():
    """Returns a reservoir that is not yet full, so its items do not depend on JAX's version."""
    return _filled_pool(RESERVOIR_CAPACITY, evict=jrp.Reservoir())


def on_the_host():
    data = steps(0, 50)
    example = jax.tree.map(lambda x: x[0, 0], data)
    replay = jrp.host.Replay(example, 16, num_envs=2, priority=PRIORITY, seed=7)
    replay.extend(data, priority=data.action % 5)
    return replay


DROP_INS = {
    "uniform": fbx.make_trajectory_buffer(2, 8, 2, 2, 2, max_length_time_axis=6),
    "prioritised": fbx.make_prioritised_trajectory_buffer(2, 8, 2, 2, 2, max_length_time_axis=6),
    "queue": fbx.make_trajectory_queue(6, 2, 4, 3),
}


def drop_in(name):
    buffer, batch = DROP_INS[name], np.arange(8).reshape(2, 4)
    state = buffer.add(buffer.init(0), batch)
    if name == "prioritised":
        state = buffer.set_priorities(state, [1], [9.0])
    if name == "queue":
        state, _ = buffer.sample(state)
    state = buffer.add(state, batch + 10)
    if name == "prioritised":  # Releases 0.2 and 0.3 rounded these new priorities down.
        state = buffer.set_priorities(state, [0, 2, 3, 5], [3.0] * 4, priority_exponent=1)
    return state


VALUES = {make.__name__: make for make in (plain, rich, rich_from_a_gpu, ring, normalizer)}
SINCE_0_2 = {make.__name__: make for make in (episodes, windows)}
SINCE_0_3 = {make.__name__: make for make in (differentiable, best_items, reservoir)}
ALL_VALUES = VALUES | SINCE_0_2 | SINCE_0_3


def write(archive):
    state = {
        "step": 50,
        "replay": {name: make() for name, make in ALL_VALUES.items()},
        "drop_in": {name: drop_in(name) for name in DROP_INS},
    }
    with tempfile.TemporaryDirectory() as folder, orbax.StandardCheckpointer() as checkpointer:
        root = Path(folder)
        for name, value in state["replay"].items():
            jrp.save(root / "save" / name, value)
        for name, value in state["drop_in"].items():
            jrp.save(root / "save" / name, value)
        on_the_host().save(root / "save" / "on_the_host")
        (root / "flax.msgpack").write_bytes(flax.serialization.to_bytes(state))
        checkpointer.save(root / "orbax", state)
        checkpointer.wait_until_finished()
        for note in root.rglob("commit_success.txt"):
            # This file holds only the absolute path of the temporary folder, so empty it.
            note.write_text("")
        shutil.make_archive(archive.removesuffix(".zip"), "zip", root)


if __name__ == "__main__":
    write(sys.argv[1])
