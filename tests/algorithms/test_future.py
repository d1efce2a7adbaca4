import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxreplay as jrp
from tests.helpers import KEY, assert_frequencies, filled, path, pick, step, stored
from tests.scripts import Setup, World, scripts


def goals(buffer, index, **options):
    return jax.device_get(jrp.transitions(buffer, jrp.future(buffer, KEY, index, **options)))


@pytest.mark.parametrize(
    "setup", [Setup(1, 1), Setup(16, 2), Setup(18, 2, min_episode_length=4, stack=3)], ids=str
)
@given(data=st.data())
@pytest.mark.slow
@pytest.mark.gate_cases(2)
def test_goals_match_the_reference_model(setup, data):
    world, buffer, earlier = World(setup), setup.buffer(), []
    for events in data.draw(scripts(setup.num_envs)):
        buffer = world.play(buffer, events)
        earlier.append(jax.device_get(jrp.sample(buffer, KEY, (512, 8))))
    for old in earlier[::-5]:
        final, any_later = goals(buffer, old.index, strategy="final"), goals(buffer, old.index)
        for name in np.unique(old.extras):
            later = world.model.future(name) if name in world.model.names() else []
            names, rows = [entry.name for entry in later] or [0], old.extras == name
            assert (final.valid[rows] == bool(later)).all()
            assert set(final.extras[rows]) == {names[-1]}
            assert set(any_later.extras[rows]) == set(names)


@pytest.mark.slow
def test_goals_come_from_the_same_step_or_a_later_one():
    buffer = filled(path(0, 3))
    index = pick(stored(buffer), np.full(100, 1))
    assert set(goals(buffer, index).next_obs) == {2, 3}
    assert set(goals(buffer, index, strategy="final").next_obs) == {3}


@pytest.mark.parametrize("gamma", [None, 0, 0.6, 1 - 1e-7, 1])
@pytest.mark.slow
def test_goal_probabilities_are_correct_in_an_episode_that_wraps_around_storage(gamma):
    buffer = filled([*path(0, 11), step(11, 12, truncated=True), step(12, 13)], capacity=8)
    options = {} if gamma is None else {"strategy": "geometric", "gamma": gamma}
    reached = goals(buffer, pick(stored(buffer), np.full(20_000, 1)), **options).obs
    probabilities = (1 if gamma is None else gamma) ** np.arange(6)
    assert_frequencies(np.bincount(reached - 6, minlength=6), probabilities)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "future"}, "one of"),
        ({"strategy": "geometric"}, "needs gamma"),
        ({"gamma": 0.9}, "only"),
        ({"strategy": "geometric", "gamma": 2}, "between 0 and 1"),
    ],
)
def test_future_raises_for_an_invalid_strategy_or_gamma(options, message):
    buffer = filled(path(0, 3))
    with pytest.raises(ValueError, match=message):
        jrp.future(buffer, KEY, stored(buffer), **options)
