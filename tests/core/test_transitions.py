import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import KEY, contents, filled, path, pick, step, stored


def from_first(steps, n_step=3):
    """Returns the n-step transition that starts at the first of `steps`, with a gamma of 0.5."""
    return pick(contents(filled(steps), n_step=n_step, gamma=0.5), 0)


def test_truncation_bootstraps_from_the_final_observation():
    row = from_first([step(0, 1, 1), step(1, 2, 2, truncated=True), step(100, 101, 100)])
    assert (row.reward, row.discount, row.next_obs, row.steps) == (2, 0.25, 2, 2)
    assert row.truncated and not row.terminated


@pytest.mark.parametrize(
    ("terminated", "truncated", "discount"), [(0, 0, 0.125), (1, 0, 0), (0, 1, 0.125), (1, 1, 0)]
)
def test_the_discount_is_zero_only_after_termination(terminated, truncated, discount):
    row = from_first([step(0, 1, 1), step(1, 2, 1), step(2, 3, 1, terminated, truncated)])
    assert (row.reward, row.discount) == (1.75, discount)
    assert (row.terminated, row.truncated) == (terminated, truncated)


def test_an_unflagged_reset_reads_as_a_truncation():
    steps = [step(0, 1, 1), step(50, 51, 1)]
    row = from_first(steps)
    assert (row.reward, row.discount, row.next_obs, row.truncated) == (1, 0.5, 1, True)
    assert from_first(steps, n_step=1).truncated
    assert jrp.stats(filled(steps)).breaks == 1


def test_a_read_stops_at_the_newest_transition():
    batch = contents(filled(path(0, 6), capacity=4), n_step=1000, gamma=0.5)
    assert batch.steps.tolist() == [4, 3, 2, 1]
    assert batch.next_obs.tolist() == [6] * 4
    assert not batch.truncated.any()


def test_another_episodes_nan_does_not_leak():
    assert from_first([step(0, 1, 1, terminated=True), step(1, 2, np.nan)]).reward == 1


def test_discount_is_none_without_gamma_and_weights_are_none_without_a_draw():
    buffer = filled(path(0, 2))
    bare = jrp.transitions(buffer, stored(buffer))
    assert bare.discount is None and bare.weight is None and bare.probability is None
    assert jrp.sample(buffer, KEY, 1, gamma=0.9).discount == np.float32(0.9)


def test_sample_is_draw_then_transitions():
    buffer, read = filled(path(0, 9)), {"n_step": 2, "gamma": 0.9}
    in_two = jrp.transitions(buffer, jrp.draw(buffer, KEY, 32), **read)
    chex.assert_trees_all_equal(jrp.sample(buffer, KEY, 32, **read), in_two)


def assert_all_zeros(batch):
    for leaf in jax.tree.leaves(batch.replace(index=None)):
        np.testing.assert_array_equal(leaf, np.zeros_like(leaf))


@pytest.mark.parametrize("frame_stack", [None, jrp.FrameStack(2, padding="repeat")])
def test_invalid_and_stale_rows_are_all_zeros(frame_stack):
    nan = step(np.nan, np.nan, np.nan, True, action=np.nan, extras=np.nan)
    empty = jrp.init(nan, 2, frame_stack=frame_stack, min_episode_length=1)
    too_early = jrp.draw(empty, KEY, 8)
    buffer = jrp.add(empty, nan)
    overwritten = jrp.draw(buffer, KEY, 8)
    read = {"n_step": 2, "gamma": 0.5}
    assert_all_zeros(jrp.sample(empty, KEY, 8, **read))
    assert_all_zeros(jrp.transitions(buffer, too_early, **read))
    assert_all_zeros(jrp.transitions(buffer, jax.tree.map(jnp.zeros_like, overwritten), **read))
    buffer = jrp.add(jrp.add(buffer, nan), nan)
    assert_all_zeros(jrp.transitions(buffer, overwritten, **read))
    assert_all_zeros(jrp.sample(jrp.clear(buffer), KEY, 8, **read))


def test_the_n_step_reward_has_the_correct_gradient_with_respect_to_gamma():
    buffer = filled([step(t, t + 1, 1) for t in range(3)])
    first = pick(stored(buffer), 0)
    slope = jax.grad(lambda gamma: jrp.transitions(buffer, first, n_step=3, gamma=gamma).reward)
    assert slope(0.5) == pytest.approx(2)
