import chex
import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxreplay as jrp
from tests.helpers import KEY, PLAIN, assert_frequencies, filled, path, pick, step
from tests.scripts import Setup, World, scripts, stack

EPISODES = [
    (Setup(1, 1), jrp.Starts(episodes=True)),
    (Setup(8, 2), jrp.Starts(episodes=True)),
    (Setup(14, 2, min_episode_length=16, stack=2), jrp.Starts(2, episodes=True)),
]
RULES = [
    (Setup(1, 1), jrp.Starts()),
    (Setup(4, 1), jrp.Starts(4)),
    (Setup(12, 2, min_episode_length=16), jrp.Starts(2, burn_in=1, period=2)),
    (Setup(14, 2, min_episode_length=3), jrp.Starts(3, burn_in=2, cross_episodes=True, period=3)),
    (Setup(16, 2, min_episode_length=4, stack=3), jrp.Starts(2, full_stack=True)),
    (Setup(7, 1, 16, stack=2), jrp.Starts(3, cross_episodes=True, full_stack=True)),
    *EPISODES,
    (Setup(3, 1), jrp.Starts(period=3)),
    (Setup(14, 2, min_episode_length=4, stack=2), jrp.Starts(2, period=3, full_stack=True)),
]


@pytest.mark.slow
@pytest.mark.parametrize(("setup", "rule"), RULES, ids=range(len(RULES)))
@given(data=st.data(), seed=st.integers(0, 100))
@pytest.mark.gate_cases(0)
def test_starts_and_their_probabilities_match_the_reference_model(setup, rule, data, seed):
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
        uniform_batch = jax.device_get(jrp.sample(buffer, KEY, 256, uniform=True))
        assert set(uniform_batch.extras[uniform_batch.valid]) == starts
        assert jrp.stats(buffer).starts.sum() == len(starts)
        assert uniform_batch.valid.all() == bool(starts)
        assert jrp.can_sample(buffer) == bool(model.probabilities(1, among=starts))

        # The update includes steps that are not allowed starts. Such a step's priority must take
        # effect only if the step becomes an allowed start later.
        around = jrp.sequences(
            buffer, pick(uniform_batch.index, 0), 5, burn_in=1, cross_episodes=True
        )
        priority = np.where(rng.random(6) < 0.5, rng.integers(0, 4, 6), np.nan)
        buffer = jrp.update_priorities(buffer, around.index, priority)
        model.prioritize(around.extras.tolist(), priority)

        batch = jax.device_get(jrp.sample(buffer, KEY, 256, normalize=False))
        probabilities = model.probabilities(1, among=starts)
        assert set(batch.extras[batch.valid]) == set(probabilities)
        expected = [probabilities.get(name, 0) for name in batch.extras]
        np.testing.assert_allclose(batch.probability, expected, rtol=1e-5)
        np.testing.assert_allclose(
            batch.weight * batch.probability * len(starts), batch.valid, rtol=1e-5
        )


@pytest.mark.parametrize("priority", [None, PLAIN])
def test_complete_sequences_are_equally_likely_after_the_buffer_wraps_around(priority):
    buffer = filled(path(0, 7), capacity=5, starts=jrp.Starts(3), priority=priority)
    read = jrp.sequences(buffer, jrp.draw(buffer, KEY, 3000), 3)
    windows, counts = np.unique(read.obs.T, axis=0, return_counts=True)
    assert windows.tolist() == [[2, 3, 4], [3, 4, 5], [4, 5, 6]]
    assert_frequencies(counts, np.ones(3))
    np.testing.assert_allclose(read.probability, 1 / 3, rtol=1e-6)


def episodes(*lengths, running=0):
    """Returns the steps of finished episodes of these lengths, then `running` unfinished steps.

    The observations of finished episode e are 100 * e, 100 * e + 1 and so on.
    """
    ended = [path(100 * e, 100 * e + length) for e, length in enumerate(lengths)]
    steps = [x.replace(truncated=x is each[-1]) for each in ended for x in each]
    return steps + path(900, 900 + running)


def test_whole_episodes_are_equally_likely_until_their_first_step_is_overwritten():
    buffer = filled(episodes(2, 5, running=1), capacity=8, starts=jrp.Starts(episodes=True))
    batch = jrp.sample(buffer, KEY, 2000)
    firsts, counts = np.unique(batch.obs, return_counts=True)
    assert firsts.tolist() == [0, 100]
    assert_frequencies(counts, [1, 1])
    assert (batch.probability == 0.5).all()
    assert set(jrp.sample(jrp.add(buffer, step(901, 902)), KEY, 2000).obs.tolist()) == {100}


@pytest.mark.parametrize("terminated", [True, False], ids=["flag", "unflagged reset"])
def test_a_period_leaves_out_no_episodes_last_step(terminated):
    steps = [*path(0, 9), step(9, 10, terminated=terminated), *path(100, 110)]
    buffer = filled(steps, capacity=32, starts=jrp.Starts(length=3, burn_in=2, period=3))
    batch = jrp.sample_sequences(buffer, KEY, 512)
    assert batch.valid.all()
    assert set(batch.obs[2].tolist()) == {3, 6, 7, 103, 106}
    assert ((batch.terminated | batch.truncated).any(0) == (batch.obs[2] == 7)).all()


def test_an_unflagged_reset_or_a_rejected_step_finishes_an_episode():
    steps = [x.replace(action=np.int8(0)) for x in [*path(0, 2), step(7, 8, terminated=True)]]
    buffer = filled(steps, capacity=8, starts=jrp.Starts(episodes=True))
    assert set(jrp.sample(buffer, KEY, 2000).obs.tolist()) == {0, 7}
    buffer = jax.jit(jrp.add)(jrp.add(buffer, step(20, 21)), step(21, 22, action=1000))
    assert set(jrp.sample(buffer, KEY, 2000).obs.tolist()) == {0, 7, 20}


@pytest.mark.slow
@pytest.mark.parametrize(("setup", "rule"), EPISODES, ids=range(len(EPISODES)))
@given(data=st.data())
def test_extend_gives_the_same_episode_starts_as_repeated_add(setup, rule, data):
    world, script = World(setup), data.draw(scripts(setup.num_envs, clears=False))
    one_by_one = in_blocks = setup.buffer(starts=rule, priority=PLAIN)
    side, steps = jrp.validation_split(KEY, 0.5)[0], [world.step(x) for x in script * 4]
    for first in range(0, len(steps), 4):
        block, mask = stack(steps[first : first + 4])
        in_blocks = jrp.extend(in_blocks, block, mask=mask)
        for each, mask in steps[first : first + 4]:
            one_by_one = jrp.add(one_by_one, each, mask=mask)
        for options in ({}, {"split": side, "uniform": True}):
            chex.assert_trees_all_equal(
                *(jrp.sample(each, KEY, 64, **options) for each in (in_blocks, one_by_one))
            )


def test_can_sample_is_false_until_a_complete_sequence_is_stored():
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
        (lambda: jrp.Starts(episodes=True, burn_in=1), ValueError, "takes no burn_in"),
        (lambda: jrp.Starts(episodes=True, cross_episodes=True), ValueError, "cross_episodes"),
        (lambda: jrp.Starts(episodes=True, period=2), ValueError, "period"),
        (lambda: jrp.Starts(episodes=True, full_stack=True), ValueError, "takes no .*full_stack"),
    ],
)
def test_invalid_starts_options_raise(starts, error, message):
    with pytest.raises(error, match=message):
        jrp.init(step(0, 1), 8, num_envs=2, starts=starts())
