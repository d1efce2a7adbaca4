import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxreplay as jrp
from tests.helpers import KEY, PLAIN, assert_frequencies, filled, path, pick, step
from tests.scripts import Setup, World, scripts

RULES = [
    (Setup(1, 1), jrp.Starts()),
    (Setup(4, 1), jrp.Starts(4)),
    (Setup(12, 2, min_episode_length=16), jrp.Starts(2, burn_in=1, period=2)),
    (Setup(14, 2, min_episode_length=3), jrp.Starts(3, burn_in=2, cross_episodes=True, period=3)),
    (Setup(16, 2, min_episode_length=4, stack=3), jrp.Starts(2, full_stack=True)),
    (Setup(7, 1, 16, stack=2), jrp.Starts(3, cross_episodes=True, full_stack=True)),
]


@pytest.mark.slow
@pytest.mark.parametrize(("setup", "rule"), RULES, ids=range(len(RULES)))
@given(data=st.data(), seed=st.integers(0, 100))
def test_starts_and_their_chances_match_the_log(setup, rule, data, seed):
    world, rng = World(setup), np.random.default_rng(seed)
    model, buffer = world.model, setup.buffer(starts=rule, priority=PLAIN)
    for events in data.draw(scripts(setup.num_envs)):
        if events == "clear":
            buffer = world.play(buffer, events)
        else:
            (each, mask), priority = world.step(events), rng.integers(0, 4, setup.num_envs)
            buffer = jrp.add(buffer, each, mask=mask, priority=priority)
            model.prioritize(each.extras, priority, new=True)
        starts = model.starts(rule)
        even = jax.device_get(jrp.sample(buffer, KEY, 256, uniform=True))
        assert set(even.extras[even.valid]) == starts
        assert jrp.stats(buffer).starts.sum() == len(starts)
        assert jrp.can_sample(buffer) == bool(starts) == even.valid.all()

        # Also steps that are no starts, or not yet, whose priority must wait for them.
        around = jrp.sequences(buffer, pick(even.index, 0), 5, burn_in=1, cross_episodes=True)
        priority = np.where(rng.random(6) < 0.5, rng.integers(0, 4, 6), np.nan)
        buffer = jrp.update_priorities(buffer, around.index, priority)
        model.prioritize(around.extras.tolist(), priority)

        batch = jax.device_get(jrp.sample(buffer, KEY, 256, normalize=False))
        chances = model.chances(1, among=starts)
        assert set(batch.extras[batch.valid]) == set(chances)
        expected = [chances.get(name, 0) for name in batch.extras]
        np.testing.assert_allclose(batch.probability, expected, rtol=1e-5)
        np.testing.assert_allclose(
            batch.weight * batch.probability * len(starts), batch.valid, rtol=1e-5
        )


@pytest.mark.parametrize("priority", [None, PLAIN])
def test_full_windows_of_a_wrapped_ring(priority):
    buffer = filled(path(0, 7), capacity=5, starts=jrp.Starts(3), priority=priority)
    read = jrp.sequences(buffer, jrp.draw(buffer, KEY, 3000), 3)
    windows, counts = np.unique(read.obs.T, axis=0, return_counts=True)
    assert windows.tolist() == [[2, 3, 4], [3, 4, 5], [4, 5, 6]]
    assert_frequencies(counts, np.ones(3))
    np.testing.assert_allclose(read.probability, 1 / 3, rtol=1e-6)


def test_can_sample_waits_for_a_full_window():
    buffer = filled(path(0, 2), starts=jrp.Starts(3))
    assert not jrp.can_sample(buffer)
    assert not jrp.draw(buffer, KEY, 2).valid.any()
    buffer = jrp.add(buffer, step(2, 3))
    assert jrp.can_sample(buffer, 3)
    assert not jrp.can_sample(buffer, 4)


@pytest.mark.parametrize(
    ("starts", "error", "message"),
    [
        (lambda: 3, TypeError, r"Starts\(length=80\)"),
        (lambda: jrp.Starts(0), ValueError, "length"),
        (lambda: jrp.Starts(period=0), ValueError, "period"),
        (lambda: jrp.Starts(period=2**31), ValueError, "limit"),
        (lambda: jrp.Starts(4, burn_in=1), ValueError, "capacity to at least 10"),
        (lambda: jrp.Starts(full_stack=True), ValueError, "no frame_stack"),
    ],
)
def test_bad_rules(starts, error, message):
    with pytest.raises(error, match=message):
        jrp.init(step(0, 1), 8, num_envs=2, starts=starts())
