import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import KEY, PLAIN, assert_frequencies, step, with_priorities


def many_batches(buffer, batches, batch_size):
    keys = jax.random.split(KEY, batches)
    return np.asarray(jax.vmap(lambda key: jrp.sample(buffer, key, batch_size).obs)(keys))


def test_probabilities_and_weights_match_a_worked_example():
    buffer = with_priorities([0, 3, 8], jrp.Prioritized(alpha=0.5, epsilon=1))
    batch = jax.device_get(jrp.sample(buffer, KEY, 60))
    assert set(batch.obs) == {0, 1, 2}
    np.testing.assert_allclose(batch.probability, np.array([1, 2, 3])[batch.obs] / 6, rtol=1e-6)
    np.testing.assert_allclose(batch.weight, 1 / np.array([1, 2, 3])[batch.obs], rtol=1e-6)


@pytest.mark.parametrize("beta", [0.0, 0.4, 1.0])
def test_weights_follow_the_formula(beta):
    buffer = with_priorities([1, 0, 2, 50, 0.1])
    plain = jrp.draw(buffer, KEY, (2, 8), beta=beta, normalize=False)
    expected = (5 * np.asarray(plain.probability)) ** -beta
    np.testing.assert_allclose(plain.weight, expected, rtol=1e-5)
    normalized = jrp.draw(buffer, KEY, (2, 8), beta=beta).weight
    np.testing.assert_allclose(normalized, expected / expected.max(), rtol=1e-5)


def test_priorities_below_the_floor_are_raised_to_it():
    batch = jrp.sample(with_priorities([0, -0.5, -4], jrp.Prioritized(0.5, 0, floor=1)), KEY, 4)
    assert sorted(batch.obs.tolist()) == [0, 1, 2, 2]


@pytest.mark.parametrize(("size", "num_envs"), [(5, 1), (17, 1), (300, 3), (700, 100)])
@pytest.mark.parametrize("batch_size", [1, 7, 100])
@pytest.mark.slow
def test_frequencies(size, num_envs, batch_size):
    priorities = np.random.default_rng(size).integers(0, 6, size)
    drawn = many_batches(with_priorities(priorities, num_envs=num_envs), 20_000, batch_size)
    assert_frequencies(np.bincount(drawn.ravel(), minlength=size), priorities)


@pytest.mark.slow
def test_a_batch_is_stratified():
    priorities = np.random.default_rng(0).random(200)
    counts = np.bincount(jrp.sample(with_priorities(priorities), KEY, 5000).obs, minlength=200)
    assert np.abs(counts - 5000 * priorities / priorities.sum()).max() < 2


@pytest.mark.slow
def test_every_position_in_a_batch_is_drawn_in_proportion_to_priority():
    priorities = np.arange(1, 25)
    drawn = many_batches(with_priorities(priorities), 5000, (4, 6))
    for row in drawn.reshape(5000, -1).T:
        assert_frequencies(np.bincount(row, minlength=24), priorities)


@pytest.mark.slow
def test_each_ensemble_members_batch_is_spread_over_the_whole_buffer():
    for member in np.asarray(jrp.sample(with_priorities(np.ones(1024)), KEY, (4, 256)).obs):
        assert_frequencies(np.bincount(member // 128), np.ones(8))


def test_uniform_ignores_priorities():
    batch = jrp.sample(with_priorities([0, 1, 100]), KEY, 3000, uniform=True)
    assert_frequencies(np.bincount(batch.obs), np.ones(3))
    np.testing.assert_array_equal(batch.weight, 1)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("empty", [True, False])
@pytest.mark.quick_cases(0)
def test_a_total_priority_of_zero_gives_invalid_rows(empty, normalize):
    buffer = jrp.init(step(0, 0), 40, priority=PLAIN) if empty else with_priorities(np.zeros(40))
    batch = jrp.sample(buffer, KEY, 8, gamma=0.5, normalize=normalize)
    for leaf in jax.tree.leaves(batch.replace(index=None)):
        np.testing.assert_array_equal(leaf, 0)


@pytest.fixture(scope="module")
def huge():
    """Returns a buffer with 2**25 slots, which is more than a float32 can count exactly.

    Each transition's `obs` is the number of its slot.
    """
    envs, length = 2**13, 2**12
    buffer = jrp.init(
        step(0, 0), envs * length, num_envs=envs, min_episode_length=length, priority=PLAIN
    )
    zeros = jnp.zeros(envs, jnp.int32)

    def add(t, buffer):
        obs = jnp.arange(envs) * length + t
        transition = jrp.Transition(obs, zeros, zeros, zeros, zeros, obs + 1)
        return jrp.add(buffer, transition, priority=jnp.where(t % 16 == 5, zeros, 1))

    return jax.jit(lambda b: jax.lax.fori_loop(0, length - 3, add, b), donate_argnums=0)(buffer)


@pytest.mark.parametrize(("batches", "batch_size"), [(2**18, 1), (2**10, 256), (1, 2**18)])
@pytest.mark.slow
def test_frequencies_stay_correct_with_tens_of_millions_of_slots(huge, batches, batch_size):
    drawn = many_batches(huge, batches, batch_size).ravel()
    t = np.arange(2**12)
    assert_frequencies(np.bincount(drawn % 2**12, minlength=2**12), (t % 16 != 5) & (t < 2**12 - 3))
    assert_frequencies(np.bincount(drawn >> 17), np.ones(256))
    assert jrp.draw(huge, KEY, 2**18).valid.all()
