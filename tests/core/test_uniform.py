import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.xla.random import expand, random_below
from tests.helpers import KEY, assert_frequencies, filled, path, step


def add_values(buffer, values, mask=None):
    values = np.asarray(values)
    zeros = np.zeros_like(values)
    return jrp.add(buffer, jrp.Transition(values, zeros, zeros, zeros, zeros, values), mask=mask)


def test_a_masked_step_is_never_drawn():
    buffer = add_values(jrp.init(step(0, 0), 12, num_envs=3), [1, 2, 3], mask=[1, 0, 1])
    buffer = add_values(buffer, [4, 5, 6])
    batch = jrp.sample(buffer, KEY, 20_000)
    assert jrp.size(buffer) == 5
    np.testing.assert_allclose(batch.probability, 0.2)
    np.testing.assert_array_equal(batch.weight, 1)
    assert_frequencies(np.bincount(batch.obs), [0, 1, 0, 1, 1, 1, 1])


@pytest.mark.parametrize("num_envs", [1, 5, 70])
@pytest.mark.quick_cases(0)
def test_draws_are_uniform_when_environments_store_different_amounts(num_envs):
    # Some environments stay empty, and others add more than their capacity and wrap around.
    adds = np.arange(9, 9 + num_envs) % 11
    buffer = jrp.init(step(0, 0), 7 * num_envs, num_envs=num_envs)
    for t in range(10):
        buffer = add_values(buffer, 10 * np.arange(num_envs) + t, mask=t < adds)
    t = np.arange(10)[None]
    expected = (t < adds[:, None]) & (t >= adds[:, None] - 7)
    drawn = jrp.sample(buffer, KEY, 100_000).obs
    assert_frequencies(np.bincount(drawn, minlength=10 * num_envs), expected.ravel())


def test_a_batch_shape_gives_each_ensemble_member_a_different_batch():
    batch = jrp.sample(filled(path(0, 16)), KEY, (3, 64))
    assert all(leaf.shape == (3, 64) for leaf in jax.tree.leaves(batch))
    assert len({tuple(member) for member in batch.obs.tolist()}) == 3


@pytest.mark.parametrize("limit", [1, 3, 2**16 + 1, 3 * 2**29, 2**31 - 1])
def test_random_integers_use_all_64_bits(limit):
    high, low = (expand(seed, 1000).tolist() for seed in jax.random.bits(KEY, (2, 2), jnp.uint32))
    expected = [((h << 32) + lo) * limit >> 64 for h, lo in zip(high, low, strict=True)]
    assert random_below(KEY, (1000,), jnp.int32(limit)).tolist() == expected
