"""Compares the buffer with the reference model in `tests/model.py`, an unbounded Python log."""

import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxreplay as jrp
from tests.helpers import KEY, pick
from tests.scripts import Setup, World, recorded, scripts

SETUPS = [
    Setup(1, 1),
    Setup(4, 2, min_episode_length=16, stack=2, n_step=5),
    Setup(5, 1, n_step=3),
    Setup(10, 3, n_step=2, reward_shape=(2,)),
    Setup(14, 2, min_episode_length=3, n_step=4),
    Setup(9, 1, min_episode_length=100, stack=1, n_step=2),
    Setup(12, 2, stack=3, padding="repeat", n_step=3),
    Setup(16, 2, min_episode_length=4, stack=4, n_step=3),
    Setup(5, 1, min_episode_length=2, stack=5, padding="repeat", n_step=7),
    Setup(10, 2, min_episode_length=3, n_step=4, reward_shape=(2,), discount_shape=(2,)),
    Setup(6, 1, stack=2, n_step=3, reward_shape=(2, 1), discount_shape=()),
]


def assert_rows_match(batch, model, n_step, gamma):
    batch = jax.device_get(batch)
    for name, row in zip(*np.unique(batch.extras, return_index=True), strict=True):
        if batch.valid[row]:
            for field, expected in model.read(name, n_step, gamma).items():
                np.testing.assert_array_equal(getattr(batch, field)[row], expected, field)


def assert_stats_match(buffer, model):
    stats = jax.device_get(jrp.stats(buffer))
    assert stats.sizes.tolist() == [len(model.stored(env)) for env in range(len(model.logs))]
    counts = stats.overwritten, stats.evicted, stats.breaks, stats.refused
    assert counts == (model.overwritten, model.evicted, model.breaks, model.refused)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
@given(data=st.data(), gamma=st.sampled_from([0.5, 1.0, 0.0]))
@pytest.mark.quick_cases(0)
@pytest.mark.gate_cases(3, 7, 9)
@pytest.mark.optimized_cases(3)
def test_every_read_matches_the_log(setup, data, gamma):
    world, buffer, earlier = World(setup), setup.buffer(), []
    model, read = world.model, {"n_step": setup.n_step, "gamma": gamma}
    for events in data.draw(scripts(setup.num_envs)):
        buffer = world.play(buffer, events)
        batch = jax.device_get(jrp.sample(buffer, KEY, 512, **read))
        assert set(batch.extras[batch.valid]) == model.names()
        assert batch.valid.all() == bool(model.names())
        assert_rows_match(batch, model, **read)
        assert_stats_match(buffer, model)
        earlier.append(batch)

    for old in earlier:
        again = jax.device_get(jrp.transitions(buffer, old.index, **read))
        np.testing.assert_array_equal(again.valid, np.isin(old.extras, list(model.names())))
        np.testing.assert_array_equal(again.extras, old.extras * again.valid)
        assert_rows_match(again, model, **read)


@pytest.mark.parametrize("setup", [*SETUPS[:2], *SETUPS[6:8], Setup(36, 2, 2, n_step=2)], ids=str)
@given(data=st.data(), seed=st.integers(0, 100))
@pytest.mark.slow
@pytest.mark.gate_cases(3)
def test_priorities_match_the_log(setup, data, seed):
    world, rng, earlier = World(setup), np.random.default_rng(seed), []
    model, read = world.model, {"n_step": setup.n_step, "gamma": 0.5}
    buffer = setup.buffer(priority=jrp.Prioritized(alpha=0.5, epsilon=0))

    def priorities(count):
        return rng.choice([0, 0.25, 1, -2, 3, 4, np.nan, np.inf], count)

    for events in data.draw(scripts(setup.num_envs)):
        if events == "clear" or rng.random() < 0.5:
            buffer = world.play(buffer, events)
        else:
            (step, mask), priority = world.step(events), priorities(setup.num_envs)
            buffer = jrp.add(buffer, step, mask=mask, priority=priority)
            model.prioritize(step.extras, priority, new=True)
        if earlier:
            old, priority = pick(earlier[rng.integers(len(earlier))], np.s_[:4]), priorities(4)
            buffer = jrp.update_priorities(buffer, old.index, priority)
            model.prioritize(old.extras, priority)
        # Sampling is stratified, so 512 rows include every transition with a nonzero priority.
        batch = jax.device_get(jrp.sample(buffer, KEY, 512, **read))
        probabilities = model.probabilities(0.5)
        assert set(batch.extras[batch.valid]) == set(probabilities)
        assert batch.valid.all() == bool(probabilities)
        expected = [probabilities.get(name, 0) for name in batch.extras]
        np.testing.assert_allclose(batch.probability, expected, rtol=1e-5)
        assert_rows_match(batch, model, **read)
        assert_stats_match(buffer, model)
        earlier.append(batch)


@pytest.mark.slow
def test_a_wide_block_matches_the_log():
    """On an accelerator, one `extend` of 256 environments would expose a race between writes."""
    setup = Setup(2048, 256, min_episode_length=4, stack=2)
    steps, mask, model = recorded(setup, seed=0, steps=24)
    buffer = jrp.extend(setup.buffer(), steps, mask=mask)
    batch = jax.device_get(jrp.transitions(buffer, jrp.peek(buffer).index, n_step=3, gamma=0.5))
    batch = pick(batch, batch.valid)
    assert set(batch.extras) == model.names()
    assert_rows_match(batch, model, 3, 0.5)
    assert_stats_match(buffer, model)


@pytest.mark.parametrize("capacity", [4, 7, 12])
@pytest.mark.parametrize("shortest", [1, 2, 5])
@given(extra_steps=st.lists(st.integers(0, 2), min_size=8, max_size=20))
@pytest.mark.slow
def test_long_enough_episodes_fill_the_buffer(capacity, shortest, extra_steps):
    setup = Setup(capacity, 1, min_episode_length=shortest, stack=3)
    world, buffer = World(setup), setup.buffer()
    for extra in extra_steps:
        for event in ["step"] * (shortest + extra - 1) + ["truncated"]:
            buffer = world.play(buffer, [event])
            assert int(jrp.size(buffer)) == min(world.count, capacity)
