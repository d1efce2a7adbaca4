import chex
import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxreplay as jrp
from tests.helpers import KEY, filled, path, pick, step, stored, with_priorities
from tests.scripts import Setup, World, scripts

TWO_EPISODES = [step(0, 1), step(1, 2, terminated=True), *path(10, 12), step(12, 13, 0, True)]


def assert_window_matches(sequence, entries, model):
    for t, entry in enumerate(entries):
        actual = pick(sequence.replace(index=None, start=None), t)
        if entry is None:
            assert not any(np.any(leaf) for leaf in jax.tree.leaves(actual))
            continue
        expected = model.read(entry.name, 1, 1) | {"is_first": entry.is_first, "valid": True}
        del expected["discount"], expected["steps"]
        for field, value in (expected | {"extras": entry.name}).items():
            np.testing.assert_array_equal(getattr(actual, field), value, field)


@pytest.mark.parametrize(
    ("setup", "window"),
    [
        (Setup(1, 1), (2, 1, True)),
        (Setup(4, 1), (6, 5, False)),
        (Setup(12, 2, reward_shape=(2,)), (3, 2, True)),
        (Setup(16, 2, min_episode_length=4, stack=3), (4, 2, False)),
        (Setup(14, 2, min_episode_length=3, stack=2, padding="repeat"), (5, 0, True)),
    ],
    ids=str,
)
@given(data=st.data())
@pytest.mark.slow
@pytest.mark.gate_cases(1, 2)
def test_sequences_match_the_reference_model(setup, window, data):
    world, buffer, earlier = World(setup), setup.buffer(), []
    model, (length, burn_in, cross) = world.model, window
    for events in data.draw(scripts(setup.num_envs)):
        buffer = world.play(buffer, events)
        earlier.append(jax.device_get(jrp.sample(buffer, KEY, 16)))

    for old in earlier[::-4]:
        read = jrp.sequences(buffer, old.index, length, burn_in=burn_in, cross_episodes=cross)
        read = jax.device_get(read)
        chex.assert_trees_all_equal(read.start, old.index)
        again = jrp.transitions(buffer, read.index)
        chex.assert_trees_all_equal((again.valid, again.extras), (read.valid, read.extras))
        for name, row in zip(*np.unique(old.extras, return_index=True), strict=True):
            is_stored = name in model.names()
            entries = model.window(name, *window) if is_stored else [None] * (burn_in + length)
            assert_window_matches(pick(read.replace(start=None), np.s_[:, row]), entries, model)


def test_a_sequence_stops_at_its_episodes_end():
    buffer = filled(TWO_EPISODES)
    read = jrp.sequences(buffer, pick(stored(buffer), [0, 2]), 4)
    assert read.valid.T.tolist() == [[1, 1, 0, 0], [1, 1, 1, 0]]
    assert read.weight is read.probability is None


def test_is_first_marks_each_episode_start_when_crossing_episodes():
    buffer = filled(TWO_EPISODES)
    read = jrp.sequences(buffer, pick(stored(buffer), 0), 4, cross_episodes=True)
    assert read.is_first.tolist() == [1, 0, 1, 0]
    assert read.next_obs.tolist() == [1, 2, 11, 12]


def test_shapes_and_weights_follow_the_draw():
    buffer = with_priorities([1, 2, 3, 4])
    chosen = jrp.draw(buffer, KEY, (2, 3))
    read = jrp.sequences(buffer, chosen, 4, burn_in=1)
    assert read.obs.shape == read.index.shape == (5, 2, 3)
    chex.assert_trees_all_equal(
        (read.start, read.weight, read.probability, pick(read.index, 1)),
        (chosen.index, chosen.weight, chosen.probability, chosen.index),
    )
    assert not jrp.sequences(jrp.clear(buffer), chosen, 4, burn_in=1).weight.any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"length": 0}, ValueError, "length"),
        ({"length": 2**29}, ValueError, "limit"),
        ({"length": 2, "burn_in": -1}, ValueError, "burn_in"),
        ({"length": 2, "cross_episodes": 1}, TypeError, "cross_episodes"),
    ],
)
def test_sequences_raises_for_invalid_options(options, error, message):
    buffer = filled(TWO_EPISODES)
    with pytest.raises(error, match=message):
        jrp.sequences(buffer, stored(buffer), **options)
