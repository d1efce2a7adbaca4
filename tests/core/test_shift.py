"""Tests of `shift` and `locate`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxreplay as jrp
from tests.helpers import KEY, filled, path, step
from tests.scripts import Setup, World, scripts, stack

TWO_EPISODES = [*path(0, 3), step(3, 4, terminated=True), *path(10, 12)]
STEPS = [-(2**31), -7, -3, -2, -1, 0, 1, 2, 3, 7, 2**31 - 1]


def obs_at(buffer, index):
    """Returns the observations at `index`, with None where the index is invalid."""
    read = jax.device_get(jrp.transitions(buffer, index))
    return np.where(read.valid, read.obs, None).tolist()


@pytest.fixture(scope="module")
def buffer():
    return filled(TWO_EPISODES)


@pytest.fixture(scope="module")
def second(buffer):
    return jrp.peek(buffer).index[1]


def test_shift_and_locate_match_a_worked_example(buffer, second):
    steps = [2, 3, -1, -2]
    assert obs_at(buffer, jrp.shift(buffer, second, steps)) == [3, None, 0, None]
    assert obs_at(buffer, jrp.shift(buffer, second, steps, clip=True)) == [3, 3, 0, 0]
    where = jax.tree.map(lambda leaf: leaf.item(), jrp.locate(buffer, second))
    assert where == jrp.Location(env=0, step=1, remaining=2, age=4, finished=True, valid=True)


def test_clipping_moves_every_goal_past_the_episode_end_to_the_last_step(buffer, second):
    steps = jax.random.geometric(KEY, 0.1, (20_000,)) - 1
    goals = jrp.transitions(buffer, jrp.shift(buffer, second, steps, clip=True)).obs
    assert abs((goals == 3).mean() - 0.81) < 0.015


@pytest.mark.parametrize(
    "setup",
    [Setup(12, 2, min_episode_length=4), Setup(1, 1), Setup(5, 1, stack=3), Setup(27, 3, 100)],
    ids=str,
)
@given(data=st.data())
@pytest.mark.slow
@pytest.mark.gate_cases(0)
def test_shift_and_locate_match_the_reference_model_for_old_and_new_indices(setup, data):
    world, buffer, earlier = World(setup), setup.buffer(), []
    for events in data.draw(scripts(setup.num_envs)):
        buffer = world.play(buffer, events)
        earlier.append(jax.device_get(jrp.peek(buffer)))
    model = world.model
    for old in earlier[::-3]:
        names = old.data.extras.ravel().tolist()
        for clip in (False, True):
            moved = jrp.shift(buffer, old.index[None], np.reshape(STEPS, (-1, 1, 1)), clip=clip)
            expected = [model.shift(name, k, clip) or 0 for k in STEPS for name in names]
            assert np.ravel(jrp.items(buffer, moved).data.extras).tolist() == expected
        where = jax.tree.map(np.ravel, jrp.locate(buffer, old.index))
        for row, name in enumerate(names):
            found = {field: value[row] for field, value in vars(where).items()}
            assert found.pop("valid") == (name in model.names())
            assert found == (model.locate(name) if where.valid[row] else dict.fromkeys(found, 0))


@pytest.mark.parametrize("clip", [False, True])
def test_shifting_a_stale_index_gives_an_invalid_index_that_writes_nothing(clip):
    buffer = filled(path(0, 4), capacity=4)
    oldest = jrp.peek(buffer).index[0]
    buffer = jrp.add(buffer, step(4, 5))
    moved = jrp.shift(buffer, oldest, np.arange(-5, 6), clip=clip)
    assert obs_at(buffer, moved) == [None] * 11
    assert not jrp.peek(jrp.update_rewards(buffer, moved, np.ones(11))).data.reward.any()


def test_an_index_shifted_past_the_newest_step_stays_invalid_after_an_add(buffer):
    beyond = jrp.shift(buffer, jrp.peek(buffer).index[5], 1)
    assert obs_at(jrp.add(buffer, step(12, 13)), beyond) is None


@pytest.mark.parametrize(
    "far", [2**32 + 1, np.uint32(2**32 - 1), jnp.uint32(2**32 - 1), jnp.int8(127)], ids=repr
)
def test_very_large_steps_do_not_overflow(buffer, second, far):
    assert obs_at(buffer, jrp.shift(buffer, second, far)) is None
    assert obs_at(buffer, jrp.shift(buffer, second, far, clip=True)) == 3


def test_steps_may_be_traced(buffer, second):
    def move(steps):
        return jrp.shift(buffer, second, steps)

    steps = jnp.array([2, 3, -1, -2])
    one_by_one = stack([move(k) for k in steps])
    assert (jax.vmap(move)(steps) == one_by_one).all()
    assert (jax.lax.map(move, steps) == one_by_one).all()


def test_shift_and_locate_raise_for_invalid_arguments(buffer):
    index = jrp.peek(buffer).index[:4]
    for steps in (np.zeros((4, 1), int), [1, 2, 3]):
        with pytest.raises(ValueError, match=r"expected \(\) or the index's \(4,\).*index\[None\]"):
            jrp.shift(buffer, index, steps)
    for steps in (1.5, True):
        with pytest.raises(TypeError, match="steps must be integers"):
            jrp.shift(buffer, index, steps)
    with pytest.raises(TypeError, match="must be a Buffer"):
        jrp.shift(index, buffer, 1)
    with pytest.raises(TypeError, match="must be a Buffer"):
        jrp.locate(index, buffer)
