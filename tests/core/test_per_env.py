import jax
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import KEY, PLAIN, assert_frequencies, step


def ring_of(sizes, priority=None):
    """Returns a ring whose environments store `sizes` items, and its priorities as `[env, t]`.

    Item t of an environment has the value `env * capacity_per_env + t`. If the ring is prioritized,
    the item's priority is `1 + t % 3 + env`.
    """
    capacity_per_env = max(sizes)
    t, env = np.indices((capacity_per_env, len(sizes)))
    mask, scaled_priorities = t < np.array(sizes), 1 + t % 3 + env
    ring = jrp.init_ring(0, t.size, num_envs=len(sizes), priority=priority)
    ring = jrp.extend(
        ring, env * capacity_per_env + t, mask=mask, priority=priority and scaled_priorities
    )
    return ring, (mask * (scaled_priorities if priority else 1)).T


@pytest.mark.parametrize(
    ("sizes", "priority"),
    [((5, 0, 2), None), ((5, 0, 2), PLAIN), ((13, 1), PLAIN), ((40, 90, 7), PLAIN)],
)
@pytest.mark.slow
def test_each_environment_fills_its_block_of_the_batch_with_correct_weights(sizes, priority):
    (ring, scaled_priorities), envs = ring_of(sizes, priority), len(sizes)
    read = jrp.sample(ring, KEY, (1000, 4 * envs), per_env=True, normalize=False, beta=0.5)
    read = jax.device_get(read)
    env = np.repeat(np.arange(envs), 4)
    assert (read.valid == (np.array(sizes)[env] > 0)).all()
    assert (read.data // max(sizes) == env)[read.valid].all()
    assert not read.weight[~read.valid].any()

    actual = (
        scaled_priorities / np.maximum(scaled_priorities.sum(1, keepdims=True), 1) / envs
    ).ravel()
    wanted, drawn = (scaled_priorities / scaled_priorities.sum()).ravel(), read.data[read.valid]
    assert_frequencies(np.bincount(drawn, minlength=actual.size), actual)
    np.testing.assert_allclose(read.probability[read.valid], actual[drawn], rtol=1e-5)
    weight = wanted[drawn] / actual[drawn] * (sum(sizes) * wanted[drawn]) ** -0.5
    np.testing.assert_allclose(read.weight[read.valid], weight, rtol=1e-5)
    normalized = jrp.draw(ring, KEY, (1000, 4 * envs), per_env=True, beta=0.5).weight
    np.testing.assert_allclose(normalized, read.weight / read.weight.max(), rtol=1e-5)


@pytest.mark.slow
def test_environments_are_drawn_independently():
    ring, scaled_priorities = ring_of((4, 4), PLAIN)
    keys = jax.random.split(KEY, 5000)
    rows = jax.vmap(lambda key: jrp.sample(ring, key, 8, per_env=True).data % 4)(keys)
    assert_frequencies(
        np.bincount(rows[:, 0] * 4 + rows[:, 4]), np.outer(*scaled_priorities).ravel()
    )


def test_per_env_draws_one_complete_sequence_from_each_environment():
    frames, rule = jrp.FrameStack(2, axis=-1, concatenate=True), jrp.Starts(3, cross_episodes=True)
    example = step(np.zeros((2, 1)), np.zeros((2, 1)), extras={"policy": np.zeros(3)})
    buffer = jrp.init(example, 64, num_envs=2, frame_stack=frames, starts=rule)
    for t in range(6):
        assert jrp.can_sample(buffer) == (t >= 3)
        assert jrp.can_sample(buffer, per_env=True) == (t >= 5)
        obs, ends = np.full((2, 2, 1), [[[t]], [[10 + t]]]), np.full(2, t == 3)
        transition = jrp.Transition(
            obs, [0, 0], [0, 0], ends, ends, obs + 1, {"policy": np.eye(2, 3)}
        )
        buffer = jrp.add(buffer, transition, mask=[t < 5, 2 <= t < 5])
    assert jrp.can_sample(buffer, 3, per_env=True)
    assert not jrp.can_sample(buffer, 4, per_env=True)

    read = jrp.sequences(buffer, jrp.draw(buffer, KEY, 2, per_env=True), 3, cross_episodes=True)
    assert read.valid.all()
    assert read.obs[:, 1, 0].tolist() == [[0, 12], [12, 13], [0, 14]]
    assert read.extras["policy"][0].tolist() == np.eye(2, 3).tolist()


def test_per_env_raises_unless_the_batch_size_is_a_multiple_of_num_envs():
    with pytest.raises(ValueError, match=r"multiple of 2, got \(2, 3\)"):
        jrp.draw(ring_of((1, 1))[0], KEY, (2, 3), per_env=True)
