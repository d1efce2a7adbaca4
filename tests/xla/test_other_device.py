"""Tests a buffer on one device with a learner on another device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import KEY, PLAIN, step


@pytest.mark.slow
def test_prefetching_and_delayed_priority_updates_work_across_devices(tmp_path):
    learner, home = jax.devices()[-1], jax.devices("cpu")[2]
    buffer = jrp.init(step(0, 0), 3, priority=PLAIN, device=home)
    priorities = {}

    def fetch(t):
        key = jax.device_put(jax.random.fold_in(KEY, t), learner)
        return jax.device_put(jrp.sample(buffer, key, 8), learner)

    batch = fetch(0)
    for t in range(12):
        arrived = jax.device_put((step(t, t + 1), jnp.float32(1)), learner)
        buffer = jrp.add(buffer, arrived[0], priority=arrived[1], donate=True)
        priorities[t], upcoming = 1, fetch(t)
        error = 2 + batch.obs + t  # this batch was sampled in the previous step
        assert error.devices() == {learner}
        buffer = jrp.update_priorities(buffer, batch.index, error, donate=True)
        priorities |= {obs: 2 + obs + t for obs in np.asarray(batch.obs)[batch.valid]}
        batch = upcoming

        stored = {obs: priorities[obs] for obs in range(max(t - 2, 0), t + 1)}
        drawn = jax.device_get(jrp.sample(buffer, KEY, 8))
        probabilities = [stored[obs] / sum(stored.values()) for obs in drawn.obs]
        np.testing.assert_allclose(drawn.probability, probabilities, rtol=1e-6)

    jrp.save(tmp_path, buffer)
    for each in (buffer, jrp.load(tmp_path, device=home)):
        assert all(leaf.devices() == {home} for leaf in jax.tree.leaves(each))
