"""`extend` writes many steps at once, and leaves every array as a loop of `add` would."""

import re

import chex
import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxreplay as jrp
from tests.core.test_against_model import assert_stats_match
from tests.helpers import PLAIN, path, pick, step
from tests.scripts import Setup, World, scripts, stack

# Under jit, a step with an integer out of range is rejected and counted instead of raising.
ADD, EXTEND = jax.jit(jrp.add), jax.jit(jrp.extend)
ACROSS_EPISODES = jrp.Starts(3, burn_in=1, cross_episodes=True, period=2)
FULL_STACKS = jrp.Starts(3, cross_episodes=True, full_stack=True)
# The last value of each case is the number of steps in each call. The cases cover calls that fill
# part of the buffer, fill it exactly, and overwrite some of their own steps.
CASES = [
    (Setup(1, 1), None, 3),
    (Setup(10, 2, reward_shape=(2,)), None, 5),
    (Setup(14, 2, min_episode_length=3), None, 13),
    (Setup(80, 2, min_episode_length=100, stack=2), None, 20),
    (Setup(17 * 20, 17), None, 8),  # enough environments to be written one at a time
    (Setup(16, 2), ACROSS_EPISODES, 8),
    (Setup(18, 2, min_episode_length=4), jrp.Starts(2, burn_in=1, period=2), 6),
    (Setup(16, 2, min_episode_length=2, stack=2), FULL_STACKS, 11),
]


@pytest.mark.slow
@pytest.mark.parametrize(("setup", "starts", "time"), CASES, ids=lambda each: str(each)[:20])
@given(data=st.data(), seed=st.integers(0, 100))
def test_extend_equals_repeated_add(setup, starts, time, data, seed):
    world, rng = World(setup), np.random.default_rng(seed)
    script = data.draw(scripts(setup.num_envs, clears=False)) * 4 * time
    at_once = one_by_one = setup.buffer(priority=PLAIN, starts=starts)
    for first in range(0, 4 * time, time):
        steps, mask = stack([world.step(events) for events in script[first : first + time]])
        priority = rng.choice([0.5, 2 + first, -3 - first, np.nan], mask.shape)
        world.model.refused += (np.isnan(priority) & mask).sum()
        for t in range(time):
            one_by_one = jrp.add(one_by_one, pick(steps, t), mask=mask[t], priority=priority[t])
        at_once = jrp.extend(at_once, steps, mask=mask, priority=priority)
        chex.assert_trees_all_equal(*jax.device_get((at_once, one_by_one)))
        assert_stats_match(at_once, world.model)


@pytest.mark.parametrize("time", [4, 11])
@given(seed=st.integers(0, 1000))
@pytest.mark.slow
def test_extend_rejects_the_same_steps_as_repeated_add(time, seed):
    rng, t = np.random.default_rng(seed), np.arange(time)
    example = step(0, 0, action=np.uint8(0))
    for at_once in (jrp.init(example, 4), jrp.init_ring(example, 4, priority=PLAIN)):
        one_by_one = at_once
        for first in (0, time):
            action, mask = rng.choice([1, 1, 300], time), rng.random(time) < 0.9
            obs = first + t + (rng.random(time) < 0.2)
            steps = jrp.Transition(obs, action, t * 1.0, t < 0, t < 0, first + t + 1)
            for each in t:
                one_by_one = ADD(one_by_one, pick(steps, each), mask=mask[each])
            at_once = EXTEND(at_once, steps, mask=mask)
            chex.assert_trees_all_equal(*jax.device_get((at_once, one_by_one)))


def test_extend_with_zero_steps_leaves_a_prioritized_buffer_unchanged():
    buffer = jrp.init(step(0, 0), 4, priority=PLAIN)
    chex.assert_trees_all_equal(jrp.extend(buffer, pick(stack(path(0, 1)), np.s_[:0])), buffer)


def test_a_rollout_is_written_without_a_loop():
    buffer, steps = jrp.init(step(0, 0), 1000, min_episode_length=8), stack(path(0, 128))
    program = EXTEND.lower(buffer, steps).as_text()
    if jax.__version_info__ < (0, 4, 38):
        # These versions lower an unrolled search as a loop with one iteration, which is harmless.
        program = re.sub(r"while\(.*\s+cond \{\s+%\d+ = stablehlo.constant dense<1> ", "", program)
    assert "stablehlo.while" not in program
