import dataclasses
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxreplay as jrp
from tests.helpers import KEY, PLAIN, assert_frequencies, filled, pick, step, stored
from tests.scripts import IN_THE_LOG, Setup, World, scripts


def arrives(step):
    return step.next_obs["at"] == step.next_obs["goal"]


def assign_goal(obs, goal):
    obs["goal"] = goal
    return obs


ENDS_ON_SUCCESS = jrp.Hindsight(
    lambda obs: obs["at"], assign_goal, lambda step: arrives(step).astype(int) - 1, arrives
)
CONTINUES_AFTER_SUCCESS = dataclasses.replace(
    ENDS_ON_SUCCESS, terminated=lambda step: step.terminated
)


def walk(goal, length=3, **options):
    """Returns a buffer with one walk through 0, 1, 2, ..., which terminates at `goal`."""
    places = [{"at": at, "goal": goal} for at in range(length + 1)]
    steps = [step(a, b, -(b["at"] != goal), b["at"] == goal) for a, b in itertools.pairwise(places)]
    return filled(steps, **options)


def relabelled(buffer, task, start, goal, n_step):
    index, goal = pick(stored(buffer), start), pick(stored(buffer), goal - 1)
    return jrp.relabel(buffer, KEY, index, task, share=1, goal=goal, n_step=n_step, gamma=0.5)


def test_every_step_gets_a_new_reward():
    batch = relabelled(walk(goal=9), CONTINUES_AFTER_SUCCESS, start=0, goal=3, n_step=3)
    assert (batch.reward, batch.discount) == (-1.5, 0.125)
    assert (batch.obs, batch.next_obs) == ({"at": 0, "goal": 3}, {"at": 3, "goal": 3})


def test_reaching_the_new_goal_terminates_the_transition():
    batch = relabelled(walk(goal=9), ENDS_ON_SUCCESS, start=1, goal=2, n_step=3)
    assert (batch.reward, batch.discount, batch.steps, batch.next_obs["at"]) == (0, 0, 1, 2)


def test_a_stored_termination_is_truncated_if_the_new_goal_is_not_reached():
    batch = relabelled(walk(goal=3), ENDS_ON_SUCCESS, start=2, goal=1, n_step=3)
    assert (batch.reward, batch.discount, batch.terminated, batch.truncated) == (
        -1,
        0.5,
        False,
        True,
    )


@pytest.mark.parametrize(("share", "counts"), [(0, {0}), (0.75, {6}), (0.8, {6, 7}), (1, {8})])
def test_the_share_is_exact_and_spread_evenly(share, counts):
    buffer = walk(goal=9)
    index = pick(stored(buffer), np.zeros((4000, 8), int))
    goals = np.asarray(
        jrp.relabel(buffer, KEY, index, CONTINUES_AFTER_SUCCESS, share=share).obs["goal"]
    )
    assert set((goals != 9).sum(1)) == counts
    np.testing.assert_allclose((goals != 9).mean(0), share, atol=0.03)
    probabilities = [0, *[share / 3] * 3, *[0] * 5, 1 - share]
    assert_frequencies(np.bincount(goals.ravel(), minlength=10), probabilities)


@pytest.mark.slow
def test_a_relabelled_batch_keeps_its_weights_and_indices():
    buffer = walk(goal=9, priority=PLAIN)
    buffer = jrp.update_priorities(buffer, stored(buffer), [1, 2, 5])
    chosen = jrp.draw(buffer, KEY, 8)
    batch = jrp.relabel(buffer, KEY, chosen, ENDS_ON_SUCCESS)
    chex.assert_trees_all_equal((batch.weight, batch.index), (chosen.weight, chosen.index))
    buffer = jrp.update_priorities(buffer, batch.index, batch.obs["at"] == 1)
    assert set(jrp.sample(buffer, KEY, 8).obs["at"].tolist()) == {1}


@given(data=st.data())
@pytest.mark.slow
@pytest.mark.gate
def test_relabelling_matches_the_log(data):
    setup = Setup(16, 2, min_episode_length=3)
    world, buffer, earlier = World(setup), setup.buffer(), []
    for events in data.draw(scripts(setup.num_envs)):
        buffer = world.play(buffer, events)
        earlier.append(jrp.sample(buffer, KEY, 32))
    model, (goal, start) = world.model, (earlier[-1], earlier[len(earlier) // 2])
    options = {"n_step": 3, "gamma": 0.5}
    batch = jrp.relabel(buffer, KEY, start.index, IN_THE_LOG, share=1, goal=goal.index, **options)
    unchanged = jrp.relabel(buffer, KEY, start.index, IN_THE_LOG, share=0, **options)
    chex.assert_trees_all_equal(unchanged, jrp.transitions(buffer, start.index, **options))

    batch = jax.device_get(batch.replace(index=None))
    for row, (name, other) in enumerate(
        zip(start.extras.tolist(), goal.extras.tolist(), strict=True)
    ):
        actual = pick(batch, row)
        if name not in model.names():
            assert not any(leaf.any() for leaf in jax.tree.leaves(actual))
            continue
        place, reward, steps = model.entries[other].next_obs[0], 0, 0
        for entry in model.future(name)[:3]:
            arrived = entry.next_obs[0] == place
            reward, steps = reward + 0.5**steps * (entry.reward + 100 * arrived), steps + 1
            if arrived:
                break
        assert (actual.reward, actual.steps, actual.terminated) == (reward, steps, arrived)
        assert actual.truncated == (entry.truncated or (entry.terminated and not arrived))
        assert actual.discount == (0 if arrived else 0.5**steps)
        assert actual.obs.tolist() == [model.entries[name].frames[-1][0], place]
        assert actual.next_obs.tolist() == [entry.next_obs[0], place]


def test_a_row_with_a_stale_goal_index_is_not_relabelled():
    buffer = walk(goal=9)
    index = stored(buffer)
    stale = jax.tree.map(jnp.zeros_like, index)
    batch = jrp.relabel(buffer, KEY, index, ENDS_ON_SUCCESS, share=1, goal=stale)
    chex.assert_trees_all_equal(batch, jrp.transitions(buffer, index))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"reward": lambda step: jnp.zeros(1)}, ValueError, r"reward\(step\) has shape \(1,\)"),
        ({"set_goal": lambda obs, goal: {"at": goal}}, ValueError, r"Missing: .*\['goal'\]"),
        ({"achieved_goal": lambda obs: 0.5}, TypeError, r"set_goal.*\['goal'\] has dtype float"),
        ({"terminated": None}, TypeError, "must be a function"),
    ],
)
def test_bad_hindsight_functions_raise(change, error, message):
    buffer = walk(goal=9)
    with pytest.raises(error, match=message):
        jrp.relabel(
            buffer, KEY, stored(buffer), dataclasses.replace(CONTINUES_AFTER_SUCCESS, **change)
        )
